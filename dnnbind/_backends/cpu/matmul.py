"""Matrix products, on NumPy's BLAS."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._core.dtypes import accumulator_dtype, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.matmul import MatmulProblem
from dnnbind._core.view import View


def matmul(problem: MatmulProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Sum the terms in float32 or float64, and round once."""
    a, b, result = views[0].numpy(), views[1].numpy(), views[-1].numpy()
    dtype = accumulator_dtype(result.dtype)
    alpha, beta = np.array(scalars, dtype)
    total = (
        result if result.dtype == dtype and not problem.has_beta else np.empty(result.shape, dtype)
    )
    if problem.has_product:
        np.matmul(widen(a), widen(b), out=total)
        if alpha != 1:
            total *= alpha
    else:
        total[...] = 0
    if problem.has_beta:
        total += beta * widen(result)
    if problem.bias:
        total += widen(views[2].numpy())
    if total is not result:
        result[...] = total
