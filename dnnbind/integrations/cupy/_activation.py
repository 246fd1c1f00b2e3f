"""Activations and softmax, and their gradients."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind.integrations.cupy._arguments import check_alike, compute_dtype, member, namespace
from dnnbind.integrations.cupy._memory import cupy_pool


class _Mode(enum.IntEnum):
    """``cudnnActivationMode_t``, less IDENTITY, which cuDNN takes only in a fused convolution."""

    SIGMOID = 0
    RELU = 1
    TANH = 2
    CLIPPED_RELU = 3
    ELU = 4
    SWISH = 6


class _Algorithm(enum.IntEnum):
    """``cudnnSoftmaxAlgorithm_t``."""

    FAST = 0
    ACCURATE = 1
    LOG = 2


# CuPy leaves the beta of SWISH at cuDNN's default of 1, which makes it SiLU.
_NAMES = {_Mode.SIGMOID: "sigmoid", _Mode.TANH: "tanh", _Mode.SWISH: "silu"}


def activation_forward(x: Any, mode: int, coef: float = 0.0) -> Any:
    """Return an activation of `x`.

    `mode` is 0 for sigmoid, 1 for ReLU, 2 for tanh, 3 for a ReLU that is clipped at `coef`, 4 for
    ELU with the alpha `coef`, or 6 for swish. Both ReLUs give 0 for NaN, as in CuPy.

    >>> activation_forward(np.array([-1.0, 2.0, 7.0]), 3, 5.0).tolist()
    [0.0, 2.0, 5.0]
    """
    xp, mode, coef = namespace(x=x), member("mode", mode, _Mode), float(coef)
    y = xp.empty(x.shape, x.dtype)
    with cupy_pool(), np.errstate(all="ignore"):
        match mode:
            case _Mode.RELU:
                xp.fmax(x, 0, out=y)
            case _Mode.CLIPPED_RELU:
                xp.fmin(xp.fmax(x, 0, out=y), coef, out=y)
            case _Mode.ELU:
                xp.multiply(xp.expm1(x, dtype=compute_dtype(x)), coef, out=y)
                xp.copyto(y, x, where=x > 0)
            case _:
                db.activation(x, _NAMES[mode], out=y)
    return y


def activation_backward(x: Any, y: Any, gy: Any, mode: int, coef: float = 0.0) -> Any:
    """Return the gradient of `x`, given the result `y` of `activation_forward` and its gradient.

    As in cuDNN, the slopes of sigmoid, tanh and ELU come from `y`. A ReLU's slope is 0 at a kink.
    """
    xp, mode, coef = namespace(x=x, y=y, gy=gy), member("mode", mode, _Mode), float(coef)
    check_alike(x=x, y=y, gy=gy)
    gx, wide = xp.empty(x.shape, x.dtype), compute_dtype(x)
    with cupy_pool(), np.errstate(all="ignore"):
        match mode:
            case _Mode.SIGMOID:
                xp.multiply(xp.subtract(1, y, dtype=wide) * y, gy, out=gx)
            case _Mode.RELU:
                db.activation_backward(gy, y, "relu", out=gx)
            case _Mode.TANH:
                xp.multiply(1 - xp.square(y, dtype=wide), gy, out=gx)
            case _Mode.CLIPPED_RELU:
                unclipped = xp.where(x.astype(wide, copy=False) < coef, gy, gy.dtype.type(0))
                db.activation_backward(unclipped, y, "relu", out=gx)
            case _Mode.ELU:
                xp.multiply(xp.add(y, coef, dtype=wide), gy, out=gx)
                xp.copyto(gx, gy, where=x > 0)
            case _Mode.SWISH:
                db.activation_backward(gy, x, "silu", out=gx)
    return gx


def softmax_forward(x: Any, axis: int, algorithm: int) -> Any:
    """Return the softmax of `x` along an axis.

    `algorithm` is 0 or 1 for the softmax, neither of which overflows, or 2 for its logarithm.

    >>> softmax_forward(np.array([[1000.0, 1000.0]]), 1, 1).tolist()
    [[0.5, 0.5]]
    """
    xp, log = namespace(x=x), member("algorithm", algorithm, _Algorithm) is _Algorithm.LOG
    with cupy_pool():
        return db.softmax(x, axis, log=log, out=xp.empty(x.shape, x.dtype))


def softmax_backward(y: Any, gy: Any, axis: int, algorithm: int) -> Any:
    """Return the input's gradient, given the result `y` of `softmax_forward` and its gradient."""
    xp, log = namespace(y=y, gy=gy), member("algorithm", algorithm, _Algorithm) is _Algorithm.LOG
    check_alike(y=y, gy=gy)
    with cupy_pool():
        return db.softmax_backward(gy, y, axis, log=log, out=xp.empty(y.shape, y.dtype))
