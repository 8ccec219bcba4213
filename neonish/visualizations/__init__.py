"""Read what a run has recorded, and draw it. Drawing needs matplotlib."""
