"""Rules that the descriptions of several operations share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dnnbind._core.arguments import Shape, real
from dnnbind._core.dtypes import DType
from dnnbind._core.spec import Spec, check_size, packed_spec


def check_gradient(dy: Spec, shape: Shape, source: str) -> None:
    """Raise unless `dy` has the shape of the forward result. `source` says what has that shape."""
    if dy.shape != shape:
        raise ValueError(
            f"dy has shape {dy.shape}, but {source} {shape}; pass the gradient of the forward "
            "call's result, with that call's arguments"
        )


def real_item(name: str, value: Any) -> float:
    """Like `real`, for an array of rank 0 too. Reading one on a GPU waits."""
    return real(name, value.item() if getattr(value, "ndim", None) == 0 else value)


def border_value(name: str, value: Any, borders: str | tuple[str, ...]) -> float:
    """Return the value beyond a constant border, or 0 if there is no such border."""
    number = real_item(name, value)
    if "constant" not in (borders if isinstance(borders, tuple) else (borders,)):
        return 0.0
    return math.nan if math.isnan(number) else number  # only the same NaN finds its plan again


def resolve_axis(axis: int, spec: Spec) -> int:
    """Return `axis` counted from the front. NumPy's `AxisError` is a `ValueError` too."""
    if not -len(spec.shape) <= axis < len(spec.shape):
        raise np.exceptions.AxisError(f"axis {axis} is out of range for shape {spec.shape}")
    return axis % len(spec.shape)


def resolve_axes(name: str, axes: Shape | None, spec: Spec) -> list[int]:
    """Return distinct axes counted from the front, in the given order; by default all."""
    if axes is None:
        return list(range(len(spec.shape)))
    resolved = [resolve_axis(axis, spec) for axis in axes]
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"{name} {axes} names an axis of shape {spec.shape} twice")
    return resolved


def common_shape(what: str, *shapes: Shape) -> Shape:
    """Return the shape that NumPy would broadcast these to."""
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [set(axis) - {1} or {1} for axis in axes]
    if any(len(each) > 1 for each in sizes):
        raise ValueError(
            f"{what} {' and '.join(map(str, shapes))} do not broadcast: counted from the end, "
            "their sizes must be equal or 1"
        )
    return tuple(each.pop() for each in sizes)


def layout_spec(shape: Shape, first: Spec, dtype: DType | None = None) -> Spec:
    """Return a new result's spec, channels first or last as `first` is, by default in its dtype."""
    dtype = first.dtype if dtype is None else dtype
    check_size("a result of shape", shape, dtype)
    return packed_spec(shape, dtype, first.device, first.channels_last)


def result_spec(shape: Shape, *operands: Spec, dtype: DType | None = None) -> Spec:
    """Return a new result's spec, in the memory order of the first operand that has its rank."""
    check_size("a result of shape", shape, operands[0].dtype if dtype is None else dtype)
    for spec in operands:
        if len(spec.shape) == len(shape):
            return spec.packed(spec.device, dtype, shape)
    return packed_spec(shape, operands[0].dtype if dtype is None else dtype, operands[0].device)
