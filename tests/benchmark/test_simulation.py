"""The simulation of many threads: its arithmetic, and its OpenMP runtime on a real step."""

import numpy as np
import pytest

from benchmarks import simulation
from benchmarks.simulation import CHUNK, FORK, SERIAL, Cost


def test_a_phase_takes_its_longest_share_and_chunks_go_to_the_first_free_thread():
    static = [(0, 0, FORK, 1), (0, 0, 0, 5), (0, 0, 1, 3), (0, 1, SERIAL, 2)]
    chunks = [(1, 1, CHUNK - i, ms) for i, ms in [(0, 4), (2, 1), (1, 1), (3, 1)]]
    stretches = np.array([*static, (1, 1, 0, 0), (1, 1, 1, 0), *chunks]) * [1, 1, 1, 10**6]
    barrier = simulation.BARRIER_US_PER_LEVEL / 1e3
    costs = simulation.costs_by_node(stretches, threads=2)
    assert costs[0] == pytest.approx(Cost(11, 5, 3, 2 * barrier))
    assert costs[1] == pytest.approx(Cost(7, 4, 0, barrier))


def test_every_node_of_a_step_is_seen_and_the_large_ones_are_shared():
    nodes = simulation.simulate("mlp", threads=8, steps=3)
    assert all(cost.work > 0 for cost in nodes.values())
    first = next(cost for node, cost in nodes.items() if "linear" in node)
    assert first.barriers and first.work / 8 <= first.longest_shares + first.serial < first.work
