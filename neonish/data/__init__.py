"""Iterators and data sets."""

from neonish.aliases import neon_names
from neonish.core.sequences import Sequences
from neonish.core.weighted import Weighted
from neonish.data.arrays import ArrayIterator
from neonish.data.augment import Augmentation
from neonish.data.datasets import Dataset
from neonish.data.files import DataWarning
from neonish.data.hdf5iterator import HDF5Iterator, HDF5IteratorAutoencoder, HDF5IteratorOneHot
from neonish.data.image import CIFAR10, MNIST
from neonish.data.inputs import read_inputs
from neonish.data.iterables import as_iterator
from neonish.data.iterator import DataIterator, NervanaDataIterator
from neonish.data.loading import LoadedData, load
from neonish.data.packing import ImageRecordIter, pack
from neonish.data.text import IMDB, PTB, Shakespeare, Text
from neonish.data.vocabulary import Vocabulary

__all__ = [
    "CIFAR10",
    "IMDB",
    "MNIST",
    "PTB",
    "ArrayIterator",
    "Augmentation",
    "DataIterator",
    "DataWarning",
    "Dataset",
    "HDF5Iterator",
    "HDF5IteratorAutoencoder",
    "HDF5IteratorOneHot",
    "ImageRecordIter",
    "LoadedData",
    "NervanaDataIterator",
    "Sequences",
    "Shakespeare",
    "Text",
    "Vocabulary",
    "Weighted",
    "as_iterator",
    "load",
    "pack",
    "read_inputs",
]

__getattr__ = neon_names(__name__)
