"""Activations, and softmax. ONNX's own functions serve for the rarer ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import along, axis_of
from dnnbind.onnx._operators.casts import converted
from dnnbind.onnx._operators.table import Host, Number, operator
from dnnbind.onnx._values import is_integer


def _activation(name: str, x: Tensor) -> Any:
    return db.activation(x, name)


for _name in ("HardSwish", "Mish", "Sigmoid", "Softplus", "Tanh"):
    operator(_name)(functools.partial(_activation, _name.lower()))


@operator("Relu")
def _relu(x: Tensor) -> Any:
    return db.maximum(x, 0) if is_integer(x.dtype) else db.activation(x, "relu")


@operator("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float) -> Any:
    return db.activation(x, ("leaky_relu", alpha))


@operator("PRelu")
def _parametric_relu(x: Tensor, slope: Tensor) -> Any:
    return db.where(x < 0, x * slope, x)


@operator("Elu")
def _elu(x: Tensor, *, alpha: float) -> Any:
    return db.activation(x, ("elu", alpha))


@operator("Gelu")
def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Any:
    return db.activation(x, "gelu" if approximate == "none" else "gelu_tanh")


@operator("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Any:
    return db.clip(x * alpha + beta, 0, 1)


@operator("Shrink")
def _shrink(x: Tensor, *, bias: float, lambd: float) -> Any:
    """ONNX's function would round the attributes for integers."""
    real = x.to(dtype="float64") if is_integer(x.dtype) else x
    y = db.where(real < -lambd, real + bias, db.where(real > lambd, real - bias, 0))
    return converted(y, x.dtype)


def _check_inference(given: Mapping[str, Any]) -> str | None:
    drops = given.get("training_mode") and given.get("ratio", 1)
    return "training_mode on; export the model for inference" if drops else None


@operator("Dropout", outputs=2, check=_check_inference)
def _dropout(
    x: Tensor,
    ratio: Host | None = None,
    training_mode: Number = False,
    *,
    seed: int = 0,
    outputs: int,
    version: int,
) -> Any:
    """Outside training, neither `ratio` nor `seed` has an effect."""
    if fault := _check_inference({"training_mode": training_mode, "ratio": ratio is None or ratio}):
        raise db.NotSupportedError(fault)
    kept = np.ones((), bool if version >= 10 else x.dtype)
    return (x, np.broadcast_to(kept, x.shape))[:outputs]


def _hardmax(x: Tensor, axis: int) -> Any:
    if not x.size:
        return x
    best = db.argmax(x, axis, keepdims=True)
    return db.equal(best, along(np.arange(x.shape[axis]), axis, x.ndim)).to(dtype=x.dtype)


def _over_axis(function: Callable[..., Any], x: Tensor, *, axis: int, version: int) -> Any:
    """Before opset 13, all axes from `axis` on count as one."""
    axis = axis_of(axis, x.ndim)
    if version >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), axis).reshape(x.shape)


operator("Softmax")(functools.partial(_over_axis, db.softmax))
operator("LogSoftmax")(functools.partial(_over_axis, functools.partial(db.softmax, log=True)))
operator("Hardmax")(functools.partial(_over_axis, _hardmax))
