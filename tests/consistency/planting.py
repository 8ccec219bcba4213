"""Plant faults in a backend: its real kernel runs, and then its result is spoilt in some way."""

import itertools
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from neonish.compiler import plan as plans
from neonish.data import ArrayIterator
from neonish.layers import GeneralizedCost
from neonish.models.workloads import WORKLOADS
from neonish.transforms import CrossEntropyMulti


def workload(backend, name, batch_size=4, batches=3):
    """The arguments of `check`, and of `fit`: a model, random data, a cost and an optimizer."""
    chosen = WORKLOADS[name]
    with backend:
        x, labels = chosen.random_data(batch_size * batches)
        x = x if chosen.vocabulary else x / 4
        data = ArrayIterator(x, labels, nclass=chosen.classes, batch_size=batch_size)
        model = chosen.model()
        model.initialize(data)
    return model, data, GeneralizedCost(CrossEntropyMulti()), chosen.optimizer()


def plant(backend, op, layer, phase, spoil=None, spoil_inputs=None, output=0):
    """Spoil the kernel that does `op` for `layer`. Returns the list of the nodes that were hit.

    `spoil(array)` gives the wrong value of the first of the kernel's outputs that depends on `op`.
    `spoil_inputs(array)` changes every float input for the length of the launch. With `layer` None,
    the first layer that has such a node is taken.
    """
    honest, kernel_for, hit = backend.candidates, backend.kernel_for, []

    def candidates(node, offered):
        wanted = layer or (hit[0].origin.layers[0] if hit else None)
        member = next(
            (
                member
                for member in node.members
                if (member.op, member.origin.phase) == (op, phase)
                and (op != "convert" or member.output.dtype.kind == "f")
                and (wanted is None or wanted in member.origin.layers)
            ),
            None,
        )
        for position, kernel in enumerate(honest(node, offered)):
            if member and not position:
                hit.append(node)
                target = _first_output_after(node, member.outputs[output])
                yield _spoilt(backend, node, kernel, target, spoil, spoil_inputs)
            yield kernel

    def uncached(node, offered):  # or layers of the same shapes would share the fault
        backend._chosen.clear()
        return kernel_for(node, offered)

    backend.candidates, backend.kernel_for = candidates, uncached
    return hit


def _first_output_after(node, value):
    reached = [value]
    for member in node.members:
        if any(v in reached for v in member.inputs):
            reached += member.outputs
    return next(node.outputs.index(v) for v in reached if v in node.outputs)


def _spoilt(backend, node, kernel, target, spoil, spoil_inputs):
    def bind(operands):
        inputs = [
            place
            for place in zip(operands.inputs, node.inputs, kernel.input_layouts, strict=True)
            if spoil_inputs and place[1].dtype.kind == "f"
        ]
        output = operands.outputs[target], node.outputs[target], kernel.output_layouts[target]
        saved = []

        def write(place, array):
            backend.write(place[0], place[1], np.asarray(array), place[2])

        def before():
            saved[:] = [backend.read(*place) for place in inputs]
            for place, array in zip(inputs, saved, strict=True):
                write(place, spoil_inputs(array))

        def after():
            for place, array in zip(inputs, saved, strict=True):
                write(place, array)
            if spoil:
                write(output, spoil(backend.read(*output)))

        packing = kernel.packing.bind(operands) if kernel.packing else ()
        return [before, *packing, *kernel.bind(operands), after]

    return replace(kernel, name=f"{kernel.name} (planted)", bind=bind)


# Ways to be wrong


def scaled(factor):
    return lambda y: y * factor


def one_element(y):
    """An ordinary element is off by a hundredth of the tensor's typical size."""
    y.flat[y.size * 2 // 3] += np.sqrt(np.mean(y**2)) / 100
    return y


def zeroed(*key):
    def spoil(y):
        y[key] = 0
        return y

    return spoil


LAST_COLUMN, LAST_CHANNEL, LAST_ROW = (..., -1), (slice(None), -1), (-1,)


def misread_layout(y):
    """Channels last, taken for channels first."""
    return np.moveaxis(y, 1, -1).reshape(y.shape)


def swapped_axes(y):
    return y.swapaxes(-1, -2).copy()


def flipped(y):
    return y[..., ::-1, ::-1].copy()


def to_tf32(x):
    bits = np.array(x, np.float32).view(np.uint32)
    return ((bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)


def stale():
    """After the first launch, one row is never written again."""
    first = []

    def spoil(y):
        first[:] = first or [y[-1].copy()]
        y[-1] = first[0]
        return y

    return spoil


def from_launch(count, spoil):
    launches = itertools.count()
    return lambda y: spoil(y) if next(launches) >= count else y


def only_launch(count, spoil):
    launches = itertools.count()
    return lambda y: spoil(y) if next(launches) == count else y


# Faults outside the kernels


def with_attrs(**changes):
    """A rewrite, for `plant_pass`."""
    return lambda node: replace(node, attrs={**node.attrs, **changes})


def plant_pass(backend, op, layer, rewrite):
    """Add a first pass that puts `rewrite(node)` in the place of a layer's node."""
    passes = backend.passes

    def planted_rewrite(graph):
        return graph.rewritten(
            rewrite(node) if node.op == op and layer in node.origin.layers else node
            for node in graph.nodes
        )

    backend.passes = lambda: [planted_rewrite, *passes()]


@contextmanager
def freed_too_early(layer):
    """Have the arena plan give the memory of what `layer` keeps for bprop to a later tensor."""
    lifetimes_of, plan_arena, chosen = plans.Plan._lifetimes, plans.plan_arena, []

    def lifetimes(plan, outside):
        found = lifetimes_of(plan, outside)
        producers, users = plan.graph.producers(), plan.graph.consumers()
        kept = next(
            value
            for value, node in producers.items()
            if plan._roots[value] in found
            and value.dtype.kind == "f"
            and node.origin.phase == "fprop"
            and layer
            in next((n.origin.layers for n in users[value] if n.origin.phase == "bprop"), ())
        )
        nodes = plan.graph.nodes
        last_forward = max(nodes.index(n) for n in users[kept] if n.origin.phase == "fprop")
        first_backward = min(nodes.index(n) for n in users[kept] if n.origin.phase == "bprop")
        kept = plan._roots[kept]
        between = (
            value
            for value in producers
            if value in found
            and last_forward < found[value].first < first_backward
            and found[value].nbytes <= found[kept].nbytes
        )
        chosen[:] = kept, max(between, key=lambda value: found[value].nbytes)
        return found

    def overlapping(found):
        offsets, size = plan_arena(found)
        kept, intruder = chosen
        return offsets | {intruder: offsets[kept]}, size

    with (
        mock.patch.object(plans.Plan, "_lifetimes", lifetimes),
        mock.patch.object(plans, "plan_arena", overlapping),
    ):
        yield


def plant_race(backend, op, layer, phase):
    """A kernel that is right when it is launched alone, and wrong in the midst of others."""
    launch, is_alone = backend.launch, []

    def launch_alone(calls):
        is_alone.append(True)
        try:
            launch(calls)
        finally:
            is_alone.pop()

    backend.launch = launch_alone
    return plant(backend, op, layer, phase, lambda y: y if is_alone else zeroed(*LAST_ROW)(y))
