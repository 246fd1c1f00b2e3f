"""Tensors that are made from a shape: constants, ranges and random numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import along, axis_of, sliced
from dnnbind.onnx._operators.casts import converted
from dnnbind.onnx._operators.table import Calls, Host, Ints, Like, Number, Own, operator
from dnnbind.onnx._values import FLOAT32, INT64, Array, DType, Shape, is_integer, widened


@operator("ConstantOfShape")
def _constant_of_shape(shape: Ints, *, value: Array | None = None) -> Any:
    return np.broadcast_to(np.zeros((), FLOAT32) if value is None else value.reshape(()), shape)


@operator("Range")
def _range(start: Host, limit: Number, delta: Number) -> Any:
    if not delta:
        raise ValueError("delta is 0")
    if is_integer(start.dtype):
        return np.array(range(start.item(), limit, delta), start.dtype)
    count = max(math.ceil((limit - start.item()) / delta), 0)
    return (start.item() + delta * np.arange(count)).astype(start.dtype)


@operator("EyeLike")
def _eye_like(x: Like, *, dtype: DType | None = None, k: int) -> Any:
    rows, columns = x.shape
    return np.eye(rows, columns, k, x.dtype if dtype is None else dtype)


@operator("Trilu")
def _triangle(x: Tensor, k: Number = 0, *, upper: int) -> Any:
    rows, columns = x.shape[-2:]
    diagonal = db.subtract(np.arange(columns), np.arange(rows)[:, None])
    return db.where(diagonal >= k if upper else diagonal <= k, x, False)


@operator("OneHot")
def _one_hot(indices: Own, depth: Number, values: Own, *, axis: int, version: int) -> Any:
    axis, depth = axis_of(axis, indices.ndim + 1), int(depth)
    picks = sliced(converted(indices, INT64), axis, None)
    picks = db.where(picks < 0, picks + depth, picks) if version >= 11 else picks
    is_hot = db.equal(picks, along(np.arange(depth), axis, picks.ndim))
    return db.where(is_hot, values[1], values[0])


@operator("RandomUniform")
def _uniform(
    calls: Calls, *, shape: Shape, dtype: DType, seed: int, low: float, high: float
) -> Any:
    return low + (high - low) * db.random_uniform(shape, seed=calls + seed, dtype=dtype)


@operator("RandomNormal")
def _normal(
    calls: Calls, *, shape: Shape, dtype: DType, seed: int, mean: float, scale: float
) -> Any:
    return mean + scale * db.random_normal(shape, seed=calls + seed, dtype=dtype)


@operator("RandomUniformLike")
def _uniform_like(
    calls: Calls, x: Like, *, dtype: DType | None = None, seed: int, low: float, high: float
) -> Any:
    dtype = x.dtype if dtype is None else dtype
    return _uniform(calls, shape=x.shape, dtype=dtype, seed=seed, low=low, high=high)


@operator("RandomNormalLike")
def _normal_like(
    calls: Calls, x: Like, *, dtype: DType | None = None, seed: int, mean: float, scale: float
) -> Any:
    dtype = x.dtype if dtype is None else dtype
    return _normal(calls, shape=x.shape, dtype=dtype, seed=seed, mean=mean, scale=scale)


@operator("Bernoulli")
def _bernoulli(calls: Calls, p: Tensor, *, dtype: DType | None = None, seed: int) -> Any:
    draws = db.random_uniform(p.shape, seed=calls + seed, dtype=widened(p).dtype)
    return (draws < widened(p)).to(dtype=p.dtype if dtype is None else dtype)


@operator("Multinomial")
def _multinomial(calls: Calls, logits: Tensor, *, dtype: DType, seed: int, sample_size: int) -> Any:
    """A sample is the number of running sums that its draw has reached."""
    sums = db.cumsum(db.softmax(widened(logits)), 1)[:, None]
    draws = db.random_uniform((len(logits), sample_size, 1), seed=calls + seed, dtype=sums.dtype)
    return db.sum(sums[..., :-1] <= draws * sums[..., -1:], 2, dtype=dtype)
