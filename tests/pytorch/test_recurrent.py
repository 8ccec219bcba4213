"""PyTorch's recurrent modules run on our time loop."""

from unittest import mock

import numpy as np
import pytest

import neonish

torch = pytest.importorskip("torch")

from neonish.pytorch.table import recurrent  # noqa: E402
from tests.pytorch.test_compile import _fresh, agree, compiled  # noqa: E402, F401

nn = torch.nn


@pytest.fixture(autouse=True)
def _traced():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


class Tagger(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(3, 5, **options)

    def forward(self, x, state=None):
        y, final = self.rnn(x, state)
        return y, torch.stack(final if isinstance(final, tuple) else [final])


class Classifier(Tagger):
    def forward(self, x):
        return self.rnn(x)[0][:, -1]


@pytest.mark.parametrize(
    "kind, options",
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.GRU, {"bias": False, "batch_first": True}),
        (nn.RNN, {"num_layers": 2, "bias": False}),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
def test_outputs_states_and_gradients_agree(kind, options, monkeypatch):
    loop = mock.Mock(wraps=recurrent.recurrent)
    monkeypatch.setattr(recurrent, "recurrent", loop)

    def use(function, module):
        x = torch.randn(4, 4, 3, requires_grad=True)
        start = function(x)[1].detach().requires_grad_()
        y, final = function(x, tuple(start) if kind is nn.LSTM else start[0])
        (y.sin().sum() + final.cos().sum()).backward()
        return y, final, x.grad, start.grad

    agree(Tagger(kind, **options), use)
    assert loop.called


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dropout_lies_between_the_layers(kind):
    """The first call compares it with PyTorch's, on the same masks."""
    module = Tagger(kind, num_layers=3, dropout=0.5, batch_first=True, bidirectional=True)
    x, function = torch.randn(2, 4, 3), compiled(module)
    first, second = function(x)[0], function(x)[0]
    assert not first.equal(second) and first.all()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_with_a_projection_is_unrolled():
    agree(Classifier(nn.LSTM, proj_size=2), lambda function, _: function(torch.randn(2, 4, 3)))


def test_from_torch_takes_an_lstm(cpu):
    module, x = Classifier(nn.LSTM, num_layers=2, batch_first=True), torch.randn(6, 9, 3)
    found = neonish.from_torch(module, x[:2]).get_outputs(x.numpy())
    np.testing.assert_allclose(found, module(x).detach(), 1e-4, 1e-6)
