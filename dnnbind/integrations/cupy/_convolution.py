"""The three convolutions, which write in place.

`pad`, `stride` and `dilation` have one entry per spatial axis; a `dilation` of ``None`` is all
ones. A layout is 0 for channels first, or 1 for arrays that are shaped (N, ..., C) and filters that
are shaped (K, ..., C / groups).

`auto_tune` turns the option ``autotune`` on. `tensor_core` changes nothing: half types may always
use tensor cores, and float32 only under ``options(tf32=True)``.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import dnnbind as db
from dnnbind.integrations.cupy._arguments import is_channels_last
from dnnbind.integrations.cupy._memory import cupy_pool

_FORWARD: dict[int, Any] = {3: db.conv1d, 4: db.conv2d, 5: db.conv3d}


def convolution_forward(
    x: Any,
    W: Any,
    b: Any,
    y: Any,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    *,
    auto_tune: bool,
    tensor_core: str,
    d_layout: int = 0,
    w_layout: int = 0,
) -> None:
    """Write ``conv(x, W) + b`` to `y`. `b` may be ``None``."""
    if x.ndim not in _FORWARD:
        raise ValueError(f"x must have 3 to 5 axes, as in (N, C, H, W), not shape {x.shape}")
    x, y = _logical("d_layout", d_layout, x, y)
    (W,) = _logical("w_layout", w_layout, W)
    window = _window(pad, stride, dilation, groups)
    with _options(False, auto_tune, tensor_core):
        _FORWARD[x.ndim](x, W, bias=None if b is None else b.reshape(-1), out=y, **window)


def convolution_backward_data(
    W: Any,
    x: Any,
    b: Any,
    y: Any,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    *,
    deterministic: bool,
    auto_tune: bool,
    tensor_core: str,
    d_layout: int = 0,
    w_layout: int = 0,
) -> None:
    """Write the input's gradient, plus `b` unless that is ``None``, to `y`.

    `x` is the incoming gradient. This is also the transposed convolution of `x`.
    """
    x, y = _logical("d_layout", d_layout, x, y)
    (W,) = _logical("w_layout", w_layout, W)
    window = _window(pad, stride, dilation, groups)
    with _options(deterministic, auto_tune, tensor_core):
        if b is None:
            db.conv_backward_data(x, W, y.shape, out=y, **window)
            return
        steps = pad, stride, window["dilation"]
        axes = zip(y.shape[2:], x.shape[2:], W.shape[2:], *steps, strict=False)
        extra = [max(m + 2 * p - (n - 1) * s - (k - 1) * d - 1, 0) for m, n, k, p, s, d in axes]
        db.conv_transpose(x, W, output_padding=extra, bias=b.reshape(-1), out=y, **window)


def convolution_backward_filter(
    x: Any,
    gy: Any,
    gW: Any,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    *,
    deterministic: bool,
    auto_tune: bool,
    tensor_core: str,
    d_layout: int = 0,
    w_layout: int = 0,
) -> None:
    """Write the filter's gradient to `gW`. `gy` is the incoming gradient."""
    x, gy = _logical("d_layout", d_layout, x, gy)
    (gW,) = _logical("w_layout", w_layout, gW)
    window = _window(pad, stride, dilation, groups)
    with _options(deterministic, auto_tune, tensor_core):
        db.conv_backward_filter(x, gy, gW.shape, out=gW, **window)


def _window(
    pad: Sequence[int], stride: Sequence[int], dilation: Sequence[int] | None, groups: int
) -> dict[str, Any]:
    if dilation is None:
        dilation = (1,) * len(stride)
    return {"padding": pad, "stride": stride, "dilation": dilation, "groups": groups}


def _logical(name: str, layout: int, *arrays: Any) -> Sequence[Any]:
    """Return views whose shapes have the channels second."""
    if not is_channels_last(name, layout):
        return arrays
    return [a.transpose(0, -1, *range(1, a.ndim - 1)) for a in arrays]


def _options(
    deterministic: bool, auto_tune: bool, tensor_core: str
) -> contextlib.AbstractContextManager[object]:
    if tensor_core not in ("always", "auto", "never"):
        raise ValueError(f"tensor_core must be 'always', 'auto' or 'never', not {tensor_core!r}")
    with cupy_pool() as current:
        return db.options(
            allocator=current["allocator"],
            deterministic=current["deterministic"] or bool(deterministic),
            autotune=current["autotune"] or bool(auto_tune),
        )
