"""Row-sparse tensors: the gradient of a table of which a batch has read only a few rows.

A plan needs fixed shapes, and the number of distinct ids is not fixed. So a row-sparse tensor has
a slot for each id that went into it. The distinct ids come first, in ascending order; each slot
that is left has the id -1 and a row of zeros.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.context import context, scoped
from neonish.core.dispatch import apply, apply_many
from neonish.core.dtypes import INT64
from neonish.core.graph import Value
from neonish.core.layout import Shape
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.axes import spelled
from neonish.ops.custom import record_call
from neonish.ops.elementwise import where, zeros_like
from neonish.ops.indexing import as_indices, embedding, require_in_range, take_rows
from neonish.ops.movement import concatenate
from neonish.ops.operands import Operand, as_tensor, backend_of, floats, refuse
from neonish.ops.rules import require_one_type

if TYPE_CHECKING:
    from neonish.backends.base import Backend


def _infer_unique_ids(ids: Value, limit: int, skip: int | None) -> tuple[Value, Value]:
    if ids.ndim != 1 or ids.dtype != INT64:
        raise ValueError(f"the ids are a vector of int64, not {ids}")
    return Value((min(ids.size, limit),), INT64), Value(ids.shape, INT64)


def _infer_put_rows(table: Value, ids: Value, rows: Value) -> Value:
    require_one_type(table, rows)
    fits = table.ndim and rows.shape == (ids.size, *table.shape[1:])
    if ids.ndim != 1 or ids.dtype != INT64 or not fits:
        raise ValueError(f"the ids {ids} and the rows {rows} do not fit the table {table}")
    return Value(table.shape, table.dtype)


def _put_rows_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    _, ids, rows = saved.inputs
    return [lambda: apply("put_rows", dy, ids, zeros_like(rows)), None, lambda: take_rows(dy, ids)]


# (ids) -> the distinct ids in [0, limit) other than `skip`, ascending and then padded with -1;
# and for each id its slot among those, or -1
define("unique_ids", _infer_unique_ids, rounding="exact")
# (table, distinct ids, rows) -> the table with those rows replaced. Ids out of range are ignored.
define(
    "put_rows", _infer_put_rows, _put_rows_gradient, rounding="exact", axes=spelled(".c,,.c->.c")
)


class RowSparse:
    """A tensor of `shape` that is zero but for some rows. Rows with the same id are added up.

    >>> gradient = RowSparse([7, 2, 7], np.ones((3, 4)), shape=(10, 4))
    >>> gradient.indices, gradient.data[:, 0]
    (array([2, 7]), array([1., 2.], dtype=float32))

    `ids` and `rows` are the tensors on the backend, with their unused slots.
    """

    __array_ufunc__ = None
    ids: Tensor
    rows: Tensor
    shape: Shape

    def __init__(self, ids: Operand, rows: Operand, shape: Sequence[int]) -> None:
        shape = tuple(int(size) for size in shape)
        with backend_of((rows, ids)), scoped(recording=False):
            if not isinstance(ids, Tensor) and not np.size(ids):
                made = no_rows(shape, backend_of(()))
            else:
                ids, (rows,) = as_indices(ids), floats(rows)
                if not shape or rows.shape != (*ids.shape, *shape[1:]):
                    problem = f"{ids.shape} ids and the rows {rows.shape} do not fit {shape}"
                    raise refuse("RowSparse", problem)
                require_in_range("RowSparse", "id", ids, shape[0])
                made = merge_rows(ids, rows, shape)
        self.ids, self.rows, self.shape = made.ids, made.rows, shape

    @property
    def backend(self) -> Backend:
        return self.rows.backend

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    @property
    def indices(self) -> np.ndarray:
        """The ids of the rows that it has, ascending, as a NumPy array."""
        ids = self.ids.get()
        return ids[ids >= 0]

    @property
    def data(self) -> np.ndarray:
        """Those rows, as a NumPy array."""
        return self.rows.get()[self.ids.get() >= 0]

    def to_dense(self) -> Tensor:
        """An ordinary tensor with the same values."""
        return apply("take_grad", self.rows, self.ids, axis=0, shape=self.shape, skip=None)

    def get(self) -> np.ndarray:
        """A dense NumPy copy."""
        dense = np.zeros(self.shape, self.dtype)
        dense[self.indices] = self.data
        return dense

    def with_rows(self, rows: Tensor) -> RowSparse:
        return row_sparse(self.ids, rows, self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.get(), dtype)

    def __add__(self, other: RowSparse | Tensor) -> RowSparse | Tensor:
        if other.shape != self.shape:
            raise refuse("add", f"the shapes {self.shape} and {other.shape} differ")
        if not isinstance(other, RowSparse):
            return self.to_dense() + other
        ids, rows = concatenate([self.ids, other.ids]), concatenate([self.rows, other.rows])
        return merge_rows(ids, rows, self.shape)

    def __mul__(self, factor: Tensor | float) -> RowSparse:
        return self.with_rows(self.rows * _scalar("multiply", factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Tensor | float) -> RowSparse:
        return self.with_rows(self.rows / _scalar("divide", divisor))

    def __repr__(self) -> str:
        return f"RowSparse({self.dtype.name}{list(self.shape)}, at most {self.ids.size} rows)"


def _scalar(op: str, x: Tensor | float) -> Tensor | float:
    if shape := getattr(x, "shape", ()):
        raise refuse(op, f"a row-sparse tensor takes a scalar, not the shape {shape}")
    return x


def row_sparse(ids: Tensor, rows: Tensor, shape: Shape) -> RowSparse:
    """Wrap ids and rows that are merged already."""
    made = RowSparse.__new__(RowSparse)
    made.ids, made.rows, made.shape = ids, rows, shape
    return made


def no_rows(shape: Shape, backend: Backend) -> RowSparse:
    return row_sparse(backend.array([-1], INT64), backend.zeros((1, *shape[1:])), shape)


def merge_rows(ids: Tensor, rows: Tensor, shape: Shape, skip: int | None = None) -> RowSparse:
    """Add up the rows that have one id. `skip`, and ids out of range, are dropped."""
    flat = ids.reshape(-1).astype(INT64)
    distinct, slots = apply_many("unique_ids", flat, limit=shape[0], skip=skip)
    rows, merged = rows.reshape((flat.size, *shape[1:])), (distinct.size, *shape[1:])
    sums = apply("take_grad", rows, slots, axis=0, shape=merged, skip=None)
    return row_sparse(distinct, sums, shape)


def stored_values(gradient: RowSparse | Tensor) -> Tensor:
    """The tensor that holds the stored elements of a dense or row-sparse `gradient`."""
    return gradient.rows if isinstance(gradient, RowSparse) else gradient


def sparse_embedding(input: Operand, weight: Operand, padding_idx: int | None = None) -> Tensor:
    """`embedding`, which gives a parameter `weight` a `RowSparse` gradient."""
    if not isinstance(weight, Tensor) or weight.source is not None:
        return embedding(input, weight, padding_idx)  # upstream ops need dense gradients
    ids = as_indices(as_tensor(input, weight.backend))
    with scoped(recording=False):
        y = embedding(ids, weight, padding_idx)
    record_lookup(ids, weight, y, None if padding_idx is None else padding_idx % len(weight))
    return y


def record_lookup(ids: Tensor, table: Tensor, y: Tensor, skip: int | None) -> None:
    def gradient(saved: Saved, dy: Tensor) -> list[RowSparse | None]:
        return [None, merge_rows(saved.inputs[0], dy, table.shape, skip)]

    record_call("embedding", gradient, [ids, table], [y])


def committed_ids(ids: Tensor) -> Tensor:
    """`ids`, or all -1 if the open trace's commit flag, as known so far, is false.

    A `where` on the whole table would read and write all of it, so the ids are masked instead.
    """
    trace = context.trace
    if trace is None:
        return ids
    commit = trace.indices_are_valid() if trace.commit is None else trace.commit
    return ids if commit is None else where(commit, ids, -1)


def write_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """`table[ids] = rows`, for distinct ids. A plan does it in place."""
    updated = apply("put_rows", table, committed_ids(ids), rows)
    if context.trace:
        context.trace.assign(table, updated, conditional=False)
    else:
        table.set(updated)


class ParameterPart(Tensor):
    """Part of a parameter, such as some rows or a shard, that an optimizer updates in its place."""

    def __init__(self, param: Tensor, values: Tensor) -> None:
        buffer = None if values.is_placeholder else values.buffer
        super().__init__(values.backend, values.value, buffer, values.layout)
        self.name, self.layer, self.layer_class = param.name, param.layer, param.layer_class
        self.param: Tensor = getattr(param, "param", param)  # the parameter that it is a part of
        self.whole_shape = param.whole_shape


class Rows(ParameterPart):
    """The rows `ids` of `table`. An optimizer gets the same rows of its state."""

    def __init__(self, table: Tensor, ids: Tensor, values: Tensor | None = None) -> None:
        super().__init__(table, take_rows(table, ids) if values is None else values)
        self.table, self.ids = table, ids
        self._state_rows: dict[Tensor, Tensor] = {}

    def of(self, state: Tensor) -> Tensor:
        """These rows of a tensor that is shaped like the table."""
        if state not in self._state_rows:
            self._state_rows[state] = take_rows(state, self.ids)
        return self._state_rows[state]

    def write_state(self) -> None:
        for state, rows in self._state_rows.items():
            write_rows(state, self.ids, rows)


@contextmanager
def touched(param: Tensor, gradient: RowSparse | Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the part of `param` that `gradient` touches, and its gradient. Then write it back."""
    if not isinstance(gradient, RowSparse):
        yield param, gradient
        return
    rows = Rows(param, gradient.ids)
    yield rows, gradient.rows
    write_rows(param, rows.ids, rows)
    rows.write_state()
