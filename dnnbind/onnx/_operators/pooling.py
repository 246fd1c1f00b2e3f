"""Pools. What dnnbind's own do not cover is reduced from a stack of the windows' taps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import along, stacked
from dnnbind.onnx._operators.table import Ints, Own, operator
from dnnbind.onnx._operators.windows import AutoPad, Window, check_window
from dnnbind.onnx._values import FLOAT32, Shape, is_integer, widened


@operator("MaxPool", outputs=2, check=check_window)
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad,
    storage_order: Literal[0, 1],
    ceil_mode: int = 0,
    dilations: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
    outputs: int,
) -> Any:
    size, ceil = x.shape[2:], _rounds_up(ceil_mode, auto_pad)
    window = Window.of(size, kernel_shape, strides, dilations, pads, auto_pad)
    real = x.to(dtype=FLOAT32) if is_integer(x.dtype) else x
    _, stride, dilation, padding = window
    y = db.max_pool(
        real, kernel_shape, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil
    )
    if outputs == 1:
        return y.to(dtype=x.dtype)
    # The first tap that is inside the input, and equals the maximum or is NaN.
    taps = _taps(real, window, ceil, 0, 0)
    pixels = np.arange(math.prod(size)).reshape(size, order="CF"[storage_order])  # type: ignore[call-overload]
    positions = _taps(db.asarray(pixels[None, None]), window, ceil, -1, -1)
    is_best = (db.equal(taps, y) | db.isnan(taps)) & (positions >= 0)
    within = db.take_along_axis(positions, db.argmax(is_best, 0, keepdims=True), 0)[0]
    planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2]) * pixels.size
    return y.to(dtype=x.dtype), within + along(planes, 1, x.ndim)


def _check_average(given: Mapping[str, Any]) -> str | None:
    """ONNX's reference counts the taps that stick out there, and ONNX Runtime does not."""
    is_dilated = max(given.get("dilations") or [1]) > 1
    is_disputed = is_dilated and given.get("ceil_mode") and given["count_include_pad"]
    return (
        "dilations, ceil_mode and count_include_pad at once" if is_disputed else check_window(given)
    )


@operator("AveragePool", check=_check_average)
def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad,
    count_include_pad: int,
    ceil_mode: int = 0,
    dilations: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> Any:
    ceil, counts_padding = _rounds_up(ceil_mode, auto_pad), bool(count_include_pad)
    window = Window.of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if window.spans == window.taps:
        fields: dict[str, Any] = {"stride": window.strides, "padding": window.padding}
        return db.avg_pool(
            x, kernel_shape, **fields, ceil_mode=ceil, count_include_pad=counts_padding
        )
    totals = db.sum(_taps(widened(x), window, ceil, 0, 0), 0)
    ones = db.full((1, 1, *x.shape[2:]), 1, dtype=totals.dtype)
    return (totals / db.sum(_taps(ones, window, ceil, counts_padding, 0), 0)).to(dtype=x.dtype)


@operator("LpPool", check=check_window)
def _lp_pool(
    x: Tensor,
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad,
    p: int,
    ceil_mode: int = 0,
    dilations: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> Any:
    window = Window.of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return _lp_norm(_taps(x, window, _rounds_up(ceil_mode, auto_pad), 0, 0), (0,), p)[0]


@operator("GlobalAveragePool")
def _global_average_pool(x: Tensor) -> Any:
    return db.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Any:
    return db.max(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def _global_lp_pool(x: Tensor, *, p: int) -> Any:
    return _lp_norm(x, tuple(range(2, x.ndim)), p)


@operator("MaxUnpool")
def _max_unpool(
    x: Tensor,
    indices: Own,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Shape,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> Any:
    window = Window.of(x.shape[2:], kernel_shape, strides, None, pads)
    axes = zip(x.shape[2:], window.strides, window.taps, window.padding, strict=True)
    size = ((n - 1) * stride + taps - sum(pair) for n, stride, taps, pair in axes)
    shape = output_shape or (*x.shape[:2], *size)
    zeros = db.zeros(math.prod(shape), dtype=x.dtype)
    db.take(zeros, indices)  # which checks their range
    return db.scatter(zeros, indices, x).reshape(shape)


def _rounds_up(ceil_mode: int, auto_pad: AutoPad) -> bool:
    return bool(ceil_mode) and not auto_pad.startswith("SAME")


def _taps(x: Tensor, window: Window, ceil_mode: bool, border: float, beyond: float) -> Any:
    """Return each tap of each window, along a new first axis.

    The padding holds `border`, and what `ceil_mode` adds to that holds `beyond`.
    """
    outputs = window.outputs(x.shape[2:], ceil_mode)
    x = db.pad(x, [(0, 0), (0, 0), *window.padding], value=border)
    if ceil_mode:
        x = db.pad(x, [(0, 0), (0, 0), *((0, n - 1) for n in window.strides)], value=beyond)
    return stacked([x[(..., *key)] for key in window.slices(outputs)])


def _lp_norm(x: Tensor, axes: Shape, p: int) -> Any:
    return (db.sum(abs(widened(x)) ** p, axes, keepdims=True) ** (1 / p)).to(dtype=x.dtype)
