"""Resizing and its gradient, one axis at a time, each as a sparse matrix."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._core.dtypes import FLOAT32, Array, DType, convert, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.resize import Filter, ResizeProblem, Sampling
from dnnbind._core.view import View


def resize(problem: ResizeProblem, views: Sequence[View], scalars: Scalars) -> None:
    """The axes that shrink most come first. Sums are rounded to the result's dtype only once."""
    values, result = (view.numpy() for view in views)
    if not values.size:  # only a gradient gets here
        result[...] = 0
        return
    resized, dtype = problem.resized, problem.sum_dtype
    for axis in sorted(resized, key=lambda axis: result.shape[axis] / values.shape[axis]):
        outputs, inputs, weights = _matrix(resized[axis])
        if resized[axis].filter is Filter.NEAREST and not problem.is_gradient:
            values = values.take(inputs, axis)
            continue
        entries = (inputs, outputs) if problem.is_gradient else (outputs, inputs)
        rows = np.moveaxis(widen(values), axis, 0)
        values = np.moveaxis(_product(*entries, weights, rows, result.shape[axis], dtype), 0, axis)
    result[...] = convert(values, result.dtype)


def _matrix(sampling: Sampling) -> tuple[Array, Array, Array]:
    """Return the output, the input and the weight of each tap."""
    kind, last = sampling.filter, sampling.inputs - 1
    outputs = np.arange(sampling.outputs)[:, None]
    positions = outputs * sampling.step + sampling.offset
    if kind is Filter.LINEAR:
        positions = np.maximum(positions, 0)
    inputs = (positions - sampling.before) // sampling.pitch + 1 + np.arange(sampling.taps)
    distances = inputs * sampling.pitch - positions
    exists = distances <= sampling.after
    weights = _weights(kind, abs(distances) / sampling.unit)
    if kind is Filter.NEAREST and sampling.rounded_ratio:
        centres = outputs.astype(FLOAT32) + np.float32(sampling.offset / sampling.step)
        inputs = (centres * np.float32(sampling.rounded_ratio)).astype(np.int64)
    if kind.is_normalized:
        exists &= (inputs >= 0) & (inputs <= last)
        weights /= weights.sum(1, keepdims=True, where=exists)
    return np.nonzero(exists)[0], inputs[exists].clip(0, last), weights[exists]


def _weights(kind: Filter, t: Array) -> Array:
    if kind in (Filter.NEAREST, Filter.AREA):
        return np.ones_like(t)
    if not kind.is_cubic:
        return 1 - t
    a = -0.75 if kind is Filter.CUBIC else -0.5
    return np.where(t < 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (t - 1) * (t - 2) ** 2)


def _product(
    targets: Array, sources: Array, weights: Array, rows: Array, count: int, dtype: DType
) -> Array:
    """Return `count` sums of weighted rows: a tap at a time, or each alone if they are few."""
    order = np.argsort(targets, kind="stable")
    sources, weights = sources[order], weights[order]
    lengths = np.bincount(targets, minlength=count)
    starts, sums = np.cumsum(lengths) - lengths, np.zeros((count, *rows.shape[1:]), dtype)
    if lengths.max() > count:
        for target, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            taps = slice(start, start + length)
            sums[target] = np.tensordot(weights[taps], rows[sources[taps]], 1)
        return sums
    factors = weights.astype(dtype).reshape(-1, *[1] * (rows.ndim - 1))
    for tap in range(lengths.max()):
        unfinished = slice(None) if tap < lengths.min() else lengths > tap
        entries = starts[unfinished] + tap
        sums[unfinished] += rows[sources[entries]] * factors[entries]
    return sums
