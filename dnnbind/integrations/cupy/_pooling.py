"""Pooling, and its gradient.

cuDNN takes the number of windows from the shape of `y`, and allows any padding. Where dnnbind's
pools cannot give those windows, the padding is written out.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import dnnbind as db
from dnnbind.integrations.cupy._arguments import check_alike, compute_dtype, member, namespace
from dnnbind.integrations.cupy._memory import cupy_pool


class _Mode(enum.IntEnum):
    """``cudnnPoolingMode_t``."""

    MAX = 0
    AVERAGE_COUNT_INCLUDE_PADDING = 1
    AVERAGE_COUNT_EXCLUDE_PADDING = 2
    MAX_DETERMINISTIC = 3


def pooling_forward(
    x: Any, y: Any, ksize: Sequence[int], stride: Sequence[int], pad: Sequence[int], mode: int
) -> Any:
    """Write the maximum or the mean of each window to `y`, and return `y`.

    `x` is (N, C, ...), and `ksize`, `stride` and `pad` have an entry for each of its one to three
    spatial axes. `y` may have any spatial size: its entry ``i`` is the window that starts at
    ``i * stride - pad``.

    `mode` is 0 or 3 for the maximum, which skips NaN as in CuPy; 1 for a mean that counts the
    padding, but nothing beyond it; or 2 for a mean that counts only `x`. A window that holds
    nothing of `x` has a maximum of -inf, and a mean of 0.

    >>> x, y = np.array([[[[1.0, 5.0, 2.0, 3.0, 4.0]]]]), np.empty((1, 1, 1, 3))
    >>> pooling_forward(x, y, (1, 2), (1, 2), (0, 0), 0).tolist()
    [[[[5.0, 3.0, 4.0]]]]
    """
    pool = _Pool(namespace(x=x, y=y), x, y, ksize, stride, pad, mode)
    with cupy_pool(), np.errstate(all="ignore"):
        (pool.max if pool.is_max else pool.mean)(x, y)
    return y


def pooling_backward(
    x: Any,
    y: Any,
    gy: Any,
    ksize: Sequence[int],
    stride: Sequence[int],
    pad: Sequence[int],
    mode: int,
) -> Any:
    """Return the gradient of `x`, given the result `y` of `pooling_forward` and its gradient.

    A window's gradient goes to its first maximum. Every mode is deterministic.
    """
    xp = namespace(x=x, y=y, gy=gy)
    check_alike(y=y, gy=gy)
    pool = _Pool(xp, x, y, ksize, stride, pad, mode)
    with cupy_pool(), np.errstate(all="ignore"):
        return (pool.max_gradient if pool.is_max else pool.mean_gradient)(x, gy)


class _Axis(NamedTuple):
    """One spatial axis."""

    inputs: int
    outputs: int
    ksize: int
    stride: int
    pad: int

    @property
    def span(self) -> int:
        """The length from the first window's start to the last one's end."""
        return (self.outputs - 1) * self.stride + self.ksize

    @property
    def covered(self) -> int:
        """The number of inputs that come before the last window's end."""
        return max(min(self.inputs, self.span - self.pad), 0)

    def is_native(self, ceil_mode: bool) -> bool:
        """Tell whether dnnbind's pools take this padding, and give this many outputs."""
        room = self.inputs + 2 * self.pad - self.ksize + (self.stride - 1) * ceil_mode
        last = min(room, self.inputs + self.pad - 1) // self.stride
        return 2 * self.pad <= self.ksize and self.outputs == last + 1


