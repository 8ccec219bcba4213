"""`python -m neonish` is the `neonish` command."""

import sys

from neonish.cli import main

if __name__ == "__main__":
    sys.exit(main())
