"""Convolution and pooling over the steps of sequences, and `padding="same"` in every rank."""

import itertools

import numpy as np
import pytest

from neonish import autograd
from neonish.core.sequences import Sequences
from neonish.data import ArrayIterator
from neonish.layers import Affine, Conv, Convolution, Deconvolution, GeneralizedCost, Pooling
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti, Rectlin, Softmax

torch = pytest.importorskip("torch", reason='PyTorch is not installed: pip install ".[peers]"')
F = torch.nn.functional

RNG = np.random.RandomState(0)
SIZES = [(7,), (8,), (7, 6), (4, 5, 6)]


def batch(sizes):
    """As a layer takes it, and with the channels first."""
    x = RNG.randn(2, 3, *sizes).astype("f")
    return x.swapaxes(1, 2) if len(sizes) == 1 else x, torch.tensor(x, requires_grad=True)


def padded_same(x, span, stride, value=0.0):
    """TensorFlow's documented rule."""
    totals = [max((-(-n // stride) - 1) * stride + span - n, 0) for n in x.shape[:1:-1]]
    return F.pad(x, [side for t in totals for side in (t // 2, t - t // 2)], value=value)


def assert_agree(backend, layer, x, peer_x, peer):
    x = backend.array(x)
    x.attach_grad()
    with autograd.record():
        y = layer(x)
        (y * y).sum().backward()
    wanted = peer(peer_x)
    (wanted * wanted).sum().backward()
    for got, expected in ((y, wanted.detach()), (x.grad, peer_x.grad)):
        got = got.get().swapaxes(1, 2) if got.ndim == 3 else got.get()
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(("taps", "stride", "gap"), [(3, 1, 1), (4, 1, 3), (3, 2, 2), (2, 3, 1)])
def test_a_same_convolution_is_pytorchs(backend, sizes, taps, stride, gap):
    n, span = len(sizes), gap * (taps - 1) + 1
    layer = Convolution((taps,) * n + (4,), (stride,) * n, "same", (gap,) * n)
    convolve = getattr(F, f"conv{n}d")

    def peer(x):
        w = torch.tensor(layer.W.get())
        return convolve(padded_same(x, span, stride), w, stride=stride, dilation=gap)

    assert_agree(backend, layer, *batch(sizes), peer)
    counts = layer.out_shape[:1] if n == 1 else layer.out_shape[1:]
    assert counts == tuple(-(-size // stride) for size in sizes)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (2, 2), (3, 2), (1, 2)])
def test_a_same_deconvolution_is_the_gradient_of_a_same_convolution(cpu, sizes, taps, stride):
    n = len(sizes)
    layer = Deconvolution((taps,) * n + (4,), (stride,) * n, "same")

    def peer(x):
        large = torch.zeros(2, 4, *(size * stride for size in sizes), requires_grad=True)
        w = torch.tensor(layer.W.get())
        small = getattr(F, f"conv{n}d")(padded_same(large, taps, stride), w, stride=stride)
        return torch.autograd.grad(small, large, x, create_graph=True)[0]

    assert_agree(cpu, layer, *batch(sizes), peer)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(("taps", "stride"), [(2, 1), (2, 2), (3, 2), (4, 3), (1, 3)])
@pytest.mark.parametrize("op", ["max", "avg"])
def test_same_pooling_never_counts_the_padding(backend, sizes, taps, stride, op):
    n = len(sizes)
    pool = getattr(F, f"{op}_pool{n}d")

    def pooled(x):
        return pool(padded_same(x, taps, stride, -np.inf if op == "max" else 0), taps, stride)

    def peer(x):
        return pooled(x) / pooled(torch.ones_like(x))

    assert_agree(backend, Pooling((taps,) * n, op, (stride,) * n, "same"), *batch(sizes), peer)


def test_other_padding_over_steps_is_pytorchs(backend):
    layer = Convolution((3, 6), strides=2, padding=2, dilation=2, groups=3)
    weights = lambda: torch.tensor(layer.W.get())  # noqa: E731
    assert_agree(backend, layer, *batch((9,)), lambda x: F.conv1d(x, weights(), None, 2, 2, 2, 3))
    layer = Convolution((3, 4), padding="causal")
    assert_agree(backend, layer, *batch((9,)), lambda x: F.conv1d(F.pad(x, (2, 0)), weights()))
    for steps, mode in itertools.product((5, 6), ("caffe", None)):
        pool = Pooling(3, "avg", 2, 1, compat_mode=mode)
        peer = lambda x: F.avg_pool1d(x, 3, 2, 1, bool(mode), False)  # noqa: B023, E731
        assert_agree(backend, pool, *batch((steps,)), peer)


LAYERS = {
    "same": lambda: Conv((4, 5), padding="same", bias=1.0),
    "strided": lambda: Conv((5, 5), strides=4, padding="same"),
    "causal": lambda: Conv((2, 5), strides=2, dilation=2, padding="causal"),
    "valid": lambda: Conv((3, 5), strides=2),
    "deconvolution": lambda: Deconvolution((3, 5), strides=2, padding=1),
    "max": lambda: Pooling(2),
    "max-same": lambda: Pooling(3, strides=2, padding="same"),
    "avg-same": lambda: Pooling(4, "avg", 3, "same"),
    "avg-caffe": lambda: Pooling(3, "avg", 2, 1, compat_mode="caffe"),
    "max-all": lambda: Pooling("all"),
    "avg-all": lambda: Pooling("all", "avg"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_padded_row_gives_what_it_gives_alone(backend, name):
    layer, lengths = LAYERS[name](), np.array([9, 8, 7, 6, 3, 0])
    x = RNG.randn(6, 9, 3).astype("f") - 2
    x[np.arange(9) >= lengths[:, None]] = np.nan
    y = layer(Sequences(x, lengths))
    assert not y.get()[-1].any()
    for row, length in enumerate(lengths[:-1]):
        alone = layer(x[row : row + 1, :length]).get()[0]
        if y.ndim == 3:
            assert y.lengths.get()[[row, -1]].tolist() == [len(alone), 0]
        np.testing.assert_allclose(y.get()[row, : len(alone)], alone, rtol=1e-5, atol=1e-5)


def test_a_model_over_steps_learns_reloads_and_exports(mkl, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    rng = np.random.RandomState(0)
    labels, lengths = rng.randint(2, size=128), rng.randint(5, 12, 128).astype(np.int32)
    x = rng.randn(128, 11, 2).astype("f")
    x[:, 2, 0] += 8 * labels
    data = ArrayIterator(x, labels, 2, lengths=lengths, batch_size=16)
    convolution = Conv((4, 16), strides=2, padding="same", batch_norm=True, activation=Rectlin())
    pools = [Pooling(2, "avg", padding="same"), Pooling("all")]
    model = Model([convolution, pools, Affine(2, bias=True, activation=Softmax())])
    model.fit(data, GeneralizedCost(CrossEntropyMulti()), Adam(learning_rate=0.01), 10)
    outputs = model.get_outputs(data)
    assert (outputs.argmax(1) == labels).mean() > 0.9
    assert "same padding" in str(model)
    model.save_params(tmp_path / "m.h5")
    np.testing.assert_array_equal(Model(tmp_path / "m.h5").get_outputs(data), outputs)
    model.export_onnx(tmp_path / "m.onnx", lengths=True)
    session = runtime.InferenceSession(tmp_path / "m.onnx")
    feeds = dict(zip([i.name for i in session.get_inputs()], (x[:5], lengths[:5]), strict=True))
    np.testing.assert_allclose(session.run(None, feeds)[0], outputs[:5], atol=1e-5)


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda: Conv((3, 3, 4)), (2, 8, 3), r"fshape is \(S, K\)"),
        (lambda: Conv((3, 4)), (2, 3, 8, 8), r"samples of \(steps, features\)"),
        (lambda: Conv((9, 4)), (2, 8, 3), "9 steps do not fit into sequences of 8"),
        (lambda: Conv((3, 3, 4), padding="causal"), (2, 3, 8, 8), "for sequences 'causal'"),
        (lambda: Pooling(2, padding="full"), (2, 8, 3), "not 'full'"),
        (lambda: Pooling(2, strides=0), (2, 8, 3), "are positive"),
    ],
)
def test_a_window_that_does_not_suit_is_refused(cpu, make, shape, message):
    with pytest.raises(ValueError, match=message):
        make()(np.zeros(shape, "f"))
