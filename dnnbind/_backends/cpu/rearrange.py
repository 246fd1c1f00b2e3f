"""Copies, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnbind._core.dtypes import INT64, Array, bits_dtype, convert
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.rearrange import (
    CopyProblem,
    PadProblem,
    ScatterProblem,
    TakeAlongProblem,
    TakeProblem,
    filler_of,
)
from dnnbind._core.reductions import summands
from dnnbind._core.view import View

_MERGES: dict[str, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def copy_pieces(problem: CopyProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Copy each input to its place in the result."""
    *inputs, result = views
    for view, (source, target, offset) in zip(inputs, problem.pieces, strict=True):
        result.seen_as(target, offset).numpy()[...] = view.seen_as(source).numpy()


def pad(problem: PadProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Move the elements as unsigned integers, which NumPy pads whatever they stand for."""
    dtype, bits = problem.x.dtype, bits_dtype(problem.x.dtype)
    x, result = (view.numpy().view(bits) for view in views)
    if problem.mode == "constant" or not x.ndim:
        result[...] = convert(np.array(scalars[0], problem.value_dtype), dtype).view(bits)
        starts = (before for before, _ in problem.widths)
        result[tuple(slice(at, at + n) for at, n in zip(starts, x.shape, strict=True))] = x
    else:
        result[...] = np.pad(x, problem.widths, problem.mode)  # type: ignore[call-overload]


def take(problem: TakeProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Gather entries along an axis."""
    a, indices, result = (view.numpy() for view in views)
    result[...] = a[(slice(None),) * problem.axis + (_clamped(problem, indices),)]
    _fill_strays(problem, indices, result, len(a.shape[problem.axis + 1 :]))


def take_along(problem: TakeAlongProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Gather from each slice by its own indices."""
    a, indices, result = (view.numpy() for view in views)
    axis = None if problem.flat else problem.axis
    result[...] = np.take_along_axis(a, _clamped(problem, indices), axis)
    _fill_strays(problem, indices, result, 0)


def scatter(problem: ScatterProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Merge the values of each entry that is hit, floats in float64, or else take its last one."""
    a, indices, _, result = (view.numpy() for view in views)
    if not views[0].coincides(views[3]):
        result[...] = a
    clamped, axis = np.ravel(_clamped(problem, indices)), problem.axis
    picks, strays = clamped % problem.length, clamped != np.ravel(convert(indices, INT64))
    updates = views[2].seen_as(problem.updates).numpy()
    updates = updates.reshape(*a.shape[:axis], picks.size, *a.shape[axis + 1 :])
    before: tuple[Any, ...] = (slice(None),) * axis
    valid = np.flatnonzero(~strays)
    if problem.reduce is None:
        rows, from_the_end = np.unique(picks[valid[::-1]], return_index=True)
        result[*before, rows] = updates[*before, valid[::-1][from_the_end]]
    else:
        rows, slots = np.unique(picks[valid], return_inverse=True)
        terms, accumulator = summands(updates[*before, valid], a.dtype)
        totals = np.array(result[*before, rows], accumulator, order="C")
        _MERGES[problem.reduce].at(totals, (*before, slots), terms.astype(accumulator))
        result[*before, rows] = totals
    if a.dtype.kind not in "biu":
        result[*before, picks[strays]] = filler_of(a.dtype)


def _fill_strays(problem: TakeProblem, indices: Array, values: Array, trailing_axes: int) -> None:
    """Overwrite the values of the indices that are out of range, unless those are clipped."""
    if problem.wraps and (strays := _clamped(problem, indices) != convert(indices, INT64)).any():
        where = np.reshape(strays, indices.shape + (1,) * trailing_axes)
        np.copyto(values, filler_of(values.dtype), where=where)


def _clamped(problem: TakeProblem | ScatterProblem, indices: Array) -> Array:
    size = problem.length
    return np.clip(convert(indices, INT64), -size if problem.wraps else 0, size - 1)
