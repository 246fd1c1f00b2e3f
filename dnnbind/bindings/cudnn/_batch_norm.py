"""The classic batch normalisation."""

from __future__ import annotations

import math
from typing import Any

from dnnbind._core.arguments import real
from dnnbind._core.dtypes import accumulator_dtype
from dnnbind.bindings._arguments import member
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._descriptors import TensorDescriptor
from dnnbind.bindings.cudnn._generated import BatchNormMode
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._operands import Operand, factors, launch


def batch_normalization_forward_training(
    handle: Handle,
    xd: TensorDescriptor,
    x: Any,
    yd: TensorDescriptor,
    y: Any,
    sd: TensorDescriptor,
    scale: Any,
    bias: Any,
    running_mean: Any = None,
    running_var: Any = None,
    saved_mean: Any = None,
    saved_inv_std: Any = None,
    *,
    mode: BatchNormMode | str = "SPATIAL",
    momentum: float = 0.1,
    eps: float = 1e-5,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``y = alpha * batch_norm(x) + beta * y``, with the statistics of this batch.

    `sd` describes the six arrays after it. It is (1, C, 1, ...), or one sample's shape for
    ``"PER_ACTIVATION"``, and float32, or float64 for such data.

    Each running statistic becomes ``(1 - momentum) * running + momentum * batch``, with the
    unbiased variance. The saved pair receives the batch's mean and ``1 / sqrt(var + eps)``, with
    the biased variance, for `batch_normalization_backward`. Either pair may be ``None``.
    """
    mode, eps, momentum = member(BatchNormMode, mode), _epsilon(eps), real("momentum", momentum)
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be from 0 to 1, not {momentum}")
    x, y = Operand("x", xd, x), Operand("y", yd, y)
    y.require_like(x, strides=True)
    scale, bias = _parameters(sd, x, mode, scale=scale, bias=bias)
    running = _optional(sd, x, mode, running_mean=running_mean, running_var=running_var)
    saved = _optional(sd, x, mode, saved_mean=saved_mean, saved_inv_std=saved_inv_std)
    if running and x.shape == scale.shape:
        raise ValueError(
            f"xd of shape {x.shape} has one value for each statistic, so no unbiased variance"
        )
    _require_apart([y, *running, *saved], [x, scale, bias])
    head = mode, *factors(x.dtype, alpha=alpha, beta=beta), *x.arguments, *y.arguments
    tail = *scale.arguments, bias.ptr, momentum, *_pointers(running), eps, *_pointers(saved)
    launch(handle, raw.cudnnBatchNormalizationForwardTraining, *head, *tail)


def batch_normalization_forward_inference(
    handle: Handle,
    xd: TensorDescriptor,
    x: Any,
    yd: TensorDescriptor,
    y: Any,
    sd: TensorDescriptor,
    scale: Any,
    bias: Any,
    mean: Any,
    var: Any,
    *,
    mode: BatchNormMode | str = "SPATIAL",
    eps: float = 1e-5,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``y = alpha * (scale * (x - mean) / sqrt(var + eps) + bias) + beta * y``.

    `sd` describes the four arrays after it, as in `batch_normalization_forward_training`. `y` may
    be `x`.
    """
    mode, eps = member(BatchNormMode, mode), _epsilon(eps)
    x, y = Operand("x", xd, x), Operand("y", yd, y)
    y.require_like(x, strides=True)
    scale, bias, mean, var = _parameters(sd, x, mode, scale=scale, bias=bias, mean=mean, var=var)
    y.require_writable(x, in_place=True)
    y.require_writable(scale, bias, mean, var)
    head = mode, *factors(x.dtype, alpha=alpha, beta=beta), *x.arguments, *y.arguments
    tail = *scale.arguments, bias.ptr, mean.ptr, var.ptr, eps
    launch(handle, raw.cudnnBatchNormalizationForwardInference, *head, *tail)


def batch_normalization_backward(
    handle: Handle,
    xd: TensorDescriptor,
    x: Any,
    dyd: TensorDescriptor,
    dy: Any,
    dxd: TensorDescriptor,
    dx: Any,
    sd: TensorDescriptor,
    scale: Any,
    dscale: Any,
    dbias: Any,
    saved_mean: Any = None,
    saved_inv_std: Any = None,
    *,
    mode: BatchNormMode | str = "SPATIAL",
    eps: float = 1e-5,
    alpha: float = 1,
    beta: float = 0,
    param_alpha: float = 1,
    param_beta: float = 0,
) -> None:
    """Queue the three gradients of `batch_normalization_forward_training`.

    `alpha` and `beta` blend `dx`; `param_alpha` and `param_beta` blend `dscale` and `dbias`. `mode`
    and `eps` are the forward call's. Without the saved pair, the statistics are computed again.
    """
    mode, eps = member(BatchNormMode, mode), _epsilon(eps)
    x, dy, dx = Operand("x", xd, x), Operand("dy", dyd, dy), Operand("dx", dxd, dx)
    for other in (dy, dx):
        other.require_like(x, strides=True)
    scale, dscale, dbias = _parameters(sd, x, mode, scale=scale, dscale=dscale, dbias=dbias)
    saved = _optional(sd, x, mode, saved_mean=saved_mean, saved_inv_std=saved_inv_std)
    _require_apart([dx, dscale, dbias], [x, dy, scale, *saved])
    blend = factors(x.dtype, alpha=alpha, beta=beta, param_alpha=param_alpha, param_beta=param_beta)
    data = *x.arguments, *dy.arguments, *dx.arguments
    tail = *scale.arguments, dscale.ptr, dbias.ptr, eps, *_pointers(saved)
    launch(handle, raw.cudnnBatchNormalizationBackward, mode, *blend, *data, *tail)


def _epsilon(eps: Any) -> float:
    number = real("eps", eps)
    if not raw.CUDNN_BN_MIN_EPSILON <= number < math.inf:
        raise ValueError(
            f"eps must be finite and at least {raw.CUDNN_BN_MIN_EPSILON}, not {number}"
        )
    return number


def _parameters(
    sd: TensorDescriptor, x: Operand, mode: BatchNormMode, **named: Any
) -> list[Operand]:
    """Return the operands that share `sd`, having checked `sd` against the data."""
    first, *_ = operands = [
        Operand(name, sd, memory, descriptor_name="sd") for name, memory in named.items()
    ]
    if len(x.shape) > 5:
        raise ValueError(f"xd must have 3 to 5 axes, not {x.shape}")
    first.require_dtype(accumulator_dtype(x.dtype), f"for {x.dtype} data")
    if mode is BatchNormMode.PER_ACTIVATION:
        # cuDNN derives a row-major `sd` for any data, and specifies no other order.
        reason = "for mode PER_ACTIVATION"
        first.require_shape((1, *x.shape[1:]), reason)
        first.require_row_major(reason)
        x.require_row_major(reason)
    else:
        first.require_channel_vector(x)
    return operands


def _optional(sd: TensorDescriptor, x: Operand, mode: BatchNormMode, **pair: Any) -> list[Operand]:
    """Like `_parameters`, for two statistics that may both be ``None``."""
    given = sum(memory is not None for memory in pair.values())
    if given == 1:
        raise ValueError(f"pass both {' and '.join(pair)}, or neither")
    return _parameters(sd, x, mode, **pair) if given else []


def _pointers(pair: list[Operand]) -> list[int]:
    return [operand.ptr for operand in pair] or [0, 0]


def _require_apart(outputs: list[Operand], inputs: list[Operand]) -> None:
    for i, output in enumerate(outputs):
        output.require_writable(*outputs[:i], *inputs)
