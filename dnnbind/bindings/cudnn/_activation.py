"""The classic activations."""

from __future__ import annotations

import ctypes
import math
from typing import Any

from dnnbind._core.arguments import real
from dnnbind.bindings._arguments import member
from dnnbind.bindings._library import create_handle
from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._descriptors import TensorDescriptor, require_descriptor
from dnnbind.bindings.cudnn._generated import ActivationMode
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._operands import Operand, factors, launch
from dnnbind.bindings.cudnn._transform import transform


class ActivationDescriptor(Owner):
    """Describes an activation, through which NaN propagates.

    `coef` is the ceiling of ``CLIPPED_RELU``, the alpha of ``ELU``, and the beta of ``SWISH``,
    ``x * sigmoid(beta * x)``, where 0 stands for 1. The other modes ignore it.
    """

    def __init__(self, mode: ActivationMode | str, coef: float = 0) -> None:
        mode, coef = member(ActivationMode, mode), real("coef", coef)
        if math.isnan(coef) or (mode is ActivationMode.CLIPPED_RELU and coef < 0):
            raise ValueError(f"coef cannot be {coef} for {mode.name}")
        self._own(
            create_handle(raw.cudnnCreateActivationDescriptor), raw.cudnnDestroyActivationDescriptor
        )
        raw.cudnnSetActivationDescriptor(self.ptr, mode, raw.CUDNN_PROPAGATE_NAN, coef)
        if mode is ActivationMode.SWISH:  # cuDNN keeps its beta apart, and ignores coef
            raw.cudnnSetActivationDescriptorSwishBeta(self.ptr, coef or 1)

    def _read(self) -> tuple[ActivationMode, float]:
        mode, coef = ctypes.c_int(), ctypes.c_double()
        raw.cudnnGetActivationDescriptor(self.ptr, mode, ctypes.c_int(), coef)
        if mode.value == ActivationMode.SWISH:
            raw.cudnnGetActivationDescriptorSwishBeta(self.ptr, coef)
        return ActivationMode(mode.value), coef.value

    @property
    def mode(self) -> ActivationMode:
        """The function."""
        return self._read()[0]

    @property
    def coef(self) -> float:
        """The function's parameter, as cuDNN uses it."""
        return self._read()[1]


def activation_forward(
    handle: Handle,
    ad: ActivationDescriptor,
    xd: TensorDescriptor,
    x: Any,
    yd: TensorDescriptor,
    y: Any,
    *,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``y = alpha * activation(x) + beta * y``. `y` may be `x`."""
    require_descriptor("ad", ad, ActivationDescriptor)
    x, y = Operand("x", xd, x), Operand("y", yd, y)
    y.require_like(x)
    y.require_writable(x, in_place=True)
    if ad.mode is ActivationMode.IDENTITY:
        _identity(handle, x, y, alpha, beta)
    else:
        new, old = factors(y.dtype, alpha=alpha, beta=beta)
        launch(handle, raw.cudnnActivationForward, ad, new, *x.arguments, old, *y.arguments)


def activation_backward(
    handle: Handle,
    ad: ActivationDescriptor,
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
    """Queue ``dx = alpha * gradient + beta * dx``, where `y` is ``activation(x)``, unscaled.

    All four tensors have the same strides. `dx` may be `dy`.
    """
    require_descriptor("ad", ad, ActivationDescriptor)
    y, dy = Operand("y", yd, y), Operand("dy", dyd, dy)
    x, dx = Operand("x", xd, x), Operand("dx", dxd, dx)
    for other in (dy, x, dx):
        other.require_like(y, strides=True)
    dx.require_writable(y, dy, x, in_place=True)
    if ad.mode is ActivationMode.IDENTITY:
        _identity(handle, dy, dx, alpha, beta)
    else:
        new, old = factors(dx.dtype, alpha=alpha, beta=beta)
        inputs = *y.arguments, *dy.arguments, *x.arguments
        launch(handle, raw.cudnnActivationBackward, ad, new, *inputs, old, *dx.arguments)


def _identity(handle: Handle, x: Operand, y: Operand, alpha: float, beta: float) -> None:
    """Only the fused convolution implements ``IDENTITY``, so copy or scale instead."""
    if y.is_same(x):
        total = factors(y.dtype, alpha=real("alpha", alpha) + real("beta", beta))
        launch(handle, raw.cudnnScaleTensor, *y.arguments, *total)
    else:
        transform(handle, x, y, alpha, beta)
