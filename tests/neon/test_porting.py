"""The ported code in docs/from-neon.md works as it is printed."""

import re
from pathlib import Path

import numpy as np

from neonish import ops
from neonish.data import NervanaDataIterator
from neonish.initializers import Constant
from neonish.layers import GRU, Affine, GeneralizedCost, Layer, RecurrentLast
from neonish.models import Model
from neonish.optimizers import Adam

PAGE = Path(__file__).parents[2] / "docs" / "from-neon.md"


def test_the_ported_layer_iterator_and_cost_train_together(cpu):
    cpu.bsz = 16
    names = {"np": np, "ops": ops, "Layer": Layer, "GeneralizedCost": GeneralizedCost}
    names["NervanaDataIterator"] = NervanaDataIterator
    section = PAGE.read_text(encoding="utf-8").partition("## Porting")[2]
    for block in re.findall(r"```python\n(.*?)```", section, re.DOTALL)[1:]:  # the first is neon's
        exec(block, names)

    data = names["Windows"](np.sin(np.arange(50) / 2))
    layers = [GRU(8, reset_cells=True), RecurrentLast(), names["Gain"](Constant(1)), Affine(1)]
    model = Model(layers)
    costs = model.fit(data, names["cost"], Adam(learning_rate=0.03), 15).epoch_costs
    assert costs[-1] < costs[0] / 20
    assert model.get_outputs(data).shape == (40, 1)
