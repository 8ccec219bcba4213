"""Each pass leaves the results alone, and really improves the graph."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neonish import ops
from neonish.backends.cpu import CpuBackend
from neonish.backends.reference import interpret
from neonish.compiler.choose_kernels import choose_kernels
from neonish.compiler.function import CompiledFunction
from neonish.compiler.fuse_elementwise import FUSED_ELEMENTWISE, MAX_MEMBERS, fuse_elementwise
from neonish.compiler.fusion import fuse
from neonish.compiler.plan_arena import ALIGNMENT_BYTES, Lifetime, plan_arena
from neonish.compiler.simplify import drop_dead_nodes, merge_repeats
from neonish.core.context import attributed_to
from neonish.core.layout import Layout
from neonish.core.trace import trace

X = np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype(np.float32)


def rewritten(rewrite, function):
    """The graph of `function(X)` after a pass, which is checked to compute the same."""
    before = trace(CpuBackend(), function, X).graph
    after = rewrite(before)

    def results(graph):
        known = interpret(graph.nodes, {graph.inputs[0]: X})
        return [known[value] for value in graph.outputs]

    np.testing.assert_equal(results(after), results(before))
    return after


def names(graph):
    return ["+".join(member.op for member in node.members) for node in graph.nodes]


def fuse_all(graph):
    return fuse_elementwise(graph, lambda node: True)


def test_dead_nodes_are_dropped():
    graph = rewritten(drop_dead_nodes, lambda x: [ops.sin(ops.cos(x)), ops.exp(x)][1])
    assert names(graph) == ["exp"]


def test_repeats_are_merged_but_not_across_attributes_or_layers():
    def function(x):
        with attributed_to("other"):
            apart = ops.exp(x)
        return [*(ops.exp(x).sum(axis, keepdims=True) for axis in (0, 0, 1)), apart]

    assert names(rewritten(merge_repeats, function)) == ["exp", "exp", "sum", "sum"]


def test_constants_that_only_compare_equal_are_not_merged():
    graph = rewritten(merge_repeats, lambda x: [1 / (x * zero) for zero in (0.0, -0.0)])
    assert names(graph).count("multiply") == 2


def test_a_chain_fuses_with_its_constants_and_names_all_its_layers():
    def function(x):
        with attributed_to("a"):
            x = x * 2
        with attributed_to("b"):
            return ops.relu(x)

    (node,) = rewritten(fuse_all, function).nodes
    assert (node.op, node.origin.layer, len(node.inputs)) == (FUSED_ELEMENTWISE, "a+b", 1)


def test_fusion_never_closes_a_cycle():
    def function(x):
        weights = ops.exp(-x)
        return ops.sin(weights / weights.sum(1, keepdims=True))

    assert names(rewritten(fuse_all, function)) == ["negative+exp", "sum", "divide+sin"]


def test_fusion_keeps_to_one_phase_and_a_bounded_size():
    def function(x):
        for _ in range(MAX_MEMBERS + 2):
            x = -x
        with attributed_to(None, "update"):
            return ops.exp(x)

    sizes = [len(node.members) for node in rewritten(fuse_all, function).nodes]
    assert sizes == [MAX_MEMBERS, 2, 1]


def test_a_fused_node_waits_for_all_its_inputs_and_gives_what_others_need():
    def function(x):
        first = ops.exp(x)
        return first + ops.sin(x), ops.cos(first)

    graph = rewritten(lambda g: fuse(g, [("pair", [g.nodes[0], g.nodes[2]])]), function)
    assert names(graph) == ["sin", "exp+add", "cos"] and len(graph.nodes[1].outputs) == 2


def test_a_fused_node_without_a_kernel_runs_as_its_members(cpu):
    graph = rewritten(lambda g: choose_kernels(fuse_all(g), cpu)[0], lambda x: ops.exp(-x))
    assert names(graph) == ["negative", "exp"]


class Blocked(CpuBackend):
    """Its `relu` insists on a layout."""

    def candidates(self, node, offered):
        for kernel in super().candidates(node, offered):
            layouts = (Layout("blocked", 4),)
            needs = (
                {"input_layouts": layouts, "output_layouts": layouts} if node.op == "relu" else {}
            )
            yield replace(kernel, **needs)


def test_a_layout_is_kept_between_nodes_and_converted_once():
    graph = rewritten(
        lambda g: choose_kernels(g, Blocked())[0], lambda x: ops.relu(ops.relu(x)) + ops.relu(x)
    )
    assert names(graph) == ["convert", "relu", "relu", "relu", "add"]


def test_results_are_made_contiguous():
    graph = rewritten(lambda g: choose_kernels(g, Blocked())[0], ops.relu)
    assert names(graph) == ["convert", "relu", "convert"]


def test_a_pass_can_be_switched_off(cpu):
    def launches():
        return len(CompiledFunction(lambda x: [-x, -x], cpu).run(X).plan.launchers)

    assert launches() == 1
    cpu.disabled_passes.add("merge_repeats")
    assert launches() == 2


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5), st.integers(0, 3000)), max_size=30))
def test_blocks_that_are_alive_together_never_overlap(drawn):
    lifetimes = {
        i: Lifetime(first, first + span, size) for i, (first, span, size) in enumerate(drawn)
    }
    offsets, total = plan_arena(lifetimes)
    assert all(offset % ALIGNMENT_BYTES == 0 for offset in offsets.values())
    for moment in range(15):
        owners = np.zeros(total, int)
        for key, (first, last, size) in lifetimes.items():
            assert offsets[key] + size <= total
            owners[offsets[key] : offsets[key] + size] += first <= moment <= last
        assert owners.max(initial=0) <= 1


@pytest.mark.parametrize("length", [3, 30])
def test_the_arena_of_a_chain_does_not_grow_with_its_length(cpu, length):
    def chain(x):
        for _ in range(length):
            x = ops.sin(x)
        return x

    x = np.ones(1024, np.float32)
    assert CompiledFunction(chain, cpu).run(x).plan.arena_bytes == 3 * x.nbytes
