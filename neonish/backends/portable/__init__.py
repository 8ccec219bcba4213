"""Kernels that serve every backend, because they need only its memory and copies.

A backend tries them after its own kernels, and before the reference.
"""

from neonish.backends.table import KernelTable

KERNELS = KernelTable("neonish.backends.portable.kernels")
