import gzip
import pickle

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from neonish.core.sequences import Sequences
from neonish.data import CIFAR10, IMDB, MNIST, PTB, Dataset, Shakespeare, Text
from neonish.data.hdf5iterator import HDF5Iterator, HDF5IteratorAutoencoder, HDF5IteratorOneHot
from neonish.data.image import zca_whiten
from neonish.data.text_preprocessing import clean_string, get_paddedXY, pad_sentences
from tests.data.samples import everything


@pytest.fixture(autouse=True)
def batches_of_two(cpu):
    cpu.bsz = 2


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else pickle.dumps(content, 2))
    return path


def spelled(text, ids):
    return ["".join(text.index_to_token[i] for i in row) for row in ids]


def pieces(text, part):
    """The real tokens of each row of a batch's inputs or targets."""
    values, lengths = part if isinstance(part, Sequences) else (part, [None] * len(part))
    rows = spelled(text, values.argmax(2) if values.ndim == 3 else values)
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


def test_each_batch_of_text_continues_the_one_before(tmp_path):
    text = Text(3, write(tmp_path / "t.txt", "abcdefghijklmn"))
    assert (text.nclass, text.nout, text.ndata, text.nbatches) == (14, 14, 5, 3)
    assert [(pieces(text, x), pieces(text, t)) for x, t in text.batches()] == [
        (["abc", "jkl"], ["bcd", "klm"]),
        (["def", "m"], ["efg", "n"]),
        (["ghi"], ["hij"]),
    ]
    assert [t.shape for _, t in text] == [(2, 3, 14), (2, 3, 14), (1, 3, 14)]


@pytest.mark.parametrize("size", [2, 3, 4, 6, 7, 8, 12, 13, 14, 25, 26])
@pytest.mark.parametrize("lanes", [1, 2, 5])
def test_text_serves_every_token_once_and_never_wraps(size, lanes):
    letters = "abcdefghijklmnopqrstuvwxyz"[:size]
    text = Text(3, "letters", text=letters, batch_size=lanes)
    batches = [pieces(text, t) for _, t in text.batches()]
    assert len(batches) == text.nbatches
    by_lane = [rows[lane] for lane in range(lanes) for rows in batches if lane < len(rows)]
    assert "".join(by_lane) == letters[1:] and len(by_lane) == text.ndata


def test_a_short_last_piece_is_reversed_within_its_length():
    text = Text(3, "letters", text="abcde", reverse_target=True)
    assert pieces(text, next(text.batches())[1]) == ["cba", "ed"] and not text.continues


@pytest.mark.parametrize("onehot", [False, True])
def test_text_for_sequence_to_sequence(tmp_path, onehot):
    text = Text(3, write(tmp_path / "t.txt", "abcdef"), None, None, onehot, True, True)
    (x, z), t = next(text.batches())
    assert spelled(text, t) == ["cba", "fed"] and text.shape == [x.shape[1:], z.shape[1:]]
    assert not z[:, 0].any() and spelled(text, (z.argmax(2) if onehot else z)[:, 1:]) == [
        "cb",
        "fe",
    ]


def test_text_that_cannot_be_served_says_why(tmp_path):
    with pytest.raises(ValueError, match="too few"):
        Text(4, write(tmp_path / "t.txt", "a"))
    with pytest.raises(ValueError, match="vocab lacks: 'f'"):
        Text(4, write(tmp_path / "t.txt", "abcdef"), vocab=set("abcde"))


def test_shakespeare_and_valid_files_split_off_the_last_tenth(tmp_path):
    path = write(tmp_path / "shakespeare_input.txt", "ab" * 18 + "abcd")
    data = Shakespeare(2, tmp_path)
    assert (data.train_iter.ndata, data.train_iter.vocab) == (18, list("abcd"))
    assert pieces(data.valid_iter, next(data.valid_iter.batches())[1]) == ["bc", "d"]
    assert Text.create_valid_file(path)[1].endswith("input_valid.txt")
    assert (tmp_path / "shakespeare_input_valid.txt").read_text() == "abcd"
    Text.create_valid_file(path, 0.2)
    notes = write(tmp_path / "shakespeare_input_valid.txt", "my own")
    with pytest.raises(FileExistsError, match="input_valid"):
        Text.create_valid_file(path)
    assert notes.read_text() == "my own"


def test_ptb_shares_the_training_vocabulary(tmp_path):
    for part, line in {"train": " a b c \n", "valid": " c c c \n", "test": " b a a \n"}.items():
        write(tmp_path / f"ptb.{part}.txt", line)
    data = PTB(2, tmp_path, False, "newline_tokenizer", get_prev_target=True)
    assert data.valid_iter.vocab == ["<eos>", "a", "b", "c"]
    assert next(data.test_iter.batches())[0].values.tolist() == [[2, 1], [1, 0]]
    assert (data.train_iter.shape, data.valid_iter.shape) == ([(2,), (2,)], (2,))


