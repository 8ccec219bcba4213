"""One module for each family of ops. Their CUDA sources are in `../cu`."""
