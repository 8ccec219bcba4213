import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from neonish.data import ArrayIterator, Augmentation, NervanaDataIterator, Sequences, as_iterator
from neonish.data.prefetch import SPARE_JOBS, Recycler, in_order
from neonish.layers import Affine, GeneralizedCost
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Softmax
from tests.conftest import start_backend
from tests.data.samples import everything

X = np.random.RandomState(0).standard_normal((10, 4)).astype(np.float32)
Y = np.arange(10) % 3
IMAGES = np.random.RandomState(0).randint(1, 256, size=(20, 3, 6, 6)).astype(np.uint8)
ALL_CHANGES = "flip,shift=2,crop,rotate,jitter"


def pairs():
    for first in range(0, 10, 4):
        yield X[first : first + 4], Y[first : first + 4]


class Refilling(NervanaDataIterator):
    """As neon's iterators are written, but batch first."""

    def __init__(self):
        self.ndata, self.nbatches = 10, 3

    def __iter__(self):
        buffer = np.empty((4, 4), np.float32)
        for x, t in pairs():
            buffer[: len(x)] = x
            yield self.be.array(buffer[: len(x)]) if len(x) < 4 else buffer, t


def torch_loader():
    data = pytest.importorskip("torch.utils.data")
    return data.DataLoader(list(zip(X, Y, strict=True)), batch_size=4)


def costs(make_data):
    with start_backend("cpu", batch_size=4):
        model, cost = Model([Affine(3, activation=Softmax())]), GeneralizedCost(CrossEntropyMulti())
        optimizer = GradientDescentMomentum(0.1, 0.9)
        return model.fit(make_data(), cost=cost, optimizer=optimizer, num_epochs=2).costs


@pytest.mark.parametrize("make", [lambda: list(pairs()), lambda: pairs, Refilling, torch_loader])
def test_any_iterable_trains_like_arrays(make):
    assert costs(make) == costs(lambda: ArrayIterator(X, Y, 3))


def test_plain_arrays_train_like_an_iterator_that_shuffles():
    assert costs(lambda: (X, Y)) == costs(lambda: ArrayIterator(X, Y, 3, shuffle=True))


def test_batches_are_copied_from_a_source_that_refills_them(cpu):
    assert_array_equal(everything(as_iterator(Refilling()))[0], X)


def test_a_generator_serves_one_pass_and_then_says_why_not():
    data = as_iterator(pairs())
    assert (data.shape, data.nbatches) == ((4,), 0)
    assert_array_equal(everything(data)[0], X)
    assert (data.ndata, data.nbatches) == (10, 3)
    with pytest.raises(ValueError, match="read only once"):
        everything(data)


