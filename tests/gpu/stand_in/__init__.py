"""What stands in for a card and its libraries. `tests.gpu.emulation` makes a backend of it."""
