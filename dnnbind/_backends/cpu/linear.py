"""The dense layer, on NumPy's BLAS."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dnnbind._backends.cpu.elementwise import activated
from dnnbind._core.dtypes import convert, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.linear import GatedLinearProblem, LinearProblem
from dnnbind._core.view import View


def linear(problem: LinearProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Sum the terms in float32 or float64, and round once."""
    x, w, *addends, result = (view.numpy() for view in views)
    if isinstance(problem, GatedLinearProblem):
        x = convert(widen(x) * widen(addends.pop()), x.dtype)
    rows = widen(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    total = (rows @ widen(w).T).reshape(result.shape)
    for addend in addends:
        total += widen(addend)
    result[...] = activated(problem.activation, total)