def test_imdb_is_shuffled_with_its_labels_and_padded_on_the_left(tmp_path):
    write(tmp_path / "imdb.pkl", ([[n % 2, 50] for n in range(10)], [n % 2 for n in range(10)]))
    data = IMDB(10, 4, tmp_path)
    x, t = everything(data.train_iter)
    order = list(range(10))
    np.random.RandomState(113).shuffle(order)
    assert x.tolist() == [[0, 1, 3 + n % 2, 2] for n in order[:8]] and data.test_iter.ndata == 2
    assert_array_equal(t, x[:, 2] - 3)
    with pytest.raises(ValueError, match="no part 'valid', only train, test"):
        data.get_iterator("valid")


def test_padding_and_cleaning():
    assert pad_sentences([[1, 2, 3], [], [4]], 2).tolist() == [[2, 3], [0, 0], [0, 4]]
    assert get_paddedXY([[1, 9]], [0], 5, 2, oov=None, start=None)[0].tolist() == [[0, 4]]
    assert clean_string("It isn't; he's  OK!") == "it is n't he 's ok !"


def test_mnist_from_neons_pickle(tmp_path):
    images = np.ones((10, 28, 28), np.uint8) * np.arange(10, dtype=np.uint8)[:, None, None]
    stored = ((images, np.arange(10)), (images[:2], np.arange(2)))
    (tmp_path / "mnist.pkl.gz").write_bytes(gzip.compress(pickle.dumps(stored, 2)))
    (X, y), _, nclass = MNIST(tmp_path, 50, sym_range=True, shuffle=True).load_data()
    assert (X.shape, nclass) == ((5, 784), 10) and y.tolist() != list(range(5))
    assert_allclose(X[:, 0], y / 127.5 - 1, atol=1e-6)
    padded = MNIST(tmp_path, normalize=False, size=30).valid_iter
    assert everything(padded)[0][1, 0, 0, -3:].tolist() == [1, 0, 0]
    assert MNIST(tmp_path, size=20).train_iter.Xdev[0].shape == (10, 400)


def test_a_pickle_with_code_is_refused(tmp_path):
    write(tmp_path / "imdb.pkl", print)
    with pytest.raises(ValueError, match="print, which is refused"):
        IMDB(10, 4, tmp_path).gen_iterators()


def test_cifar10_from_the_pickled_batches(tmp_path):
    rows = np.random.RandomState(0).randint(256, size=(6, 3072)).astype(np.uint8)
    for label, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        write(tmp_path / "cifar-10-batches-py" / name, {"data": rows[[label]], "labels": [label]})
    (X, y), _, nclass = CIFAR10(tmp_path, pad_classes=True).load_data()
    assert_allclose(X, rows[:5] / 255, rtol=1e-6)
    assert (y.tolist(), nclass) == ([[0], [1], [2], [3], [4]], 16)
    x, _ = everything(CIFAR10(tmp_path, normalize=False, contrast_normalize=True).valid_iter)
    assert_allclose([x.mean(), np.linalg.norm(x)], [0, 55], atol=1e-4)


def test_whitening_leaves_the_covariance_that_its_formula_gives():
    rng = np.random.RandomState(0)
    train = (rng.standard_normal((50, 4)) @ rng.standard_normal((4, 4)) + 3).astype(np.float32)
    white, test = zca_whiten(train, train[:1])
    before = np.cov(train.T)
    assert_allclose(np.cov(white.T), before @ np.linalg.inv(before + 0.1 * np.eye(4)), atol=1e-5)
    assert_allclose(test, white[:1], atol=1e-6)


def test_a_data_set_fetches_its_file_once_and_checks_the_size(server, tmp_path):
    server.files["f.txt"] = b"four"
    data = Dataset("f.txt", server.url, 4, tmp_path)
    with pytest.raises(ValueError, match="4 bytes, not the published 5"):
        data.load_zip("f.txt", 5)
    assert data.load_zip("f.txt", 4) == data.load_zip("f.txt", 4) == str(tmp_path / "f.txt")
    assert len(server.requests) == 2


@pytest.mark.parametrize("mean", [[1, 2], np.repeat([1, 2], 4)])
def test_hdf5_iterators(tmp_path, mean):
    rows, labels = np.arange(40, dtype=np.uint8).reshape(5, 8), np.array([[0], [1], [2], [1], [0]])
    with h5py.File(path := tmp_path / "set.h5", "w") as file:
        file.update(input=rows, output=labels, mean=mean)
        file["input"].attrs["lshape"], file["output"].attrs["nclass"] = (2, 2, 2), 3
    expected = (rows - np.repeat([1, 2], 4)).reshape(5, 2, 2, 2)
    kinds = {
        HDF5Iterator: labels,
        HDF5IteratorOneHot: labels[:, 0],
        HDF5IteratorAutoencoder: expected,
    }
    for kind, targets in kinds.items():
        data = kind(path)
        x, t = everything(data)
        assert_array_equal(x, expected)
        assert_array_equal(t, targets)
        assert data.nbatches == 3 and (t.dtype.kind == "i") == (data.nclass == 3)
        data.cleanup()
