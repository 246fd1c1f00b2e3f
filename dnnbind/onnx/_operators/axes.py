"""Views along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index as axis_of

import dnnbind as db
from dnnbind import Tensor

__all__ = ["along", "axis_of", "cropped", "moved", "sliced", "stacked"]


def sliced(x: Tensor, axis: int, key: slice | int | None) -> Tensor:
    """Return ``x[key]`` along an axis that is not negative. ``None`` makes a new axis there."""
    return x[(*[slice(None)] * axis, key)]


def cropped(x: Tensor, padding: Sequence[tuple[int, int]]) -> Tensor:
    """Return the view without the padding before and after each of the last axes."""
    return x[(..., *(slice(before, -after or None) for before, after in padding))]


def along(vector: Any, axis: int, rank: int) -> Any:
    """Return a vector that broadcasts along this axis of so many."""
    return vector.reshape(*vector.shape, *[1] * (rank - 1 - axis))


def moved(x: Tensor, source: int, target: int) -> Tensor:
    """Return the view with one axis in another place."""
    order = list(range(x.ndim))
    order.insert(axis_of(target, x.ndim), order.pop(axis_of(source, x.ndim)))
    return x.permute(order)


def stacked(tensors: Sequence[Tensor], axis: int = 0) -> Any:
    """Join tensors along a new axis."""
    axis = axis_of(axis, tensors[0].ndim + 1)
    return db.concat([sliced(each, axis, None) for each in tensors], axis)
