"""The classic pooling."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from dnnbind._core.arguments import Shape, integers
from dnnbind.bindings._arguments import member
from dnnbind.bindings._library import create_handle
from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._descriptors import TensorDescriptor, c_ints, require_descriptor
from dnnbind.bindings.cudnn._generated import PoolingMode
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._operands import Operand, factors, launch

_RANKS = (1, 2, 3)


class PoolingDescriptor(Owner):
    """Describes a pooling over 1 to 3 spatial axes, through which NaN propagates.

    `window`, `padding` and `stride` are an int, or one per spatial axis. Three ints fit any number
    of axes, though `ptr` then describes two.
    """

    def __init__(
        self,
        mode: PoolingMode | str,
        window: Shape | int,
        padding: Shape | int,
        stride: Shape | int,
    ) -> None:
        self._mode = member(PoolingMode, mode)
        self._axes = {
            "window": integers("window", window, 1),
            "padding": integers("padding", padding, 0),
            "stride": integers("stride", stride, 1),
        }
        given = zip(self._axes.values(), (window, padding, stride), strict=True)
        ranks = {len(values) for values, argument in given if np.iterable(argument)}
        if len(ranks) > 1 or not ranks.issubset(_RANKS):
            raise ValueError(
                f"each of {self._axes} needs one entry for each of 1 to 3 spatial axes"
            )
        self._ranks = tuple(ranks) or _RANKS
        self._rank = ranks.pop() if ranks else 2
        windows, pads, _ = axes = self._per_axis(self._rank)
        if any(pad >= size for pad, size in zip(pads, windows, strict=True)):
            raise ValueError(
                f"padding {pads} must be less than window {windows}, or a window holds no element"
            )
        arrays = [*map(c_ints, self._axes, axes)]
        self._own(
            create_handle(raw.cudnnCreatePoolingDescriptor), raw.cudnnDestroyPoolingDescriptor
        )
        raw.cudnnSetPoolingNdDescriptor(
            self.ptr, self._mode, raw.CUDNN_PROPAGATE_NAN, self._rank, *arrays
        )

    def output_shape(self, xd: TensorDescriptor) -> Shape:
        """Return the shape of the forward result, as cuDNN computes it."""
        require_descriptor("xd", xd, TensorDescriptor)
        sizes = xd.shape[2:]
        descriptor = self._with_rank(len(sizes))
        windows, pads, _ = self._per_axis(len(sizes))
        if any(n + 2 * pad < size for n, pad, size in zip(sizes, pads, windows, strict=True)):
            raise ValueError(f"window {windows} is larger than xd's {sizes} with padding {pads}")
        shape = (ctypes.c_int * (len(sizes) + 2))()
        raw.cudnnGetPoolingNdForwardOutputDim(descriptor, xd, len(shape), shape)
        return tuple(shape)

    def _per_axis(self, rank: int) -> list[Shape]:
        return [values * (rank // len(values)) for values in self._axes.values()]

    def _with_rank(self, rank: int) -> PoolingDescriptor:
        """Return the descriptor whose `ptr` has `rank` spatial axes."""
        self.ptr  # noqa: B018 - raises once closed
        if rank not in self._ranks:
            fits = " or ".join(map(str, self._ranks))
            raise ValueError(f"xd has {rank} spatial axes, but the pooling is for {fits}")
        return self if rank == self._rank else PoolingDescriptor(self._mode, *self._per_axis(rank))

    def _for(self, x: Operand) -> PoolingDescriptor:
        """Return the descriptor that goes with ``x.descriptor``, which has a height."""
        if len(x.shape) > 3:
            return self._with_rank(len(x.shape) - 2)
        window, padding, stride = self._per_axis(1)
        return PoolingDescriptor(self._mode, (1, *window), (0, *padding), (1, *stride))


def pooling_forward(
    handle: Handle,
    pd: PoolingDescriptor,
    xd: TensorDescriptor,
    x: Any,
    yd: TensorDescriptor,
    y: Any,
    *,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``y = alpha * pool(x) + beta * y``, where `yd` has ``pd.output_shape(xd)``."""
    require_descriptor("pd", pd, PoolingDescriptor)
    x, y = Operand("x", xd, x), Operand("y", yd, y)
    _check_sizes(pd, x, y)
    y.require_writable(x)
    new, old = factors(y.dtype, alpha=alpha, beta=beta)
    launch(handle, raw.cudnnPoolingForward, pd._for(x), new, *x.arguments, old, *y.arguments)


def pooling_backward(
    handle: Handle,
    pd: PoolingDescriptor,
    yd: TensorDescriptor,
    y: Any,
    dyd: TensorDescriptor,
    dy: Any,
    xd: TensorDescriptor,
    x: Any,
    dxd: TensorDescriptor,
    dx: Any,
    *,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``dx = alpha * gradient + beta * dx``, where `y` is ``pool(x)``, unscaled.

    `dy` has the strides of `y`, and `dx` those of `x`. An average reads neither `x` nor `y`, so
    both may be ``None``, and their descriptors too.
    """
    dy, dx = Operand("dy", dyd, dy), Operand("dx", dxd, dx)
    require_descriptor("pd", pd, PoolingDescriptor)
    if x is None and y is None and pd._mode.name.startswith("AVERAGE"):
        x, y = dx, dy
    else:
        x, y = Operand("x", xd, x), Operand("y", yd, y)
        dx.require_writable(y, x)
    _check_sizes(pd, x, y)
    dy.require_like(y, strides=True)
    dx.require_like(x, strides=True)
    dx.require_writable(dy)
    new, old = factors(dx.dtype, alpha=alpha, beta=beta)
    inputs = *y.arguments, *dy.arguments, *x.arguments
    launch(handle, raw.cudnnPoolingBackward, pd._for(x), new, *inputs, old, *dx.arguments)


def _check_sizes(pd: PoolingDescriptor, x: Operand, y: Operand) -> None:
    y.require_dtype(x.dtype, f"like {x.descriptor_name}")
    # cuDNN compares only N and C, and pools as many windows as `y` has room for.
    shape = pd.output_shape(x._descriptor)
    y.require_shape(shape, f"as pd.output_shape({x.descriptor_name}) says")