class _Pool:
    """The checked arguments of a call, and the four computations."""

    def __init__(
        self, xp: Any, x: Any, y: Any, ksize: Any, stride: Any, pad: Any, mode: int
    ) -> None:
        mode = member("mode", mode, _Mode)
        _check_arrays(x, y)
        ksize = _per_axis("ksize", ksize, x, 1)
        stride, pad = _per_axis("stride", stride, x, 1), _per_axis("pad", pad, x, 0)
        self.is_max = mode in (_Mode.MAX, _Mode.MAX_DETERMINISTIC)
        self._counts_pad = mode is _Mode.AVERAGE_COUNT_INCLUDE_PADDING
        self._xp, self._axes = xp, list(map(_Axis, x.shape[2:], y.shape[2:], ksize, stride, pad))

        native = [ceil for ceil in (False, True) if all(a.is_native(ceil) for a in self._axes)]
        self._writes_padding = not native
        #: The keywords of dnnbind's pools.
        self._window = {"kernel_size": ksize, "stride": stride}
        if native:
            self._window |= {"padding": pad, "ceil_mode": native[0]}
        self._spans = tuple(axis.span for axis in self._axes)
        #: The part of `x` that the windows reach, and its place in the padded array.
        self._covered = (..., *(slice(axis.covered) for axis in self._axes))
        self._interior = (..., *(slice(axis.pad, axis.pad + axis.covered) for axis in self._axes))

    def max(self, x: Any, y: Any) -> None:
        db.max_pool(self._for_max(x), out=y, **self._window)

    def max_gradient(self, x: Any, gy: Any) -> Any:
        values = self._for_max(x)
        gx = self._xp.empty(values.shape, x.dtype)
        db.max_pool_backward(gy, values, out=gx, **self._window)
        return self._unpadded(gx, x) if self._writes_padding else gx

    def mean(self, x: Any, y: Any) -> None:
        if not self._writes_padding:
            db.avg_pool(x, count_include_pad=self._counts_pad, out=y, **self._window)
            return
        wide = compute_dtype(x)
        means = db.avg_pool(self._padded(x, 0, wide), **self._window)
        db.divide(means, self._counted_share(wide), out=means).to(dtype=y.dtype, out=y)

    def mean_gradient(self, x: Any, gy: Any) -> Any:
        if not self._writes_padding:
            gx, counts = self._xp.empty(x.shape, x.dtype), self._counts_pad
            return db.avg_pool_backward(
                gy, x.shape, count_include_pad=counts, out=gx, **self._window
            )
        wide = compute_dtype(x)
        gx = self._xp.empty(x.shape[:2] + self._spans, wide)
        scaled = db.divide(gy.astype(wide, copy=False), self._counted_share(wide))
        return self._unpadded(db.avg_pool_backward(scaled, gx.shape, out=gx, **self._window), x)

    def _for_max(self, x: Any) -> Any:
        """Return the input of a maximum, with -inf for NaN: CuPy has cuDNN not propagate NaN."""
        values = self._xp.fmax(x, x.dtype.type(-np.inf))
        return self._padded(values, -np.inf, x.dtype) if self._writes_padding else values

    def _padded(self, x: Any, fill: float, dtype: Any) -> Any:
        padded = self._xp.full(x.shape[:2] + self._spans, fill, dtype)
        padded[self._interior] = x[self._covered]
        return padded

    def _unpadded(self, padded: Any, x: Any) -> Any:
        gx = self._xp.zeros(x.shape, x.dtype)
        gx[self._covered] = padded[self._interior]
        return gx

    def _counted_share(self, dtype: Any) -> Any:
        """Return the share of each window that a mean counts, taking at least one element."""
        xp, with_pad = self._xp, (slice(axis.inputs + 2 * axis.pad) for axis in self._axes)
        counted = xp.zeros((1, 1, *self._spans), dtype)
        counted[(..., *with_pad) if self._counts_pad else self._interior] = 1
        shares = xp.empty((1, 1, *(axis.outputs for axis in self._axes)), dtype)
        db.avg_pool(counted, out=shares, **self._window)
        return xp.maximum(shares, 1 / math.prod(axis.ksize for axis in self._axes), out=shares)


def _check_arrays(x: Any, y: Any) -> None:
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"x must have 3 to 5 axes, as in (N, C, H, W), not shape {x.shape}")
    if (y.ndim, y.shape[:2]) != (x.ndim, x.shape[:2]):
        raise ValueError(f"y has shape {y.shape}, but needs the rank, N and C of x, {x.shape}")
    if 0 in x.shape[2:] + y.shape[2:]:
        raise ValueError(f"no spatial axis may be empty, but x is {x.shape} and y is {y.shape}")
    if y.dtype.type is not x.dtype.type:
        raise TypeError(f"y is {y.dtype}, but x is {x.dtype}")


def _per_axis(name: str, values: Any, x: Any, minimum: int) -> tuple[int, ...]:
    try:
        entries = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must be a tuple of integers, not {values!r}") from None
    if len(entries) != x.ndim - 2 or min(entries) < minimum:
        raise ValueError(
            f"{name} needs an entry of at least {minimum} for each spatial axis of x, {x.shape}, "
            f"but is {values!r}"
        )
    return entries
