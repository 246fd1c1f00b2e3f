"""Reductions, running sums, and the best entries along an axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import axis_of, sliced
from dnnbind.onnx._operators.casts import converted
from dnnbind.onnx._operators.table import Ints, Number, Precision, operator
from dnnbind.onnx._values import Shape, is_integer, widened

#: Each keeps the reduced axes.
_Reduce = Callable[[Tensor, Shape], Any]


def _sum(x: Tensor, axes: Shape) -> Any:
    return db.sum(x, axes, dtype=x.dtype, keepdims=True)


def _mean(x: Tensor, axes: Shape) -> Any:
    if not x.size:
        return _sum(x, axes) if is_integer(x.dtype) else _sum(x, axes) / 0
    if is_integer(x.dtype):  # in 64 bits, so that the sum does not wrap round
        return db.mean(x, axes, dtype=f"{x.dtype.kind}8", keepdims=True)
    return db.mean(x, axes, keepdims=True)


def _extreme(largest: bool, x: Tensor, axes: Shape) -> Any:
    """That of nothing is the other end of the dtype's range."""
    if x.size:
        return (db.max if largest else db.min)(x, axes, keepdims=True)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    value = not largest if x.dtype == bool else -math.inf if largest else math.inf
    return db.full(tuple(shape), value, dtype=x.dtype)


def _real(x: Tensor) -> Any:
    return x.to(dtype="float64") if is_integer(x.dtype) else widened(x)


def _log_sum_exp(x: Tensor, axes: Shape) -> Any:
    peak = _extreme(True, x := _real(x), axes)
    shift = db.where(abs(peak) < math.inf, peak, 0)
    return db.log(_sum(db.exp(x - shift), axes)) + shift


def _squares(x: Tensor) -> Any:
    return x * x


_BOUNDED: dict[str, _Reduce] = {
    "ReduceMax": functools.partial(_extreme, True),
    "ReduceMean": _mean,
    "ReduceMin": functools.partial(_extreme, False),
    "ReduceLogSum": lambda x, axes: db.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}
_UNBOUNDED: dict[str, _Reduce] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: db.sqrt(_sum(_squares(_real(x)), axes)),
    "ReduceProd": lambda x, axes: db.prod(x, axes, dtype=x.dtype, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(_squares(widened(x)), axes),
}


def _reduce(
    function: _Reduce,
    x: Tensor,
    axes: Ints | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Any:
    default = () if noop_with_empty_axes else range(x.ndim)
    axes = tuple(sorted({*normalize_axis_tuple(axes or default, x.ndim, allow_duplicate=True)}))
    y = converted(function(x, axes), x.dtype)
    return y if keepdims else y.reshape([n for axis, n in enumerate(y.shape) if axis not in axes])


for _name, _function in (_BOUNDED | _UNBOUNDED).items():
    _precision = Precision.WIDE if _name in _UNBOUNDED else Precision.FOLLOWS
    operator(_name, precision=_precision)(functools.partial(_reduce, _function))


@operator("ArgMax")
def _argmax(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Any:
    axis = axis_of(axis, x.ndim)
    if select_last_index:
        backwards = sliced(x, axis, slice(None, None, -1))
        return x.shape[axis] - 1 - db.argmax(backwards, axis, keepdims=bool(keepdims))
    return db.argmax(x, axis, keepdims=bool(keepdims))


@operator("ArgMin")
def _argmin(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Any:
    mirrored = ~x if is_integer(x.dtype) else -x
    return _argmax(mirrored, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@operator("TopK", outputs=2)
def _top_k(x: Tensor, k: Number, *, axis: int, largest: int = 1, sorted: int = 1) -> Any:
    """Where the order is left open, it is sorted too."""
    return tuple(db.topk(x, k, axis=axis, largest=bool(largest)))


def _running_sums(x: Tensor, axis: int) -> Any:
    return db.cumsum(x, axis, dtype=x.dtype)


def _running_products(x: Tensor, axis: int) -> Any:
    """Each step doubles the number of factors."""
    y = widened(x)
    for level in range(max(x.shape[axis] - 1, 0).bit_length()):
        y = y * _delayed(y, axis, 1 << level, 1)
    return y.to(dtype=x.dtype)


def _delayed(x: Tensor, axis: int, steps: int, value: int) -> Tensor:
    return sliced(db.pad(x, {axis: (steps, 0)}, value=value), axis, slice(x.shape[axis]))


def _accumulate(
    function: Callable[[Tensor, int], Any],
    identity: int,
    x: Tensor,
    axis: Number,
    *,
    exclusive: int,
    reverse: int,
) -> Any:
    axis, order = axis_of(axis, x.ndim), slice(None, None, -1 if reverse else 1)
    x = sliced(x, axis, order)
    return sliced(function(_delayed(x, axis, 1, identity) if exclusive else x, axis), axis, order)


operator("CumSum", precision=Precision.WIDE)(functools.partial(_accumulate, _running_sums, 0))
operator("CumProd", precision=Precision.WIDE)(functools.partial(_accumulate, _running_products, 1))
