"""Norms. Their statistics are in float32 or better, which is all that `stash_type` may ask for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import axis_of, sliced, stacked
from dnnbind.onnx._operators.table import Own, operator
from dnnbind.onnx._values import FLOAT32, HALVES, Shape, widened

# ONNX's numbers for float32, float16 and bfloat16.
_Stash = Literal[1, 10, 16]


def _parameters(x: Tensor, **given: Tensor | None) -> dict[str, Any]:
    """Return the parameters that are there, in one dtype that a norm of `x` takes."""
    present = {name: each for name, each in given.items() if each is not None}
    is_mixed = x.dtype in HALVES and any(each.dtype != x.dtype for each in present.values())
    return {name: each.to(dtype=FLOAT32 if is_mixed else x.dtype) for name, each in present.items()}


def _check_training(given: Mapping[str, Any]) -> str | None:
    is_implied = given["outputs"] > 1 and not given.get("training_mode")
    return "statistics as outputs, but no training_mode" if is_implied else None


@operator("BatchNormalization", outputs=3, check=_check_training)
def _batch_norm(
    x: Tensor,
    scale: Own,
    bias: Own,
    mean: Own,
    var: Own,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    outputs: int,
) -> Any:
    channels = x if x.ndim > 1 else x[:, None]
    if not training_mode:
        parameters = _parameters(x, scale=scale, bias=bias, mean=mean, var=var)
        return db.batch_norm(channels, **parameters, eps=epsilon).reshape(x.shape)
    parameters = _parameters(x, scale=scale, bias=bias)
    y, *batch = db.batch_norm_training(channels, **parameters, eps=epsilon)
    running = (
        (old.to(dtype=new.dtype) * momentum + new * (1 - momentum)).to(dtype=old.dtype)
        for old, new in zip((mean, var), batch, strict=True)
    )
    return y.reshape(x.shape), *running


@operator("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Own, bias: Own, *, epsilon: float) -> Any:
    return db.group_norm(x, x.shape[1], **_parameters(x, scale=scale, bias=bias), eps=epsilon)


@operator("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Own,
    bias: Own,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: _Stash = 1,
    version: int,
) -> Any:
    if version < 21 and scale.size == num_groups:  # there the parameters are those of each group
        shape = num_groups, x.shape[1] // num_groups
        scale, bias = (db.broadcast_to(p[:, None], shape).reshape(-1) for p in (scale, bias))
    return db.group_norm(x, num_groups, **_parameters(x, scale=scale, bias=bias), eps=epsilon)


@operator("LayerNormalization")
def _layer_norm(
    x: Tensor, scale: Own, bias: Own | None = None, *, axis: int, epsilon: float, stash_type: _Stash
) -> Any:
    return _over_last_axes(db.layer_norm, x, axis, epsilon, scale=scale, bias=bias)


@operator("RMSNormalization")
def _rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: _Stash) -> Any:
    return _over_last_axes(db.rms_norm, x, axis, epsilon, scale=scale).to(dtype=scale.dtype)


def _over_last_axes(norm: Any, x: Tensor, axis: int, eps: float, **given: Tensor | None) -> Any:
    """The parameters broadcast, and may vary along the other axes too."""
    axes: Shape = tuple(range(axis_of(axis, x.ndim), x.ndim))
    parameters = _parameters(x, **given)
    if all(each.shape == x.shape[axes[0] :] for each in parameters.values()):
        return norm(x, axis=axes, **parameters, eps=eps)
    y = norm(widened(x), axis=axes, eps=eps) * widened(parameters["scale"])
    return (y + widened(parameters["bias"]) if "bias" in parameters else y).to(dtype=x.dtype)


@operator("LpNormalization")
def _lp_normalization(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Any:
    wide = widened(x)
    total = db.sum(abs(wide) if p == 1 else wide * wide, axis, keepdims=True)
    y = wide / (total if p == 1 else db.sqrt(total))
    return db.where(db.equal(total, 0), 0, y).to(dtype=x.dtype)


@operator("LRN")
def _local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Any:
    wide = widened(x)
    squares = db.pad(wide * wide, {1: ((size - 1) // 2, size // 2)})
    total = db.sum(stacked([sliced(squares, 1, slice(i, i + x.shape[1])) for i in range(size)]), 0)
    return (wide * (bias + alpha / size * total) ** -beta).to(dtype=x.dtype)
