"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dnnbind._core.dtypes import FLOAT64, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.reduce import ArgmaxProblem, ReduceProblem
from dnnbind._core.view import View


def reduce(problem: ReduceProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Sum in float64: across rows NumPy adds one by one, and float32 would stall at 2**24."""
    a, result = (view.numpy() for view in views)
    if problem.operation == "farthest":
        low, high = int(a.min()), int(a.max())
        result[...] = low if ~low > high else high
        return
    total = np.add.reduce(a, problem.axes, FLOAT64)
    if problem.operation == "mean":
        total = total / math.prod(a.shape[axis] for axis in problem.axes)
    result[...] = np.reshape(total, result.shape)


def argmax(problem: ArgmaxProblem, views: Sequence[View], scalars: Scalars) -> None:
    """NumPy's argmax has the same rules for ties and NaN."""
    (a, values, indices), (axis,) = (view.numpy() for view in views), problem.axes
    best = np.argmax(widen(a), axis, keepdims=True)
    values[...] = np.take_along_axis(a, best, axis).reshape(values.shape)
    indices[...] = best.reshape(indices.shape)
