"""Safe file access: atomic writes, and reads that are bounded and run no code."""
