"""Plant faults in `mkl`, one at a time, and print a table of what the checker says of each.

python -m tests.consistency.planted_faults
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import neonish
from neonish.backends import create_backend
from neonish.consistency import check
from neonish.data import ArrayIterator
from tests.consistency import planting as p


class Planted(NamedTuple):
    what: str
    workload: str
    layer: str | None  # None: the first that has such a node
    phase: str
    catch: Callable  # (backend, workload) -> (fault, the layer that was hit)


def first_fault(backend, name, context=None, dirty=False, batch_size=4):
    model, data, cost, optimizer = p.workload(backend, name, batch_size)
    if dirty:
        x, labels = next(data.batches())
        x = np.array(x)
        x.flat[x.size // 2] = np.nan
        data = ArrayIterator(x, labels, nclass=data.nclass)
    with context or nullcontext():
        return check(model, data, cost, optimizer, [backend], steps=2, progress=False).first


def kernel(what, name, layer, phase, op, spoil=None, dirty=False, batch_size=4, **options):
    def catch(backend):
        wrong = spoil() if spoil is p.stale else spoil
        hit = p.plant(backend, op, layer, phase, wrong, **options)
        fault = first_fault(backend, name, dirty=dirty, batch_size=batch_size)
        assert hit, f"the plan of {name} no longer has a {op} in {layer} ({phase}) to spoil"
        return fault, layer or hit[0].origin.layers[0]

    return Planted(what, name, layer, phase, catch)


def rewrite(what, name, layer, phase, op, change):
    def catch(backend):
        p.plant_pass(backend, op, layer, change)
        return first_fault(backend, name), layer

    return Planted(what, name, layer, phase, catch)


def arena(name, layer):
    def catch(backend):
        return first_fault(backend, name, p.freed_too_early(layer)), layer

    return Planted("the arena plan reuses memory too early", name, layer, "bprop", catch)


def race(name, layer, phase, op):
    def catch(backend):
        p.plant_race(backend, op, layer, phase)
        return first_fault(backend, name), layer

    return Planted("wrong in a replay, right when run alone", name, layer, phase, catch)


def late(what, name, layer, phase, op, spoil):
    """A fault that a plain `fit` meets at step 50."""

    def catch(backend):
        model, data, cost, optimizer = p.workload(backend, name, batch_size=16, batches=60)
        optimizer.learning_rate = 1e-3
        p.plant(backend, op, layer, phase, p.from_launch(50, spoil))
        try:
            model.fit(data, cost=cost, optimizer=optimizer, num_epochs=1)
        except neonish.NumericalError as error:
            return error.fault if error.step == 50 else None, layer
        return None, layer

    return Planted(f"{what}, from step 50 of `fit` on", name, layer, phase, catch)


TENTH, MILLE = p.scaled(1.1), p.scaled(1.001)
EDGE, CHANNEL, ROW = (p.zeroed(*key) for key in (p.LAST_COLUMN, p.LAST_CHANNEL, p.LAST_ROW))
WEIGHT_GRAD, INPUT_GRAD = "conv_weight_grad", "conv_input_grad"

# ruff: noqa: E501
# fmt: off
FAULTS = [
    kernel("a conversion misreads the layout", "digits-cnn", None, "fprop", "convert", p.misread_layout),
    kernel("a conversion swaps H and W", "mnist-cnn", None, "bprop", "convert", p.swapped_axes),
    kernel("a conversion drops a channel", "gtsrb", None, "fprop", "convert", CHANNEL),
    kernel("one element off by 1%", "gtsrb", "c1", "fprop", "conv2d", p.one_element),
    kernel("one element off by 1%", "mlp", "fc1", "fprop", "linear", p.one_element),
    kernel("scaled by 1.001", "gtsrb", "c2", "fprop", "conv2d", MILLE),
    kernel("scaled by 1.001", "resnet20", "s2b1_c1_bnorm", "fprop", "batch_norm", MILLE),
    kernel("scaled by 1.001", "gtsrb", "mean", "fprop", "avg_pool2d", MILLE),
    kernel("the edge column is dropped", "digits-cnn", "c1", "fprop", "conv2d", EDGE),
    kernel("the edge column is dropped", "mnist-cnn", "p1", "fprop", "max_pool2d", EDGE),
    kernel("a NaN is swallowed", "mnist-cnn", "c1_Rectlin", "fprop", "relu", np.nan_to_num, True),
    kernel("a NaN is swallowed", "digits-cnn", "p2", "fprop", "max_pool2d", np.nan_to_num, True),
    kernel("one row is stale", "mnist-cnn", "c2", "fprop", "conv2d", p.stale),
    kernel("TF32 for float32", "gtsrb", "c2", "fprop", "conv2d", spoil_inputs=p.to_tf32),
    kernel("TF32 for float32", "mlp", "fc1", "fprop", "linear", spoil_inputs=p.to_tf32),
    kernel("TF32 for float32", "digits-cnn", "c2", "bprop", WEIGHT_GRAD, spoil_inputs=p.to_tf32),
    kernel("a fused dense layer loses a column, at batch 32", "mlp", "fc1_Rectlin", "fprop", "relu", EDGE, batch_size=32),
    kernel("a fused residual sum loses its edge", "resnet20", "s1b0_Rectlin", "fprop", "relu", EDGE),
    kernel("one element, after a fused batch norm", "resnet20", "s1b1_c2", "fprop", "conv2d", p.one_element),
    kernel("dropout's scale is off by 10%", "gtsrb", "drop", "fprop", "dropout", TENTH),
    kernel("the cost is scaled by 1.001", "mlp", "cost", "fprop", "cross_entropy", MILLE),
    kernel("the input gradient loses its edge", "digits-cnn", "c2", "bprop", INPUT_GRAD, EDGE),
    kernel("the input gradient, scaled by 1.001", "mnist-cnn", "c2", "bprop", INPUT_GRAD, MILLE),
    kernel("an input gradient, written in place, loses a row", "resnet20", "s2b1_c2", "bprop", INPUT_GRAD, ROW),
    kernel("a filter's gradient, after a fused batch norm's", "resnet20", "s2b1_c2", "bprop", WEIGHT_GRAD, MILLE),
    kernel("one element of a first layer's filter gradient", "mnist-cnn", "c1", "bprop", WEIGHT_GRAD, p.one_element),
    kernel("the filter's gradient is flipped", "gtsrb", "c1", "bprop", WEIGHT_GRAD, p.flipped),
    kernel("one element of a filter's gradient", "mnist-cnn", "c2", "bprop", WEIGHT_GRAD, p.one_element),
    kernel("the bias gradient, scaled by 1.001", "mnist-cnn", "c1", "bprop", "sum", MILLE),
    kernel("a dense gradient loses a row", "mlp", "out", "bprop", "matmul", ROW),
    kernel("ReLU's gradient, scaled by 1.001", "mlp", "fc1_Rectlin", "bprop", "relu_grad", MILLE),
    kernel("a fused dense gradient, by 1.001, at batch 32", "mlp", "fc1_Rectlin", "bprop", "relu_grad", MILLE, batch_size=32),
    kernel("max pooling picks the first cell", "gtsrb", "p2", "bprop", "max_pool_index", np.zeros_like),
    kernel("max pooling's gradient, by 1.001", "mnist-cnn", "p2", "bprop", "max_pool_grad", MILLE),
    kernel("the average's gradient loses its edge", "gtsrb", "mean", "bprop", "broadcast_to", EDGE),
    kernel("dropout's gradient is off by 10%", "gtsrb", "drop", "bprop", "dropout", TENTH),
    kernel("batch norm's input gradient, by 1.001", "resnet20", "s3b2_c1_bnorm", "bprop", "batch_norm_input_grad", MILLE),
    kernel("gamma's gradient loses a channel", "resnet20", "s1b0_c2_bnorm", "bprop", "batch_norm_param_grads", ROW),
    kernel("the cost's gradient loses a row", "mnist-cnn", "cost", "bprop", "cross_entropy_grad", ROW),
    kernel("the velocity, scaled by 1.001", "digits-cnn", "c2", "update", "subtract", MILLE),
    kernel("one new weight is off by 1%", "mlp", "fc1", "update", "add", p.one_element),
    kernel("the batch variance, by 1.001", "resnet20", "stem_bnorm", "fprop", "batch_moments", MILLE, output=1),
    kernel("running statistics, by 1.001", "resnet20", "s2b0_c1_bnorm", "fprop", "add", MILLE),
    rewrite("a rewrite loses eps", "resnet20", "s1b2_c1_bnorm", "fprop", "batch_norm", p.with_attrs(eps=0.0)),
    rewrite("a rewrite drops a ReLU", "digits-cnn", "c1_Rectlin", "fprop", "relu", lambda node: replace(node, op="copy")),
    rewrite("a rewrite swaps two operands", "mlp", "fc1_Rectlin", "bprop", "relu_grad", lambda node: replace(node, inputs=node.inputs[::-1])),
    arena("mlp", "out"),
    race("mnist-cnn", "c2", "bprop", WEIGHT_GRAD),
    late("a NaN", "mlp", "fc1", "bprop", "matmul", p.scaled(np.nan)),
    late("a finite jump", "digits-cnn", "c2", "fprop", "conv2d", p.scaled(300)),
]
# fmt: on


def try_out(planted, backend):
    """The fault that is reported, and whether it has the right layer and phase."""
    with backend:
        fault, layer = planted.catch(backend)
    return fault, bool(fault) and layer in fault.layer.split("+") and fault.phase == planted.phase


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| planted fault | model | reported layer | phase | op | kernel | right |")
    print("|---" * 7 + "|")
    caught = 0
    for planted in FAULTS:
        fault, is_right = try_out(planted, create_backend("mkl", rng_seed=0, threads=1))
        caught += is_right
        told = ["missed", "", "", ""]
        if fault:
            name = fault.kernel.removesuffix(" (planted)")
            told = [f"`{fault.layer}`", fault.phase, f"`{fault.op}`", f"`{name}`"]
        cells = [planted.what, f"`{planted.workload}`", *told, "yes" if is_right else "NO"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{caught} of {len(FAULTS)} were caught, with the right layer and phase.")
    return caught != len(FAULTS)


if __name__ == "__main__":
    sys.exit(main())
