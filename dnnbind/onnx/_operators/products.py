"""Matrix products and Einstein sums."""

from __future__ import annotations

import collections
import functools
import math
import re
from typing import Any, NamedTuple

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import moved
from dnnbind.onnx._operators.casts import converted
from dnnbind.onnx._operators.table import Precision, operator
from dnnbind.onnx._values import is_integer

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(f"{_TERM}(,{_TERM})*(->{_TERM})?")


@operator("MatMul", precision=Precision.HALF)
def _matmul(a: Tensor, b: Tensor) -> Any:
    if not is_integer(a.dtype):
        return db.matmul(a, b)
    # cuBLAS has no such product, so all terms are formed and summed.
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} have no product")
    if b.ndim == 1:
        return db.sum(a * b, -1, dtype=a.dtype)
    return db.sum(a[..., None] * (b if a.ndim == 1 else b[..., None, :, :]), -2, dtype=a.dtype)


@operator("Gemm", precision=Precision.HALF)
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    trans_a: int,
    trans_b: int,
) -> Any:
    a, b = moved(a, -1, -2) if trans_a and a.ndim > 1 else a, b.T if trans_b else b
    c = c if beta else None
    if not is_integer(a.dtype):
        return db.matmul(a, b, bias=c if c is None or beta == 1 else c * beta, alpha=alpha)
    terms = [(_matmul(a, b), alpha)] + ([] if c is None else [(c, beta)])
    if all(factor == 1 for _, factor in terms):
        return functools.reduce(db.add, (term for term, _ in terms))
    scaled = (term.to(dtype="float64") * factor for term, factor in terms)
    return converted(functools.reduce(db.add, scaled), a.dtype)


class _Term(NamedTuple):
    """An operand, and a label for each axis. Those of an ellipsis are digits, from its end."""

    x: Tensor
    labels: list[str]

    def arranged(self, *groups: list[str]) -> Tensor:
        """Return the view with the axes in this order."""
        return self.x.permute([self.labels.index(label) for group in groups for label in group])

    def sizes(self, group: list[str]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in group]


def _check_equation(given: Any) -> str | None:
    is_valid = _EQUATION.fullmatch(given["equation"].replace(" ", ""))
    return None if is_valid else f"equation={given['equation']!r}"


@operator("Einsum", precision=Precision.HALF, check=_check_equation)
def _einsum(*operands: Tensor, equation: str) -> Any:
    """The operands are contracted from left to right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise ValueError(f"{equation!r} needs {len(texts)} operands, not {len(operands)}")
    terms = [_Term(x, _labels(text, x.ndim)) for x, text in zip(operands, texts, strict=True)]
    counts = collections.Counter(label for term in terms for label in term.labels)
    once = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    text = right if arrow else "..." + "".join(once)
    broadcast = sum(map(str.isdigit, counts)) * ("..." in text)
    wanted = _labels(text, len(text.replace("...", "")) + broadcast)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= counts.keys():
        raise ValueError(f"the result of {equation!r} has a label twice, or one of no operand")

    result, *rest = map(_diagonals, terms)
    while rest:
        other = rest.pop(0)
        result = _contracted(result, other, {*wanted, *(n for t in rest for n in t.labels)})
    return _summed(result, set(wanted)).arranged(wanted)


def _labels(text: str, rank: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ValueError(f"the term {text!r} does not fit {rank} axes")
    return [*before, *map(str, range(hidden, 0, -1)), *after]


def _diagonals(term: _Term) -> _Term:
    """Return the term with each label once."""
    for label in [each for each, count in collections.Counter(term.labels).items() if count > 1]:
        places = [axis for axis, each in enumerate(term.labels) if each == label]
        others = [axis for axis in range(term.x.ndim) if axis not in places]
        x, n = term.x.permute(others + places), term.x.shape[places[0]]
        flat = x.reshape(*x.shape[: len(others)], n ** len(places))
        diagonal = np.arange(n) * sum(n**power for power in range(len(places)))
        term = _Term(db.take(flat, diagonal, axis=-1), [*(term.labels[i] for i in others), label])
    return term


def _summed(term: _Term, kept: set[str]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in kept)
    x = db.sum(term.x, axes, dtype=term.x.dtype) if axes else term.x
    return _Term(x, [label for label in term.labels if label in kept])


def _contracted(a: _Term, b: _Term, kept: set[str]) -> _Term:
    """Return the product of two terms, as one batch of matrix products."""
    # An axis that is summed, and has size 1 on one side, is summed before the product.
    shared = {n for n in a.labels if n in b.labels and 1 not in (*a.sizes([n]), *b.sizes([n]))}
    a, b = _summed(a, kept | shared), _summed(b, kept | shared)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(term: _Term, *groups: list[str]) -> Tensor:
        merged = (math.prod(term.sizes(group)) for group in groups)
        return term.arranged(batch, *groups).reshape(*term.sizes(batch), *merged)

    y = _matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    shape = *y.shape[:-2], *a.sizes(rows), *b.sizes(columns)
    return _Term(y.reshape(shape), batch + rows + columns)
