"""`from_torch`: a module as a `Model`."""

import random
import subprocess
import sys

import numpy as np
import pytest

from neonish import NumericalError, check, ops
from neonish.data import ArrayIterator
from neonish.layers import GeneralizedCost
from neonish.optimizers import GradientDescentMomentum
from neonish.pytorch import from_torch
from neonish.transforms import MeanSquared

torch = pytest.importorskip("torch")
nn = torch.nn

X = np.random.default_rng(0).normal(size=(11, 3, 6, 6)).astype(np.float32)
Y = np.random.default_rng(1).normal(size=(11, 4)).astype(np.float32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.first, self.tied, self.frozen = (nn.Linear(4, 4) for _ in range(3))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("scale", torch.arange(4.0), persistent=False)

    def forward(self, x):
        y = self.first(self.stem(x).mean((2, 3)))
        y[:, 0] += 1
        return self.frozen(self.tied(y)) * self.scale


def predictions(module, *inputs):
    with torch.no_grad():
        return module.eval()(*map(torch.from_numpy, inputs)).numpy()


def problem():
    data = ArrayIterator(X, Y, make_onehot=False, batch_size=4)
    return data, GeneralizedCost(MeanSquared()), GradientDescentMomentum(0.05, 0.0)


def test_fit_takes_pytorchs_steps_and_the_weights_go_back(backend):
    module, trained = Net(), Net()
    model = from_torch(module, torch.from_numpy(X[:1]))
    model.fit(*problem(), num_epochs=1)
    optimizer = torch.optim.SGD(trained.parameters(), 0.05)
    for x, y in zip(torch.from_numpy(X).split(4), torch.from_numpy(Y).split(4), strict=True):
        optimizer.zero_grad()
        (nn.functional.mse_loss(trained(x), y) / 2).backward()
        optimizer.step()
    torch.testing.assert_close(module.state_dict(), Net().state_dict())
    module.load_state_dict({key: torch.as_tensor(x) for key, x in model.state_dict().items()})
    torch.testing.assert_close(module.state_dict(), trained.state_dict())
    np.testing.assert_allclose(model.get_outputs(X), predictions(trained, X), atol=1e-5)


def test_a_checkpoint_predicts_without_pytorch_and_loads_back(cpu, tmp_path):
    model = from_torch(Net(), X)
    model.fit(*problem(), num_epochs=1)
    model.save_params(tmp_path / "net.h5")
    np.savez(tmp_path / "data.npz", x=X, y=model.get_outputs(X))
    code = (
        "import sys; sys.modules['torch'] = None; import numpy as np; "
        "from neonish.backends import gen_backend; from neonish.models import Model; "
        "gen_backend('cpu'); data = np.load(sys.argv[1] + '/data.npz'); "
        "found = Model(sys.argv[1] + '/net.h5').get_outputs(data['x']); "
        "np.testing.assert_allclose(found, data['y'], atol=1e-6)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    again = from_torch(Net(), X)
    again.load_params(tmp_path / "net.h5")
    np.testing.assert_equal(again.state_dict(), model.state_dict())


def test_export_check_and_benchmark(mkl, cpu, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = from_torch(Net(), X)
    model.export_onnx(tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: X[:5]})
    np.testing.assert_allclose(found, predictions(Net(), X[:5]), atol=1e-5)
    data, cost, optimizer = problem()
    assert check(model, data, cost, optimizer, backends=["cpu", "mkl"], steps=1).ok
    assert model.benchmark(data, cost=cost, optimizer=optimizer, niterations=1, nskip=0)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, ids, mask):
        return {"logits": self.block(self.table(ids), src_key_padding_mask=mask == 0)[:, 0]}


def test_several_inputs_of_any_length(cpu):
    module, ids = Text(), np.arange(12).reshape(2, 6) % 9
    mask = (ids < 7).astype(np.int64)
    model = from_torch(module, {"mask": mask, "ids": ids})
    for length in (6, 4):
        expected = module.eval()(*(torch.tensor(x[:, :length]) for x in (ids, mask)))["logits"]
        found = model([mask[:, :length], ids[:, :length]]).get()
        np.testing.assert_allclose(found, expected.detach(), atol=1e-5)


class Odd(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def recurrent(module, x):
    module.hidden = x + getattr(module, "hidden", 0)
    return module.hidden


def centred_by_training(module, x):
    if module.training:
        module.mean = x.mean(0)
    return x - getattr(module, "mean", 0)


def test_a_module_may_keep_a_tensor_that_it_does_not_read(cpu):
    model = from_torch(Odd(lambda m, x: setattr(m, "latest", x) or x * 2), X)
    np.testing.assert_array_equal(model(X).get(), X * 2)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda m, x: x.erfc(), "aten.erfc"),
        (lambda m, x: x if x.sum() > 0 else -x, "cannot be captured"),
        (lambda m, x: x * random.random(), "Python's random state"),
        (lambda m, x: setattr(m, "calls", m.calls + 1) or x, "changes calls"),
        (lambda m, x: setattr(m, "total", m.total + 1) or x, "which tensor total is"),
        (recurrent, "keeps state between calls"),
        (lambda m, x: x + m.total.add_(1), "keeps state between calls"),
        (centred_by_training, "keeps state between calls"),
    ],
)
def test_what_a_plan_cannot_repeat_is_refused(cpu, function, named):
    with pytest.raises((ValueError, NotImplementedError), match=named):
        from_torch(Odd(function), X)


def test_a_backward_of_the_users_own_is_not_lost(cpu):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    with pytest.raises(NumericalError, match=r"gradient of 0\.weight"):
        from_torch(nn.Sequential(nn.Linear(6, 2), Odd(lambda m, x: Reversed.apply(x))), X)


def test_a_wrong_translation_is_caught(cpu, monkeypatch):
    from neonish.pytorch.table import TABLE

    monkeypatch.setitem(TABLE, torch.ops.aten.relu.default, ops.abs)
    with pytest.raises(NumericalError, match=r"aten.relu in module 'stem.2'"):
        from_torch(Net(), X)
