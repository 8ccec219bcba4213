#!/usr/bin/env python3
"""`neonish train`, from a clone. Try `python train.py -b mkl`, or `python train.py --help`."""

import sys

from neonish.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
