"""Iterators and data sets."""

from neonish.aliases import neon_names
from neonish.core.sequences import Sequences
from neonish.data.arrays import ArrayIterator
from neonish.data.augment import Augmentation
from neonish.data.files import DataWarning
from neonish.data.inputs import read_inputs
from neonish.data.iterables import as_iterator
from neonish.data.iterator import DataIterator, NervanaDataIterator
from neonish.data.loading import LoadedData, load
from neonish.data.packing import ImageRecordIter, pack
from neonish.data.vocabulary import Vocabulary

__all__ = [
    "ArrayIterator",
    "Augmentation",
    "DataIterator",
    "DataWarning",
    "ImageRecordIter",
    "LoadedData",
    "NervanaDataIterator",
    "Sequences",
    "Vocabulary",
    "as_iterator",
    "load",
    "pack",
    "read_inputs",
]

__getattr__ = neon_names(__name__)
