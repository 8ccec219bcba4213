"""Ways to get batches from files. For the loaders alone, a step is a pass over the data."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

BATCH_SIZE = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _passes(turns, one_pass):
    epochs = itertools.count()
    for steps in turns:
        for epoch in itertools.islice(epochs, steps):
            for _ in one_pass(epoch):
                pass


def _records(path, **options):
    from neonish.data import ImageRecordIter

    return ImageRecordIter(path, shuffle=True, batch_size=BATCH_SIZE, **options)


def read(turns, threads, path, **options):
    _passes(turns, _records(path, workers=threads, standardize="imagenet", **options).batches)


def train(turns, threads, path, augment=None):
    """Steps of `cifar-cnn`, from a record file or from float arrays that need no work."""
    from benchmarks.runners import ours
    from neonish.backends import gen_backend
    from neonish.data import ArrayIterator
    from neonish.layers import GeneralizedCost
    from neonish.transforms import CrossEntropyMulti

    gen_backend("mkl", rng_seed=0, threads=threads)
    data = _records(path, augment=augment)
    if augment is None:
        x, y = map(np.concatenate, zip(*data.batches(), strict=True))
        data = ArrayIterator(x, y, data.nclass, batch_size=BATCH_SIZE)
    model, optimizer = ours.build("cifar-cnn")
    cost = GeneralizedCost(CrossEntropyMulti())
    model.fit(ours.InTurns(data, turns), cost=cost, optimizer=optimizer, num_epochs=1)


class _Photos:
    """What torchvision's ImageFolder does, but lean: one resize, and bytes up to the batch."""

    def __init__(self, folder, resize, image_size):
        self.files = sorted(Path(folder).glob("*/*.jpg"))
        self.resize, self.side = resize, image_size

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        import torch

        with Image.open(self.files[index]) as image:
            image.draft(None, (2 * self.resize,) * 2)
            (width, height), shorter = image.size, min(image.size)
            middle = [(width - shorter) / 2, (height - shorter) / 2]
            middle += [middle[0] + shorter, middle[1] + shorter]
            pixels = np.asarray(image.resize((self.resize,) * 2, Image.Resampling.BILINEAR, middle))
        top, left = np.random.randint(self.resize - self.side + 1, size=2)
        window = pixels[top : top + self.side, left : left + self.side].transpose(2, 0, 1)
        window = window[..., ::-1] if np.random.rand() < 0.5 else window
        return torch.from_numpy(window.copy()), int(self.files[index].parent.name)


def data_loader(turns, threads, folder, workers, **sizes):
    import torch

    torch.set_num_threads(1 if workers else threads)
    loader = torch.utils.data.DataLoader(
        _Photos(folder, **sizes),
        BATCH_SIZE,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    _passes(turns, lambda epoch: ((x.float().sub_(mean).div_(std), t) for x, t in loader))
