import numpy as np
import pytest

from neonish import autograd, ops
from neonish.layers import GeneralizedCost
from neonish.transforms import CrossEntropyMulti


@pytest.mark.parametrize(
    ("smoothing", "weights"), [(0.1, None), (0, [1, 0, 3]), (0.2, [2, 1, 0.5])]
)
def test_the_cost_layer_smooths_and_weighs_as_pytorch_does(backend, smoothing, weights):
    torch = pytest.importorskip("torch")
    logits, labels = backend.rng.randn(5, 3).astype(np.float32), np.array([0, 2, 1, 1, 2])
    x, twin = backend.array(logits), torch.tensor(logits, requires_grad=True)
    cost = GeneralizedCost(CrossEntropyMulti(label_smoothing=smoothing, class_weights=weights))
    x.attach_grad()
    with autograd.record():
        loss = cost(ops.softmax(x), labels)
    loss.backward()
    weight = weights and torch.tensor(weights, dtype=torch.float32)
    wanted = torch.nn.functional.cross_entropy(
        twin, torch.tensor(labels), weight, reduction="none", label_smoothing=smoothing
    ).mean()
    wanted.backward()
    assert float(loss) == pytest.approx(wanted.item(), rel=1e-5)
    np.testing.assert_allclose(x.grad.get(), twin.grad, atol=1e-6)
