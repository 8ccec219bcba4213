"""The kernel registry, which the modules in `kernels` fill."""

from neonish.backends.table import KernelTable

kernels = KernelTable("neonish.backends.gpu.kernels")
