"""Gathers. A stray index reads the nearest entry, and is reported without a wait for the GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import dnnbind as db
from dnnbind import Tensor
from dnnbind.integrations.torch._backend.aten.table import Call, aten, require


def _checked(call: Call, indices: Tensor, size: int, wraps: bool = False) -> Any:
    """Return int64 indices in [0, size). If the operator `wraps`, -1 is the last entry."""
    require(indices.dtype.kind == "i" and size, "integer indices into entries")
    indices = indices.to(dtype="int64")
    indices = db.where(indices < 0, indices + size, indices) if wraps else indices
    inside = db.clip(indices, 0, size - 1)
    if indices.size:
        call.checks.append(db.min(db.equal(inside, indices)))
    return inside


@aten("embedding", checks=True)
def _embedding(call: Call, table: Tensor, indices: Tensor, *for_gradients: Any) -> Any:
    return _index_select(call, table, 0, indices)


@aten("index_select", checks=True)
def _index_select(call: Call, x: Tensor, dim: int, indices: Tensor) -> Any:
    inside = _checked(call, indices, x.shape[dim])
    return db.take(x, inside, axis=dim, mode="clip").reshape(call.shape)


@aten("gather", checks=True)
def _gather(call: Call, x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool = False) -> Any:
    dim %= max(x.ndim, 1)
    x = x[tuple(slice(None if axis == dim else size) for axis, size in enumerate(indices.shape))]
    return db.take_along_axis(x, _checked(call, indices, x.shape[dim]), dim)


@aten("index.Tensor", "_unsafe_index.Tensor", checks=True)
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    positions = None
    for axis, each in given.items():
        inside = _checked(call, each, x.shape[axis], wraps=True)
        positions = inside if positions is None else positions * x.shape[axis] + inside
    # The indexed axes become one: in their place if they are neighbours, and else the first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [axis for axis in range(x.ndim) if axis not in given]
    shape = [x.shape[axis] for axis in others]
    shape.insert(first, math.prod(x.shape[axis] for axis in given))
    rows = x.permute([*others[:first], *given, *others[first:]]).reshape(shape)
    return db.take(rows, positions, axis=first, mode="clip")
