"""The linear filters: `ndimage`'s, and `filter2d` on each channel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnnbind._backends.cpu.shifts import correlate
from dnnbind._core.dtypes import Array, DType, accumulator_dtype, convert
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.conv import ImageProblem
from dnnbind._core.problems.filter import (
    ENTRY_ROUNDINGS,
    MEAN_ROUNDINGS,
    CorrelationProblem,
    SeparableProblem,
    Window,
    sum_dtype,
)
from dnnbind._core.spec import Spec
from dnnbind._core.view import View


class _Filter(NamedTuple):
    """The arguments of `correlate`. The axes of `weights` are those of `windows`."""

    windows: Sequence[Window]
    weights: Array
    value: float
    skips_zeros: bool = False


def separable(problem: SeparableProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Filter along one axis at a time."""
    dtype = sum_dtype(problem.x, problem.result)
    addends = [
        [_Filter([window], np.array(weights, dtype), problem.value) for window, weights in passes]
        or [_Filter([], np.ones((), dtype), 0)]
        for passes in problem.addends
    ]
    _apply(addends, problem.x, views[0].numpy(), views[1].numpy(), dtype)


def correlation(problem: CorrelationProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Add one product for each weight that is not 0."""
    x, w, y = (view.numpy() for view in views)
    weights = convert(np.flip(w) if problem.flip else w, sum_dtype(problem.x, problem.result))
    only = _Filter(problem.windows, weights, problem.value, skips_zeros=True)
    _apply([[only]], problem.x, x, y, weights.dtype)


def each_channel(problem: ImageProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Filter all channels with one kernel, in two passes if that is separable."""
    x, w, y = (view.numpy() for view in views)
    kernel, value = convert(w[0, 0], accumulator_dtype(x.dtype)), problem.value
    down, across = problem.windows
    filters = [_Filter([down, across], kernel, value)]
    if problem.may_be_separable and (factors := _factors(kernel)):
        column, row = factors
        filters = [_Filter([down], column, value), _Filter([across], row, value * column.sum())]
    _apply([filters], problem.x, x, y, kernel.dtype)


def _factors(kernel: Array) -> tuple[Array, Array] | None:
    """Return a column and a row whose product is the kernel, as `factor.cu` does."""
    if not (np.isfinite(kernel).all() and kernel.any()):
        return None
    i, j = np.unravel_index(abs(kernel).argmax(), kernel.shape)
    limits = np.finfo(kernel.dtype)
    significands = np.ldexp(np.frexp(kernel[i])[0], limits.nmant + 1).astype(np.int64)
    divisor = int(np.gcd.reduce(significands))
    # A power of two brings the column's magnitudes to a sum below 1.
    _, exponent = math.frexp(float(abs(kernel[:, j] / kernel[i, j]).sum()) * divisor)
    row = np.ldexp(kernel[i].astype(np.float64) / divisor, exponent).astype(kernel.dtype)
    column = kernel[:, j] / row[j]
    errors, roundings = abs(np.outer(column, row) - kernel), abs(kernel) * limits.epsneg
    is_close = (errors <= ENTRY_ROUNDINGS * roundings + limits.smallest_normal).all()
    return (column, row) if is_close and errors.sum() <= MEAN_ROUNDINGS * roundings.sum() else None


def _apply(addends: list[list[_Filter]], spec: Spec, x: Array, y: Array, dtype: DType) -> None:
    """Write the sum of the addends, each of which applies its filters one after another."""
    order = spec.order
    x, y = (np.atleast_1d(each.transpose(order)) for each in (x, y))
    total = y if y.dtype == dtype or len(addends) == 1 else np.empty(x.shape, dtype)
    temporaries = [np.empty(x.shape, dtype) for _ in range(min(max(map(len, addends)) - 1, 2))]
    for index, filters in enumerate(addends):
        source = x
        for step, each in enumerate(filters):
            is_last = step == len(filters) - 1
            target = (
                temporaries[step % 2] if not is_last else y if filters is addends[-1] else total
            )
            windows = [window._replace(axis=order.index(window.axis)) for window in each.windows]
            weights = each.weights.transpose(sorted(range(len(windows)), key=windows.__getitem__))
            for box, sums in correlate(source, weights, windows, each.value, each.skips_zeros):
                if is_last and index:
                    np.add(sums, total[box], sums)
                target[box] = sums > 0.5 if target.dtype == bool else convert(sums, target.dtype)
            source = target
