"""The classic copy between layouts and dtypes."""

from __future__ import annotations

from typing import Any

from dnnbind._core.dtypes import FLOAT64, FLOATS
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._descriptors import TensorDescriptor
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._operands import Operand, factors, launch

_TRANSFORMED = (*FLOATS, "int8")


def transform_tensor(
    handle: Handle,
    xd: TensorDescriptor,
    x: Any,
    yd: TensorDescriptor,
    y: Any,
    *,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``y = alpha * x + beta * y``, between any two layouts of one shape.

    It converts among float16, bfloat16, float32 and int8; float64 goes only to float64. `x` and `y`
    must not overlap.
    """
    x, y = Operand("x", xd, x, _TRANSFORMED), Operand("y", yd, y, _TRANSFORMED)
    y.require_shape(x.shape, "like xd")
    if FLOAT64 in (x.dtype, y.dtype):  # otherwise the C type of alpha and beta is unspecified
        y.require_dtype(x.dtype, "like xd, as float64 is not converted")
    y.require_writable(x)
    transform(handle, x, y, alpha, beta)


def transform(handle: Handle, x: Operand, y: Operand, alpha: float, beta: float) -> None:
    """Queue ``y = alpha * x + beta * y``, for operands that are checked and apart."""
    new, old = factors(y.dtype, alpha=alpha, beta=beta)
    launch(handle, raw.cudnnTransformTensor, new, *x.arguments, old, *y.arguments)
