"""An emulator of a card and its libraries. `tests.gpu.emulation` makes a backend of it."""
