"""Softmax, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._core.dtypes import FLOAT64, Array, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.reduce import SoftmaxProblem
from dnnbind._core.view import View


def softmax(problem: SoftmaxProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Totals are taken in float64."""
    inputs = [widen(view.numpy()) for view in views[:-1]]
    (_backward if problem.dy else _forward)(problem, inputs, views[-1].numpy())


def _forward(problem: SoftmaxProblem, inputs: list[Array], result: Array) -> None:
    """Subtracting the maximum yields NaN in exactly the slices whose result must be NaN."""
    (a,) = inputs
    shifted = a - a.max(problem.axis, keepdims=True)
    weights = np.exp(shifted, out=None if problem.log else shifted)
    total = _total(weights, problem.axis)
    if problem.log:
        np.subtract(shifted, np.log(total), out=result, casting="unsafe")
    else:
        np.divide(weights, total, out=result, casting="unsafe")


def _backward(problem: SoftmaxProblem, inputs: list[Array], result: Array) -> None:
    dy, y = inputs
    if problem.log:
        np.subtract(dy, np.exp(y) * _total(dy, problem.axis), out=result, casting="unsafe")
    else:
        np.multiply(y, dy - _total(dy * y, problem.axis), out=result, casting="unsafe")


def _total(terms: Array, axis: int) -> Array:
    return np.asarray(terms.sum(axis, FLOAT64, keepdims=True), terms.dtype)
