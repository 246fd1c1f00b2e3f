"""The classic convolution with a bias and an activation, and the gradient of a bias."""

from __future__ import annotations

from typing import Any

from dnnbind.bindings._arguments import member
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._activation import ActivationDescriptor, activation_forward
from dnnbind.bindings.cudnn._convolution import (
    forward_workspace_size,
    require_compute_type,
    with_workspace,
)
from dnnbind.bindings.cudnn._descriptors import (
    ConvolutionDescriptor,
    FilterDescriptor,
    TensorDescriptor,
    require_descriptor,
)
from dnnbind.bindings.cudnn._generated import ActivationMode, ForwardAlgorithm
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._operands import Operand, factors, launch, pointer

# cuDNN specifies the fused call for these modes alone, and IDENTITY for this algorithm alone.
_FUSED_MODES = ActivationMode.RELU, ActivationMode.IDENTITY
_ALGORITHM_FOR_IDENTITY = ForwardAlgorithm.IMPLICIT_PRECOMP_GEMM
_BIAS_GRADIENT_DTYPES = "float16", "float32", "float64"


def convolution_bias_activation_forward(
    handle: Handle,
    xd: TensorDescriptor,
    x: Any,
    wd: FilterDescriptor,
    w: Any,
    cd: ConvolutionDescriptor,
    zd: TensorDescriptor | None,
    z: Any,
    bd: TensorDescriptor,
    b: Any,
    ad: ActivationDescriptor,
    yd: TensorDescriptor,
    y: Any,
    *,
    algorithm: ForwardAlgorithm | str | None = None,
    workspace: Any = None,
    alpha: float = 1,
    beta: float | None = None,
) -> None:
    """Queue ``y = activation(alpha * conv(x, w) + beta * z + b)``.

    `b` is (1, K, 1, ...). `z` has the strides of `y`, and may be `y`, or ``None``. `beta` defaults
    to 1 for a `z` of its own, and otherwise to 0.

    cuDNN fuses ``RELU`` and ``IDENTITY``; any other mode takes a second launch. `algorithm`
    defaults to ``IMPLICIT_PRECOMP_GEMM``, and only ``RELU`` takes another. `workspace` is as for
    `convolution_forward`.
    """
    require_descriptor("wd", wd, FilterDescriptor)
    require_descriptor("cd", cd, ConvolutionDescriptor)
    require_descriptor("ad", ad, ActivationDescriptor)
    chosen = _algorithm(algorithm, ad.mode)
    data, bias, result = Operand("x", xd, x), Operand("b", bd, b), Operand("y", yd, y)
    for operand in (data, bias):
        operand.require_dtype(result.dtype, "like yd")
    require_compute_type(cd, result.dtype)
    result.require_shape(cd.output_shape(xd, wd), "as cd.output_shape(xd, wd) says")
    bias.require_channel_vector(result)
    result.require_writable(data, bias)
    residual, beta = _residual(zd, z, result, beta)

    new, old = factors(result.dtype, alpha=alpha, beta=beta)
    # A bias is the same memory in both layouts, so cuDNN gets it in the layout of the data.
    bd = TensorDescriptor(bias.shape, bias.dtype, "NHWC" if result.spec.channels_last else "NCHW")
    fused = ad if ad.mode in _FUSED_MODES else ActivationDescriptor(ActivationMode.IDENTITY)
    head = new, xd, data.ptr, wd, pointer("w", wd, w), cd, chosen
    tail = old, yd, residual.ptr, bd, bias.ptr, fused, yd, result.ptr
    nbytes = forward_workspace_size(handle, xd, wd, cd, yd, chosen)

    def run(scratch: int) -> None:
        launch(handle, raw.cudnnConvolutionBiasActivationForward, *head, scratch, nbytes, *tail)

    with_workspace(handle, run, workspace, nbytes)
    if fused is not ad:
        activation_forward(handle, ad, yd, y, yd, y)


def convolution_backward_bias(
    handle: Handle,
    dyd: TensorDescriptor,
    dy: Any,
    dbd: TensorDescriptor,
    db: Any,
    *,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``db = alpha * sum(dy) + beta * db``, summing over all axes but the channels.

    `db` is (1, K, 1, ...). cuDNN has no bfloat16 kernel for this.
    """
    dy, db = Operand("dy", dyd, dy, _BIAS_GRADIENT_DTYPES), Operand("db", dbd, db)
    if len(dy.shape) > 5:
        raise ValueError(f"dyd must have 3 to 5 axes, not {dy.shape}")
    db.require_dtype(dy.dtype, "like dyd")
    db.require_channel_vector(dy)
    db.require_writable(dy)
    new, old = factors(db.dtype, alpha=alpha, beta=beta)
    launch(handle, raw.cudnnConvolutionBackwardBias, new, *dy.arguments, old, *db.arguments)


def _algorithm(algorithm: Any, mode: ActivationMode) -> ForwardAlgorithm:
    chosen = _ALGORITHM_FOR_IDENTITY if algorithm is None else member(ForwardAlgorithm, algorithm)
    if mode is not ActivationMode.RELU and chosen is not _ALGORITHM_FOR_IDENTITY:
        raise ValueError(
            f"activation {mode.name} needs algorithm {_ALGORITHM_FOR_IDENTITY.name}, "
            f"not {chosen.name}"
        )
    return chosen


def _residual(zd: Any, z: Any, y: Operand, beta: float | None) -> tuple[Operand, float]:
    """Return what cuDNN gets as `z`, which it always wants, and the factor for it."""
    if z is None:
        if beta:
            raise ValueError(f"beta is {beta}, but there is no z; pass y as z to add to it")
        return y, 0
    residual = Operand("z", zd, z)
    residual.require_like(y, strides=True)
    y.require_writable(residual, in_place=True)
    return residual, (0 if y.is_same(residual) else 1) if beta is None else beta
