"""Sums, extremes and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import dnnbind as db
from dnnbind import Tensor
from dnnbind.integrations.torch._backend.aten.table import Call, aten, cast, require, widened


def _axes(dim: Any) -> Any:
    """In ATen, an empty list means all axes."""
    return dim if dim is None or isinstance(dim, int) else tuple(dim) or None


def _reducing(function: Callable[..., Any], *names: str) -> None:
    """Enter a reduction that computes in its result's dtype."""

    @aten(*names)
    def reduce(
        call: Call, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Any:
        return cast(function(cast(x, call.dtype), _axes(dim), keepdims=keepdim), call.dtype)


_reducing(db.sum, "sum", "sum.dim_IntList")
_reducing(db.mean, "mean", "mean.dim")
_reducing(db.prod, "prod", "prod.dim_int")
_reducing(db.max, "max", "amax")
_reducing(db.min, "min", "amin")
_reducing(lambda x, *a, **k: db.max(cast(x, "bool"), *a, **k), "any", "any.dim")
_reducing(lambda x, *a, **k: db.min(cast(x, "bool"), *a, **k), "all", "all.dim")


@aten("var.correction")
def _var(
    call: Call, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    return db.var(x, _axes(dim), ddof=1 if correction is None else correction, keepdims=keepdim)


@aten("var_mean.correction")
def _var_mean(call: Call, x: Tensor, dim: Any = None, **keywords: Any) -> Any:
    mean = db.mean(x, _axes(dim), keepdims=keywords.get("keepdim", False))
    return _var(call, x, dim, **keywords), mean


@aten("std.correction")
def _std(call: Call, x: Tensor, *args: Any, **keywords: Any) -> Any:
    return db.sqrt(_var(call, widened(x), *args, **keywords)).to(dtype=call.dtype)


@aten("linalg_vector_norm")
def _norm(
    call: Call, x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **dtype: Any
) -> Any:
    require(ord in (1, 2), "a norm of order 1 or 2")
    x = widened(cast(x, call.dtype))
    total = db.sum(x * x if ord == 2 else db.abs(x), _axes(dim), keepdims=keepdim)
    return (db.sqrt(total) if ord == 2 else total).to(dtype=call.dtype)


@aten("_weight_norm_interface")
def _weight_norm(call: Call, v: Tensor, g: Tensor, dim: int = 0) -> Any:
    v, others = widened(v), tuple(axis for axis in range(v.ndim) if axis != dim % v.ndim)
    return (v * (widened(g) * db.rsqrt(db.sum(v * v, others, keepdims=True)))).to(dtype=call.dtype)


@aten("argmax")
def _argmax(call: Call, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return db.argmax(x, dim, keepdims=keepdim)


@aten("max.dim")
def _max_argmax(call: Call, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return db.max_argmax(x, dim, keepdims=keepdim)


@aten("topk")
def _topk(
    call: Call, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    return db.topk(x, k, axis=dim, largest=largest)


@aten("cumsum")
def _cumsum(call: Call, x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    return cast(db.cumsum(cast(x, call.dtype), dim), call.dtype)


@aten("_softmax")
def _softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Any:
    return db.softmax(cast(x, call.dtype), dim)


@aten("_log_softmax")
def _log_softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Any:
    return db.softmax(cast(x, call.dtype), dim, log=True)


@aten("_safe_softmax")
def _safe_softmax(call: Call, x: Tensor, dim: int, dtype: Any = None) -> Any:
    is_masked = db.equal(db.max(x, dim, keepdims=True), -math.inf)
    return db.where(is_masked, 0, db.softmax(cast(x, call.dtype), dim))
