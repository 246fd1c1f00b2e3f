"""Softmax."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._backends.base import Scalars
from dnnbind._core.dtypes import FLOAT64, widen
from dnnbind._core.problems import SoftmaxProblem
from dnnbind._core.view import View


def softmax(problem: SoftmaxProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Subtracting the maximum makes NaN of just the slices that must be NaN."""
    a, result = widen(views[0].numpy()), views[1].numpy()
    shifted = a - a.max(problem.axis, keepdims=True)
    weights = np.exp(shifted, out=None if problem.log else shifted)
    total = weights.sum(problem.axis, FLOAT64, keepdims=True).astype(a.dtype)
    if problem.log:
        np.subtract(shifted, np.log(total), out=result, casting="unsafe")
    else:
        np.divide(weights, total, out=result, casting="unsafe")
