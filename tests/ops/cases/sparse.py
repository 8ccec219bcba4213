"""The two ops behind row-sparse gradients."""

import numpy as np

from neonish.core.dispatch import apply, apply_many
from tests.ops.case import Case, integers


def unique(label, ids, limit, skip=None):
    def in_torch(ids):
        valid = (ids >= 0) & (ids < limit) & (ids != (-1 if skip is None else skip))
        found = ids[valid].unique()
        distinct = ids.new_full([min(len(ids), limit)], -1)
        distinct[: len(found)] = found
        return distinct, (found < ids[:, None]).sum(1).where(valid, -1)

    def run(F, ids):
        return apply_many("unique_ids", ids, limit=limit, skip=skip)

    return Case(f"unique_ids-{label}", run, [ids], torch=in_torch)


def put(label, ids, shape):
    def in_torch(table, ids, rows):
        valid = (ids >= 0) & (ids < len(table))
        return table.index_copy(0, ids[valid], rows[valid])

    inputs = [shape, np.array(ids), (len(ids), *shape[1:])]
    return Case(f"put_rows-{label}", lambda F, *x: apply("put_rows", *x), inputs, torch=in_torch)


CASES = [
    unique("one", np.array([4]), 5),
    unique("none-valid", np.array([-1, 5, 2]), 5, skip=2),
    unique("more-ids-than-rows", integers(37, low=-2, high=9), 7, skip=3),
    unique("repeats", integers(1031, high=1500), 1500),
    unique("wide", integers(300, low=2**33 - 200, high=2**33 + 200), 2**34),
    put("some", [5, -1, 0, 7, 3], (7, 19)),
    put("vector", [2, 0], (3,)),
    put("many", np.random.RandomState(0).permutation(1100)[:1027], (1100, 3, 11)),
]
