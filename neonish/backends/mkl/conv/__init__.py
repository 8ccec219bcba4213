"""Our own 2-D convolutions: what a node asks for, how to compute it, and how to divide that."""

# With the backend, and not at its first use: a server may have given up its privileges by then,
# and with them the right to read the standard library that this needs.
from neonish.backends.mkl.conv import winograd as winograd
