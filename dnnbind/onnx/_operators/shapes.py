"""Shapes, views, joining and padding."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import axis_of, sliced
from dnnbind.onnx._operators.table import Ints, Like, Number, operator
from dnnbind.onnx._values import INT64


@operator("Shape")
def _shape(x: Like, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(x.shape[start:end], INT64)


@operator("Size")
def _size(x: Like) -> Any:
    return np.array(x.size, INT64)


@operator("Reshape")
def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Any:
    if not allowzero and 0 in shape:
        if 0 in shape[x.ndim :]:
            raise ValueError(f"shape {shape} copies a size that shape {x.shape} does not have")
        shape = tuple(size or x.shape[axis] for axis, size in enumerate(shape))
    return x.reshape(shape)


@operator("Flatten")
def _flatten(x: Tensor, *, axis: int) -> Any:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(x: Tensor, axes: Ints | None = None) -> Any:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    chosen = normalize_axis_tuple(axes, x.ndim, allow_duplicate=True) if axes else ones
    if not set(chosen) <= set(ones):
        raise ValueError(f"the axes {axes} of shape {x.shape} do not all have size 1")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in chosen])


@operator("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Ints) -> Any:
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    new = normalize_axis_tuple(axes, rank)
    return x.reshape([1 if axis in new else next(sizes) for axis in range(rank)])


@operator("Transpose")
def _transpose(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Any:
    return x.T if perm is None else x.permute(perm)


@operator("Expand")
def _expand(x: Tensor, shape: Ints) -> Any:
    return db.broadcast_to(x, np.broadcast_shapes(x.shape, shape))


@operator("Tile")
def _tile(x: Tensor, repeats: Ints) -> Any:
    if len(repeats) != x.ndim:
        raise ValueError(f"repeats {repeats} needs one entry for each axis of shape {x.shape}")
    return db.tile(x, repeats)


@operator("Concat")
def _concat(*tensors: Tensor, axis: int) -> Any:
    return db.concat(tensors, axis)


@operator("Split", outputs=None)
def _split(
    x: Tensor, split: Ints | None = None, *, axis: int, num_outputs: int = 0, outputs: int
) -> Any:
    """Without sizes, only the last parts may be shorter."""
    length, count = x.shape[axis_of(axis, x.ndim)], num_outputs or outputs
    size = -(-length // count)
    sizes = split or [min(size, max(length - i * size, 0)) for i in range(count)]
    if len(sizes) != outputs:
        raise ValueError(f"it makes {len(sizes)} parts, but has {outputs} outputs")
    return tuple(db.split(x, sizes=sizes, axis=axis))


@operator("Slice")
def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Any:
    key, count = [slice(None)] * x.ndim, len(starts)
    rows = zip(axes or range(count), starts, ends, steps or [1] * count, strict=True)
    for axis, start, end, step in rows:
        # Going backwards from before the first entry, Python takes nothing and ONNX that entry.
        key[axis] = slice(max(start, -x.shape[axis_of(axis, x.ndim)]), end, step)
    return x[tuple(key)]


@operator("Pad")
def _pad(
    x: Tensor,
    pads: Ints,
    value: Number = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Any:
    """A negative width crops, before any other is added."""
    chosen = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
    if len(pads) != 2 * len(chosen):
        raise ValueError(f"pads {pads} needs two entries for each of {len(chosen)} axes")
    widths = {}
    for axis, before, after in zip(chosen, pads, pads[len(chosen) :], strict=False):
        size = x.shape[axis]
        if size + before + after < 0:
            raise ValueError(f"pads {pads} crop more than axis {axis} of shape {x.shape} has")
        start, stop = min(max(-before, 0), size), max(size + min(after, 0), 0)
        x = sliced(x, axis, slice(start, stop))
        added = size + before + after - x.shape[axis]
        widths[axis] = (first := min(max(before, 0), added)), added - first
    return db.pad(x, widths, mode=mode, value=value or 0) if any(map(any, widths.values())) else x


@operator("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@operator("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = x.reshape(n, c, h // b, b, w // b, b).permute(order)
    return blocks.reshape(n, c * b**2, h // b, w // b)
