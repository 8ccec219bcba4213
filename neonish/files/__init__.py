"""Plain files, read and written with care: atomically, within limits, and without running code."""
