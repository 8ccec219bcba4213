"""The `mkl` backend: oneMKL, oneDNN, and C kernels of our own that are compiled on first use."""
