"""Batch normalization."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._backends.base import Scalars
from dnnbind._core.dtypes import compute_dtype, widen
from dnnbind._core.problems.base import BatchNormProblem
from dnnbind._core.view import View


def batch_norm(problem: BatchNormProblem, views: Sequence[View], scalars: Scalars) -> None:
    """The mean is subtracted first, so that a large one costs no digits."""
    x, *vectors, result = (view.numpy() for view in views)
    mean, var, *rest = (widen(v).reshape(-1, *[1] * (x.ndim - 2)) for v in vectors)
    values = np.subtract(x, mean, dtype=compute_dtype(x.dtype))
    values *= (rest.pop(0) if problem.has_scale else 1) / np.sqrt(var + scalars[0])
    if rest:
        values += rest[0]
    result[...] = values
