"""Iterators and data sets."""

from neonish.data.arrays import ArrayIterator
from neonish.data.iterator import DataIterator

__all__ = ["ArrayIterator", "DataIterator"]
