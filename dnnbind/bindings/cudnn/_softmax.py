"""The classic softmax."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import flag
from dnnbind.bindings._arguments import member
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._descriptors import TensorDescriptor
from dnnbind.bindings.cudnn._generated import SoftmaxMode
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._operands import Operand, factors, launch


def softmax_forward(
    handle: Handle,
    xd: TensorDescriptor,
    x: Any,
    yd: TensorDescriptor,
    y: Any,
    *,
    mode: SoftmaxMode | str = "CHANNEL",
    log: bool = False,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``y = alpha * softmax(x) + beta * y``, or with `log` the same for its logarithm.

    ``"CHANNEL"`` sums over axis 1. ``"INSTANCE"`` sums over all axes but the first, and needs the
    same strides for both tensors. The maximum is subtracted first. `y` may be `x`.
    """
    algorithm, mode = _algorithm(log), member(SoftmaxMode, mode)
    x, y = Operand("x", xd, x), Operand("y", yd, y)
    y.require_like(x, strides=mode is SoftmaxMode.INSTANCE)
    y.require_writable(x, in_place=True)
    new, old = factors(y.dtype, alpha=alpha, beta=beta)
    inputs, output = _arguments(x, mode), _arguments(y, mode)
    launch(handle, raw.cudnnSoftmaxForward, algorithm, mode, new, *inputs, old, *output)


def softmax_backward(
    handle: Handle,
    yd: TensorDescriptor,
    y: Any,
    dyd: TensorDescriptor,
    dy: Any,
    dxd: TensorDescriptor,
    dx: Any,
    *,
    mode: SoftmaxMode | str = "CHANNEL",
    log: bool = False,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``dx = alpha * gradient + beta * dx``, where `y` is the forward result, unscaled.

    `mode` and `log` are the forward call's. All three tensors have the same strides. `dx` may be
    `dy`.
    """
    algorithm, mode = _algorithm(log), member(SoftmaxMode, mode)
    y, dy, dx = Operand("y", yd, y), Operand("dy", dyd, dy), Operand("dx", dxd, dx)
    for other in (dy, dx):
        other.require_like(y, strides=True)
    dx.require_writable(y)
    dx.require_writable(dy, in_place=True)
    new, old = factors(dx.dtype, alpha=alpha, beta=beta)
    inputs, output = (*_arguments(y, mode), *_arguments(dy, mode)), _arguments(dx, mode)
    launch(handle, raw.cudnnSoftmaxBackward, algorithm, mode, new, *inputs, old, *output)


def _algorithm(log: bool) -> int:
    return raw.CUDNN_SOFTMAX_LOG if flag("log", log) else raw.CUDNN_SOFTMAX_ACCURATE


def _arguments(operand: Operand, mode: SoftmaxMode) -> tuple[TensorDescriptor, int]:
    """Show cuDNN a sample of any layout as one row, since its order does not affect the sum."""
    if mode is SoftmaxMode.CHANNEL:
        return operand.arguments
    (samples, *sizes), (step, *strides) = operand.shape, operand.spec.strides
    sample = operand.spec.restrided(tuple(sizes), tuple(strides))
    if not sample.is_dense:
        raise ValueError(
            f"mode INSTANCE needs samples without gaps, but {operand.descriptor_name} has strides "
            f"{operand.spec.strides}; pack it with transform_tensor"
        )
    row_strides = step if samples > 1 else sample.size, 1, 1, 1
    rows = TensorDescriptor((samples, sample.size, 1, 1), operand.dtype, strides=row_strides)
    return rows, operand.ptr
