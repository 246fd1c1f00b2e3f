"""Sorting."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._core.dtypes import Array, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.reduce import SortProblem, TopkProblem
from dnnbind._core.view import View


def sort(problem: SortProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Sort along the last axis."""
    a, values, indices = (view.numpy() for view in views)
    indices[...] = stable_order(a, problem.descending)
    values[...] = np.take_along_axis(a, indices, -1)


def topk(problem: TopkProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Sort, and keep the first entries."""
    a, values, indices = (view.numpy().swapaxes(problem.axis, -1) for view in views)
    k, last = values.shape[-1], a.shape[-1] - 1
    if problem.largest:  # reversing twice puts NaN first, and leaves ties in their order
        indices[...] = last - stable_order(a[..., ::-1], descending=False)[..., : -k - 1 : -1]
    else:
        indices[...] = stable_order(a, descending=False)[..., :k]
    values[...] = np.take_along_axis(a, indices, -1)


def stable_order(a: Array, descending: bool) -> Array:
    """Return the indices that sort the last axis. Negating the keys keeps ties and NaN in place."""
    keys = widen(a)
    if descending:
        keys = -keys if keys.dtype.kind == "f" else ~keys
    return np.argsort(keys, kind="stable")
