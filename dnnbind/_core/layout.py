"""Memory orders and the strides that express them. Strides count elements."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any

from dnnbind._core.arguments import Shape, choice


class Layout(enum.StrEnum):
    """Whether a packed tensor of 3 to 5 axes has its channels first or last in memory."""

    NCHW = "NCHW"
    NHWC = "NHWC"


def is_channels_last(layout: Any, rank: int) -> bool:
    """Check a user's `layout` against a rank. ``None`` is row-major."""
    if layout is None:
        return False
    name = choice("layout", layout, ("NCHW", "NHWC"))
    if not 3 <= rank <= 5:
        raise ValueError(f"layout {name} needs 3 to 5 axes, not {rank}; leave layout out")
    return name == "NHWC"


def axis_order(rank: int, channels_last: bool) -> Shape:
    """Return the axes from the slowest in memory to the fastest."""
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


def packed_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Return the strides of a tensor without gaps whose axes lie in `order`."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def layout_strides(shape: Shape, channels_last: bool = False) -> Shape:
    """Return the packed strides of a layout."""
    return packed_strides(shape, axis_order(len(shape), channels_last))


def resolve_shape(shape: Shape, size: int) -> Shape:
    """Fill in the -1 of a shape that must hold `size` elements."""
    known = math.prod(n for n in shape if n != -1)
    resolved = shape
    if shape.count(-1) == 1 and known:
        resolved = tuple(size // known if n == -1 else n for n in shape)
    if math.prod(resolved) != size or any(n < 0 for n in resolved):
        raise ValueError(f"cannot reshape {size} elements to {shape}")
    return resolved


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Tell whether each size is 1 or that of `target`, from the last. Surplus axes must be 1."""
    wanted = (1,) * len(shape) + target
    return all(n in (1, m) for n, m in zip(reversed(shape), reversed(wanted), strict=False))


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Return the strides that regroup elements in row-major order; ``None`` if there are none."""
    runs = [(n, s) for n, s in zip(shape, strides, strict=True) if n > 1]
    result, left, step = [], 1, 1
    for size in reversed(new_shape):
        while left % size:  # merge old axes until they hold this new one
            more, stride = runs.pop()
            if left == 1:
                step = stride
            elif stride != step * left:
                return None
            left *= more
        result.append(step)
        step, left = step * size, left // size
    return tuple(reversed(result))


def same_strides(shape: Shape, first: Shape, second: Shape) -> bool:
    """Compare strides where they matter: on axes of more than one element."""
    return 0 in shape or all(a == b or n == 1 for n, a, b in zip(shape, first, second, strict=True))


def infer_channels_last(shape: Shape, strides: Shape, made_with: bool | None) -> bool:
    """Tell whether channels vary fastest. Where both orders fit, `made_with` decides."""
    if not 3 <= len(shape) <= 5:
        return False
    spatial = [abs(s) for n, s in zip(shape[2:], strides[2:], strict=True) if n > 1 and s]
    if shape[1] > 1 and strides[1] and spatial and 0 not in shape:
        return abs(strides[1]) < min(spatial)
    if made_with is not None:
        return made_with
    if spatial:
        return strides[1] == 1
    return layout_strides(shape, True)[1:] == strides[1:] != layout_strides(shape, False)[1:]
