"""Gathering and scattering. An index out of range is an `IndexError`."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import along, axis_of, sliced
from dnnbind.onnx._operators.table import Either, Own, operator
from dnnbind.onnx._values import INT64, Shape, is_integer

_Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_SCATTERS = {"none": None, "add": "add", "mul": "multiply", "max": "max", "min": "min"}


@operator("Gather")
def _gather(x: Tensor, indices: Either, *, axis: int) -> Any:
    axis = axis_of(axis, x.ndim)
    if isinstance(indices, Tensor):
        return db.take(x, indices, axis=axis)
    if not indices.ndim:
        return sliced(x, axis, int(indices))
    return db.take(x, np.arange(x.shape[axis])[indices], axis=axis, mode="clip")


@operator("GatherElements")
def _gather_elements(x: Tensor, indices: Own, *, axis: int) -> Any:
    axis = _check_elements(x, indices, axis)
    x = x[tuple(slice(None if i == axis else size) for i, size in enumerate(indices.shape))]
    return db.take_along_axis(x, _offsets(indices, x.shape[axis], 1), axis)


@operator("GatherND")
def _gather_tuples(x: Tensor, indices: Own, *, batch_dims: int = 0) -> Any:
    rows, positions = _rows(x, indices, batch_dims)
    return db.take(rows, positions, mode="clip")


@operator("ScatterElements", "Scatter")
def _scatter_elements(
    x: Tensor, indices: Own, updates: Tensor, *, axis: int, reduction: _Reduction = "none"
) -> Any:
    axis, strides = _check_elements(x, indices, axis), _row_major(x.shape)
    if updates.shape != indices.shape:
        raise ValueError(f"updates has shape {updates.shape}, but indices has {indices.shape}")
    positions = _offsets(indices, x.shape[axis], strides[axis])
    for other, size in enumerate(indices.shape):
        if other != axis:
            positions = positions + along(np.arange(size) * strides[other], other, x.ndim)
    return _scatter(x.reshape(x.size), positions, updates, reduction).reshape(x.shape)


@operator("ScatterND")
def _scatter_tuples(
    x: Tensor, indices: Own, updates: Tensor, *, reduction: _Reduction = "none"
) -> Any:
    return _scatter(*_rows(x, indices, 0), updates, reduction).reshape(x.shape)


@operator("TensorScatter")
def _scatter_into_cache(
    cache: Tensor,
    update: Tensor,
    starts: Own | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Any:
    axis = axis_of(axis, cache.ndim)
    positions = db.asarray(along(np.arange(update.shape[axis]), axis, cache.ndim))
    positions = positions if starts is None else positions + along(starts, 0, cache.ndim)
    positions = positions % cache.shape[axis] if mode == "circular" else positions
    return _scatter_elements(cache, db.broadcast_to(positions, update.shape), update, axis=axis)


@operator("ReverseSequence")
def _reverse_sequence(x: Tensor, lengths: Own, *, batch_axis: int, time_axis: int) -> Any:
    steps = along(np.arange(x.shape[time_axis]), time_axis, x.ndim)
    last = along(lengths, batch_axis, x.ndim) - 1
    sources = db.where(last >= steps, last - steps, steps)
    return db.take_along_axis(x, _offsets(sources, x.shape[time_axis], 1), time_axis)


@operator("NonZero", waits=True)
def _nonzero(x: Tensor) -> Any:
    if not x.ndim:
        return db.empty((0, len(db.nonzero(x[None])[0])), dtype=INT64)
    return db.concat([each[None] for each in db.nonzero(x)])


@operator("Compress", waits=True)
def _compress(x: Tensor, condition: Own, *, axis: int | None = None) -> Any:
    return db.take(x.reshape(x.size) if axis is None else x, *db.nonzero(condition), axis=axis or 0)


def _row_major(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _offsets(indices: Tensor, size: int, stride: int) -> Any:
    """Return ``indices * stride``, with negative ones from the end. `take` checks their range."""
    return db.take(np.arange(size) * stride, indices)


def _check_elements(x: Tensor, indices: Tensor, axis: int) -> int:
    axis = axis_of(axis, x.ndim)
    others = (i for i in range(x.ndim) if i != axis)
    if indices.ndim != x.ndim or any(indices.shape[i] > x.shape[i] for i in others):
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    return axis


def _rows(x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, Any]:
    """Return `x` with the indexed axes as one, and each tuple's position along that."""
    count, shape = batch_dims + indices.shape[-1], indices.shape[:-1]
    if count > x.ndim or shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    sizes, strides = x.shape[:count], _row_major(x.shape[:count])
    terms = [along(np.arange(sizes[i]) * strides[i], i, len(shape)) for i in range(batch_dims)]
    for i in range(batch_dims, count):
        terms.append(_offsets(indices[..., i - batch_dims], sizes[i], strides[i]))
    positions = functools.reduce(db.add, terms or [np.zeros((), INT64)])
    return x.reshape(math.prod(sizes), *x.shape[count:]), db.broadcast_to(positions, shape)


def _scatter(rows: Tensor, positions: Tensor, updates: Tensor, reduction: _Reduction) -> Any:
    if rows.dtype == bool and reduction in ("add", "mul"):
        reduction = "max" if reduction == "add" else "min"
    if reduction != "mean":
        return db.scatter(rows, positions, updates, reduce=_SCATTERS[reduction])
    wide = f"{'u' * (rows.dtype.kind == 'u')}int64" if is_integer(rows.dtype) else "float64"
    totals = db.index_add(rows.to(dtype=wide), positions, updates.to(dtype=wide))
    counts = db.index_add(db.full(len(rows), 1, dtype=wide), positions, np.ones((), wide))
    divide = db.floor_divide if is_integer(rows.dtype) else db.divide
    return divide(totals, along(counts, 0, rows.ndim)).to(dtype=rows.dtype)
