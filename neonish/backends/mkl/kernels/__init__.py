"""The kernels of `mkl`, one module for each family of ops. Their C is in `../c`."""

from neonish.backends.table import KernelTable

KERNELS = KernelTable(__name__)
