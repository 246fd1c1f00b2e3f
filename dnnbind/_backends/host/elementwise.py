"""The elementwise table: activations on float32 or float64 arrays, which they may overwrite."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from dnnbind._core.dtypes import Array


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu(x: Array) -> Array:
    # NumPy has no error function.
    tails = map(math.erfc, (x * -math.sqrt(0.5)).ravel().tolist())
    return np.asarray(0.5 * x * np.fromiter(tails, x.dtype, x.size).reshape(x.shape))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0, out=x),
    "relu6": lambda x: np.clip(x, 0, 6, out=x),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x, out=x),
    "sigmoid": _sigmoid,
    "tanh": lambda x: np.tanh(x, out=x),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
}
