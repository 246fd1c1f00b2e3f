"""Reductions, and running sums."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.reduce import CumsumProblem, ReduceProblem
from dnnbind._core.reductions import summands
from dnnbind._core.view import View


def reduce(problem: ReduceProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Call the function of the problem's row in the table of reductions."""
    a, *results = (view.numpy() for view in views)
    found = problem.reduction.numpy(a, problem.axes, problem.result.dtype, problem.divisor)
    for result, values in zip(results, found, strict=True):
        result[...] = np.reshape(values, result.shape)


def cumsum(problem: CumsumProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Floats are summed in float64."""
    a, result = (view.numpy() for view in views)
    terms, accumulator = summands(a, result.dtype)
    result[...] = np.cumsum(terms, problem.axis, accumulator)
