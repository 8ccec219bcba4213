"""Our own 2-D convolutions: what a node asks for, how to compute it, and how to divide that."""