@pytest.mark.parametrize(
    "data, message",
    [
        ([(X.T, Y[None])], "first axis"),
        ([], "no batches"),
        ([{"x": X}], r"must be \(x, t\)"),
        ([(X, ["a"] * 10)], "must hold numbers"),
        ("photos/", "neonish.data.load"),
    ],
)
def test_bad_batches_are_explained(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        as_iterator(data)


def test_lengths_stay_with_their_rows():
    lengths = np.arange(10) % 5
    data = ArrayIterator(X, np.arange(10), 10, lengths=lengths, shuffle=True, batch_size=4)
    x, rows = everything(data, 0)
    assert isinstance(x, Sequences) and rows.tolist() != sorted(rows) == list(range(10))
    assert_array_equal(x.values, X[rows])
    assert_array_equal(x.lengths, lengths[rows])
    assert_array_equal(everything(as_iterator(Sequences(X, lengths)))[0].lengths, lengths)
    with pytest.raises(ValueError, match="length 5 in row 4"):
        ArrayIterator(X, lengths=lengths + 1)


def augmented(augment=ALL_CHANGES, **options):
    labels = np.arange(20)
    return ArrayIterator(IMAGES, labels, 20, augment=augment, batch_size=7, **options)


def test_batches_depend_on_seed_and_epoch_but_not_on_workers_or_start():
    x, _ = everything(augmented(shuffle=True, workers=0), 1)
    assert_array_equal(everything(augmented(shuffle=True, workers=3), 1)[0], x)
    assert_array_equal(everything(augmented(shuffle=True), 1, start=2)[0], x[14:])
    assert not np.array_equal(everything(augmented(shuffle=True), 2)[0], x)
    assert not np.array_equal(everything(augmented(shuffle=True, seed=1), 1)[0], x)
    assert_array_equal(everything(augmented(shuffle=True))[0], IMAGES)


@pytest.mark.parametrize("make", [lambda: augmented(shuffle=True), lambda: as_iterator(pairs)])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_the_ranks_shards_add_up_to_the_batch(make, size):
    ranks = [make().shard(rank, size).batches(0) for rank in range(size)]
    for (x, t), *shards in zip(make().batches(0), *ranks, strict=True):
        assert_array_equal(np.concatenate([shard[0] for shard in shards]), x)
        for shard in shards:
            assert shard.global_rows == len(t)
            assert_array_equal(shard[1], t[shard.first_row :][: len(shard[1])])


def test_flip_mirrors_some_images_and_leaves_the_rest():
    x, _ = everything(augmented("flip"), 0)
    mirrored = (x == IMAGES[..., ::-1]).all(axis=(1, 2, 3))
    assert 0 < mirrored.sum() < 20
    assert_array_equal(x[~mirrored], IMAGES[~mirrored])


@pytest.mark.parametrize("name, mode", [("pad", "constant"), ("shift", "edge")])
def test_shifts_are_windows_of_the_padded_image(name, mode):
    data, seen = augmented(f"{name}=1"), set()
    padded = np.pad(IMAGES, ((0, 0), (0, 0), (1, 1), (1, 1)), mode)
    for epoch in range(4):
        for result, whole in zip(everything(data, epoch)[0], padded, strict=True):
            offsets = np.ndindex(3, 3)
            (found,) = [
                (i, j) for i, j in offsets if (whole[:, i : i + 6, j : j + 6] == result).all()
            ]
            seen.add(found)
    assert len(seen) == 9


def test_rotation_and_crop_at_the_ends_of_their_ranges():
    draws = np.ones((20, 10))
    draws[:, :2] = 0
    turned = Augmentation(rotate=90).move(IMAGES, (6, 6), draws)
    assert np.abs(turned - np.rot90(IMAGES, -1, (2, 3)).astype(int)).max() <= 1
    ramp = np.broadcast_to(np.arange(8, dtype=np.float32), (20, 1, 8, 8))
    right_half = Augmentation(crop=0.5).move(ramp, (8, 8), draws)
    assert_allclose(right_half[0, 0, 0, :7], 3.75 + np.arange(7) / 2)


def test_jitter_is_saturation_then_contrast_then_brightness():
    images, draws = IMAGES.astype(np.float32), np.zeros((20, 10))
    draws[:, 7:] = 1, 0, 0.25  # factors of 1.4, 0.6 and 0.8
    grey = np.einsum("nchw,c->nhw", images, [0.299, 0.587, 0.114])[:, None]
    level = grey.mean(axis=(1, 2, 3), keepdims=True)
    expected = 1.4 * (level + 0.6 * (grey + 0.8 * (images - grey) - level))
    Augmentation(jitter=0.4).recolour(images, draws, 255)
    assert_allclose(images, expected.clip(0, 255), rtol=1e-5)


@pytest.mark.parametrize("spec", ["blur", "pad=x", "pad=1.5", "crop=2", "pad,shift", "rotate=nan"])
def test_bad_augmentation_is_refused(spec):
    with pytest.raises(ValueError, match="augment: "):
        augmented(spec)


@pytest.mark.parametrize("augment", [None, "flip"])
def test_batches_lie_in_memory_that_the_named_card_pinned(cpu, monkeypatch, augment):
    buffers = []

    def empty_batch(shape, dtype, device_id):
        assert device_id == 1 and threading.current_thread() is threading.main_thread()
        buffers.append(np.empty(shape, dtype))
        return buffers[-1]

    monkeypatch.setattr(cpu, "empty_batch", empty_batch)
    monkeypatch.setattr(cpu, "pins_batches", True)
    batches = list(augmented(augment, device_id=1).batches(0))
    assert [any(x is buffer for buffer in buffers) for x, _ in batches] == [True] * 3


def test_memory_is_used_again_but_not_while_a_view_of_it_lives():
    recycler = Recycler()
    view = recycler.empty((4, 8), np.float32)[1:].T
    address = view.ctypes.data - 32
    other = recycler.empty((4, 8), np.float32)
    assert not np.shares_memory(view, other)
    del view
    assert recycler.empty((2, 8), np.float32).ctypes.data == address


def test_workers_stay_a_bounded_way_ahead():
    asked = []
    results = in_order((asked.append(n) or (lambda n=n: n) for n in range(100)), threads=2)
    assert [next(results), next(results)] == [0, 1]
    assert len(asked) == 2 + 2 + SPARE_JOBS
