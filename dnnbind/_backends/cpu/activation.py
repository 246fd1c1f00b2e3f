"""The activations, which the convolutions' epilogue shares, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnbind._backends.base import Scalars
from dnnbind._core.dtypes import Array, compute_dtype
from dnnbind._core.problems.base import ActivationProblem
from dnnbind._core.view import View

# The temporaries of this many values stay in the cache.
_VALUES_AT_ONCE = 1 << 15


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _sigmoid_slope(x: Array) -> Array:
    tail = np.exp(-abs(x))
    return np.asarray(tail / (1 + tail) ** 2)


def _normal_below(x: Array) -> Array:
    # NumPy has no error function.
    tails = map(math.erfc, (x * -math.sqrt(0.5)).ravel().tolist())
    return np.asarray(0.5 * np.fromiter(tails, x.dtype, x.size).reshape(x.shape))


#: These take float32 or float64 arrays, which they may overwrite.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0, out=x),
    "relu6": lambda x: np.clip(x, 0, 6, out=x),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x, out=x),
    "sigmoid": _sigmoid,
    "tanh": lambda x: np.tanh(x, out=x),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _normal_below(x),
}

_GRADIENTS: dict[str, Callable[[Array, Array], Array]] = {
    "relu": lambda dy, x: np.where(x <= 0, 0, dy),
    "relu6": lambda dy, x: np.where((x <= 0) | (x >= 6), 0, dy),
    "leaky_relu": lambda dy, x: np.where(x > 0, dy, 0.01 * dy),
    "sigmoid": lambda dy, x: dy * _sigmoid_slope(x),
    "tanh": lambda dy, x: dy * (4 * _sigmoid_slope(2 * x)),
    "silu": lambda dy, x: dy * (_sigmoid(x) + x * _sigmoid_slope(x)),
    "gelu": lambda dy, x: dy * (_normal_below(x) + x * np.exp(-0.5 * x * x) / math.sqrt(math.tau)),
}


def activation(problem: ActivationProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Widen, apply and store a part at a time."""
    arrays = [view.numpy() for view in views]
    modes: Any = [["readonly"]] * len(arrays[1:]) + [["writeonly"]]
    with np.nditer(
        arrays,
        ["external_loop", "buffered"],
        modes,
        [compute_dtype(problem.x.dtype)] * len(arrays),
        casting="unsafe",
        buffersize=_VALUES_AT_ONCE,
    ) as parts:
        for *inputs, result in parts:
            if problem.dy:
                result[...] = _GRADIENTS[problem.name](*inputs)
            else:
                result[...] = ACTIVATIONS[problem.name](inputs[0].copy())
