import numpy as np
import pytest

from neonish.data import ArrayIterator
from neonish.initializers import Constant
from neonish.layers import Affine, Conv, GeneralizedCost
from neonish.models import Model, freeze
from neonish.optimizers import Adam
from neonish.optimizers.schedules import Progress
from neonish.transforms import CrossEntropyMulti, Rectlin, Softmax

HEAD = {"out.W", "out_bias.W"}
SECOND = {"c2.W", *(f"c2_bnorm.{name}" for name in ("beta", "gamma", "gmean", "gvar"))}


@pytest.fixture
def model(cpu):
    convs = [Conv((3, 3, 4), batch_norm=True, activation=Rectlin(), name=n) for n in ("c1", "c2")]
    return Model([convs, Affine(3, bias=Constant(0), activation=Softmax(), name="out")], (1, 6, 6))


@pytest.mark.parametrize(
    ("layer", "changed", "backward_through"),
    [(None, HEAD, set()), ("c1", HEAD | SECOND, {"c2", "c2_bnorm", "c2_Rectlin"})],
)
def test_only_what_follows_trains_or_is_differentiated(
    cpu, model, layer, changed, backward_through
):
    x, labels = cpu.rng.randn(8, 1, 6, 6), np.arange(8) % 3
    cost, optimizer = GeneralizedCost(CrossEntropyMulti()), Adam()
    before = model.state_dict()
    freeze(model, layer)
    model.fit(ArrayIterator(x, labels, nclass=3, batch_size=4), cost, optimizer, num_epochs=1)
    after = model.state_dict()
    assert {name for name in after if (after[name] != before[name]).any()} == changed

    program, _ = model.training_step(cost, optimizer).prepare((x, labels), Progress())
    origins = [node.origin for node in program.traced.graph.nodes]
    backward = {o.layer for o in origins if o.phase == "bprop" and o.layer[:2] in ("c1", "c2")}
    assert backward == backward_through


def test_a_wrong_layer_is_explained(model):
    with pytest.raises(ValueError, match="no layer 'c3'; the outermost are c1, "):
        freeze(model, "c3")
    with pytest.raises(ValueError, match="no layer with parameters follows 'out'"):
        freeze(model, "out")
