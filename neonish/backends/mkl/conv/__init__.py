"""Our own 2-D convolutions: the problem, the algorithms, and their schedules."""

# Imported with the backend, and not at first use: a server may have given up its privileges by
# then, and with them the right to read the standard library that this needs.
from neonish.backends.mkl.conv import winograd as winograd
