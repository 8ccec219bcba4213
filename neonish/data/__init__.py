"""Iterators and data sets."""

from neonish.data.arrays import ArrayIterator
from neonish.data.augment import Augmentation
from neonish.data.iterables import as_iterator
from neonish.data.iterator import DataIterator, NervanaDataIterator

__all__ = ["ArrayIterator", "Augmentation", "DataIterator", "NervanaDataIterator", "as_iterator"]
