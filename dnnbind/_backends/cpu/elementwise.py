"""The elementwise table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnbind._backends.base import Scalars
from dnnbind._core.dtypes import compute_dtype, widen
from dnnbind._core.problems.base import ElementwiseProblem
from dnnbind._core.view import View

#: These take the keywords of a ufunc.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x, **ufunc: np.reciprocal(np.sqrt(widen(x)), **ufunc),
}


def elementwise(problem: ElementwiseProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Apply one row of the table."""
    *inputs, result = (view.numpy() for view in views)
    if problem.operation == "differs":
        np.not_equal(inputs[0], inputs[1], out=result)
        return
    dtype = compute_dtype(result.dtype)
    if problem.scalar_at is not None:
        inputs.insert(problem.scalar_at, np.asarray(scalars[0], dtype))
    _ARITHMETIC[problem.operation](*inputs, out=result, dtype=dtype, casting="unsafe")
