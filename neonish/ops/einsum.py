"""`einsum`, as transposes, sums and matmuls."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from neonish.core.annotations import inherit_lengths
from neonish.core.dispatch import apply
from neonish.core.dtypes import is_float
from neonish.core.tensor import Tensor
from neonish.ops.linalg import matmul
from neonish.ops.operands import Operand, promote, refuse

_SUBSCRIPTS = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_FIRST_SPARE = 0x3B1  # the axes of an ellipsis get Greek letters


class _Term(NamedTuple):
    """A tensor, with a letter for each axis."""

    tensor: Tensor
    letters: str

    def arranged(self, *groups: str) -> Tensor:
        """The tensor with one axis for each group of its letters."""
        moved = self.tensor.transpose([self.letters.index(c) for c in "".join(groups)])
        sizes = dict(zip(self.letters, self.tensor.shape, strict=True))
        return moved.reshape([math.prod(sizes[c] for c in group) for group in groups])

    def summed(self, kept: Iterable[str]) -> _Term:
        """Summed over the letters that are not kept."""
        letters = _among(self.letters, kept)
        axes = [i for i, c in enumerate(self.letters) if c not in letters]
        return _Term(self.tensor.sum(axes).astype(self.tensor.dtype), letters) if axes else self


def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """A sum of products in Einstein's notation, as in NumPy: `einsum("nij,njk->nik", a, b)`.

    With more than two operands, the pair with the smallest result is contracted first.
    """
    tensors = promote(*operands, at_least="int")
    inputs, output = _parse(subscripts, tensors)
    sizes: dict[str, int] = {}
    for x, letters in zip(tensors, inputs, strict=True):
        for letter, size in zip(letters, x.shape, strict=True):
            if size != 1 and sizes.setdefault(letter, size) != size:
                shapes = ", ".join(str(x.shape) for x in tensors)
                raise refuse("einsum", f"the shapes {shapes} do not fit {subscripts!r}")
    terms = [_distinct(x, letters) for x, letters in zip(tensors, inputs, strict=True)]

    def needed_after(pair: tuple[int, int]) -> str:
        others = "".join(term.letters for i, term in enumerate(terms) if i not in pair)
        return _among("".join(terms[i].letters for i in pair), output + others)

    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: math.prod(sizes[c] for c in needed_after(pair)))
        terms[i] = _contract(terms[i], terms[j], needed_after((i, j)), sizes)
        del terms[j]
    last = terms[0].summed(output)
    y = last.arranged(*(_among(letter, last.letters) for letter in output))
    aligned = (x for x, letters in zip(tensors, inputs, strict=True) if letters[:2] == output[:2])
    return inherit_lengths(y, *aligned)


def _among(letters: str, others: Iterable[str]) -> str:
    return "".join(letter for letter in dict.fromkeys(letters) if letter in others)


def _parse(subscripts: str, tensors: list[Tensor]) -> tuple[list[str], str]:
    """A letter for each axis of each operand, and of the result."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    given = left.split(",")
    if not all(_SUBSCRIPTS.fullmatch(part) for part in (*given, right)):
        raise refuse("einsum", f"{subscripts!r} is not of the form 'ij,...jk->...ik'")
    spare = [x.ndim - len(part.replace("...", "")) for x, part in zip(tensors, given, strict=False)]
    counts = zip(spare, given, strict=False)
    if len(given) != len(tensors) or any(n < 0 or (n and "." not in part) for n, part in counts):
        shapes = ", ".join(str(x.shape) for x in tensors)
        raise refuse("einsum", f"{subscripts!r} does not name the axes of {shapes}")
    dots = "".join(chr(_FIRST_SPARE + i) for i in range(max(spare)))
    inputs = [
        part.replace("...", dots[len(dots) - n :]) for n, part in zip(spare, given, strict=True)
    ]
    if not arrow:
        once = (letter for letter, count in Counter(left).items() if count == 1 and letter != ",")
        return inputs, dots + "".join(sorted(once))
    output = right.replace("...", dots)
    if _among(output, "".join(inputs)) != output or not set(dots) <= set(output):
        raise refuse("einsum", f"the output of {subscripts!r} repeats, invents or drops an axis")
    return inputs, output


def _distinct(x: Tensor, letters: str) -> _Term:
    """Take the diagonal of each repeated letter, and drop the axes of size 1, which broadcast."""
    sizes = dict(zip(letters, x.shape, strict=True))
    if tuple(sizes[letter] for letter in letters) != x.shape:
        raise refuse("einsum", f"{x.shape} has no diagonal {letters!r}")
    if len(sizes) < len(letters):
        grids = dict(zip(sizes, np.indices(tuple(sizes.values()), sparse=True), strict=True))
        x = x[tuple(grids[letter] for letter in letters)]
    kept = "".join(letter for letter, size in sizes.items() if size != 1)
    return _Term(x.reshape([sizes[letter] for letter in kept]), kept)


def _contract(a: _Term, b: _Term, kept: str, sizes: dict[str, int]) -> _Term:
    a, b = a.summed(kept + b.letters), b.summed(kept + a.letters)
    shared = _among(a.letters, b.letters)
    stack = _among(shared, kept)
    inner = _among(shared, set(shared) - set(stack))
    rows, columns = (_among(x.letters, set(x.letters) - set(shared)) for x in (a, b))
    if not inner:
        y = a.arranged(stack, rows, "") * b.arranged(stack, "", columns)
    elif not is_float(a.tensor.dtype):
        y = matmul(a.arranged(stack, rows, inner), b.arranged(stack, inner, columns))
    else:  # GEMM takes transposed operands without a copy
        turn_a, turn_b = a.letters == stack + inner + rows, b.letters == stack + columns + inner
        front = [stack] if stack else []
        left = a.arranged(*front, *((inner, rows) if turn_a else (rows, inner)))
        right = b.arranged(*front, *((columns, inner) if turn_b else (inner, columns)))
        y = apply("matmul", left, right, transpose_a=turn_a, transpose_b=turn_b)
    letters = stack + rows + columns
    return _Term(y.reshape([sizes[letter] for letter in letters]), letters)
