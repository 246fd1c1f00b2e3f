"""The elementwise table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnbind._backends.base import Scalars
from dnnbind._core.dtypes import Array, compute_dtype, widen
from dnnbind._core.problems import ElementwiseProblem
from dnnbind._core.view import View


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu(x: Array) -> Array:
    # NumPy has no error function.
    tails = map(math.erfc, (x * -math.sqrt(0.5)).ravel().tolist())
    return np.asarray(0.5 * x * np.fromiter(tails, x.dtype, x.size).reshape(x.shape))


#: These take float32 or float64 arrays, which they may overwrite.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0, out=x),
    "relu6": lambda x: np.clip(x, 0, 6, out=x),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x, out=x),
    "sigmoid": _sigmoid,
    "tanh": lambda x: np.tanh(x, out=x),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
}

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
