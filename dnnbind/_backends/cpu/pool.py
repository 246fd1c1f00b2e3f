"""Pooling, one axis at a time: a window's maximum and sum are separable."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from dnnbind._core.dtypes import FLOAT64, Array, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.pool import PoolGradientProblem, Pooling, PoolProblem, Slide
from dnnbind._core.view import View

_Box = tuple[slice, ...]

# A gradient's temporaries are several times its size, so it takes a few images at a time.
_VALUES_AT_ONCE = 1 << 16


def pool(problem: PoolProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Sums are taken in float64."""
    x, result, pooling = widen(views[0].numpy()), views[1].numpy(), problem.pooling
    if pooling.is_max:
        result[...] = _fold(x, pooling, np.maximum, x.dtype.type(-np.inf))
    else:
        result[...] = _fold(x, pooling, np.add, np.float64(0)) / _divisors(pooling)


def pool_gradient(problem: PoolGradientProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Sums are taken in float64."""
    dy, result, pooling = views[0].numpy(), views[-1].numpy(), problem.pooling
    step = max(_VALUES_AT_ONCE // result[0].size, 1)
    parts = (slice(start, start + step) for start in range(0, len(result), step))
    if not pooling.is_max:
        divisors = _divisors(pooling)
        for images in parts:
            result[images] = _spread(dy[images].astype(FLOAT64) / divisors, pooling)
        return
    x = views[1].numpy()
    for images in parts:
        winners, target = _winners(widen(x[images]), pooling), result[images]
        sums = np.bincount(winners.ravel(), dy[images].astype(FLOAT64).ravel(), target.size)
        target[...] = sums[: target.size].reshape(target.shape)


def _winners(x: Array, pooling: Pooling) -> Array:
    """Return the row-major position in `x` of each window's winner, or the size if it has none.

    NumPy orders complex numbers by their real part first, so the imaginary part breaks the ties.
    """
    positions, is_nan = np.arange(x.size).reshape(x.shape), np.isnan(x)
    ranks = np.empty_like(x, np.complex128)
    ranks.real, ranks.imag = np.where(is_nan, np.inf, x), np.where(is_nan, positions, -positions)
    best = _fold(ranks, pooling, np.maximum, np.complex128(complex(-np.inf, -np.inf)))
    return np.asarray(np.minimum(abs(best.imag), x.size), np.intp)


def _fold(values: Array, pooling: Pooling, merge: np.ufunc, identity: np.generic) -> Array:
    """Reduce the elements of each window, in the dtype of `identity`."""
    for axis, slide in enumerate(pooling.slides, 2):
        merged = _resized(values, axis, slide.outputs, identity)
        for windows, elements in _pairs(slide, axis):
            target, source = merged[windows], values[elements]
            if source.shape != target.shape:
                source = merge.reduce(source, axis, merged.dtype, keepdims=True)
            merge(target, source, out=target)
        values = merged
    return values


def _spread(values: Array, pooling: Pooling) -> Array:
    """Add each window's value to all the elements that the window covers."""
    for axis, slide in enumerate(pooling.slides, 2):
        sums = _resized(values, axis, slide.inputs, np.float64(0))
        for windows, elements in _pairs(slide, axis):
            sums[elements] += values[windows]
        values = sums
    return values


def _pairs(slide: Slide, axis: int) -> Iterator[tuple[_Box, _Box]]:
    """Yield (windows, their elements): a pair per tap, or per window if there are fewer windows."""
    inputs, outputs, taps, stride, dilation, padding, _ = slide
    before = (slice(None),) * axis
    if outputs < taps:
        for at in range(outputs):
            start = at * stride - padding
            first = start if start >= 0 else start % dilation
            end = min(start + slide.span, inputs)
            if first < end:
                yield (*before, slice(at, at + 1)), (*before, slice(first, end, dilation))
        return
    for start in range(-padding, slide.span - padding, dilation):
        first, end = max(-(start // stride), 0), min(-((start - inputs) // stride), outputs)
        if first < end:
            elements = slice(start + first * stride, start + (end - 1) * stride + 1, stride)
            yield (*before, slice(first, end)), (*before, elements)


def _resized(like: Array, axis: int, size: int, value: np.generic) -> Array:
    shape = (*like.shape[:axis], size, *like.shape[axis + 1 :])
    return np.full_like(like, value, value.dtype, shape=shape)


def _divisors(pooling: Pooling) -> Array:
    """Return how many elements count in each window's mean."""
    counts = []
    for slide in pooling.slides:
        first, end = pooling.counted(slide)
        starts = np.arange(slide.outputs) * slide.stride - slide.before
        counts.append(np.minimum(starts + slide.taps, end) - np.maximum(starts, first))
    return functools.reduce(np.multiply.outer, counts)
