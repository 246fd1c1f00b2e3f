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
    if problem.log:  # a maximum's weight of 1 stays out of the sum, where it would swamp the rest
        is_peak = shifted == 0
        ties = np.asarray(is_peak.sum(problem.axis, keepdims=True) - 1, a.dtype)
        rest = _total(np.where(is_peak, 0, np.exp(shifted)), problem.axis) + ties
        np.subtract(shifted, np.log1p(rest), out=result, casting="unsafe")
    else:
        weights = np.exp(shifted, out=shifted)
        np.divide(weights, _total(weights, problem.axis), out=result, casting="unsafe")


def _backward(problem: SoftmaxProblem, inputs: list[Array], result: Array) -> None:
    dy, y = inputs
    if problem.log:
        np.subtract(dy, np.exp(y) * _total(dy, problem.axis), out=result, casting="unsafe")
    else:
        np.multiply(y, dy - _total(dy * y, problem.axis), out=result, casting="unsafe")


def _total(terms: Array, axis: int) -> Array:
    return np.asarray(terms.sum(axis, FLOAT64, keepdims=True), terms.dtype)
