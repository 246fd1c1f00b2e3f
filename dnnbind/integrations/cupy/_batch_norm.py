"""Batch normalization, and its gradients."""

from __future__ import annotations

import enum
import math
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind.integrations.cupy._arguments import (
    check_alike,
    compute_dtype,
    is_channels_last,
    member,
    namespace,
)
from dnnbind.integrations.cupy._memory import cupy_pool

# The axes of a folded array that statistics are taken over.
_SAMPLES = (0, 2)


class _Mode(enum.IntEnum):
    """``cudnnBatchNormMode_t``."""

    PER_ACTIVATION = 0
    SPATIAL = 1
    SPATIAL_PERSISTENT = 2


def batch_normalization_forward_training(
    x: Any,
    gamma: Any,
    beta: Any,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    inv_std: Any,
    eps: float,
    decay: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    debug: bool,
    d_layout: int = 0,
) -> Any:
    """Normalize `x` by the batch's statistics, and update the running ones in place.

    Args:
        x: float16, float32 or float64. float16 is computed in float32.
        gamma: The scale. Like the next five, it has an element for each feature, in any shape and
            any of the three dtypes.
        beta: The bias.
        running_mean: Becomes ``decay * running_mean + (1 - decay) * mean``.
        running_var: Likewise, with the unbiased variance. That of one sample is 0.
        mean: ``None``, or the array that receives the batch's mean.
        inv_std: Likewise for ``1 / sqrt(var + eps)``, with the biased variance.
        eps: Finite, and at least 0.
        decay: The weight of the old running statistics.
        is_for_conv2d: If false, the last axis of `x` holds the features, in every mode and layout.
        cudnn_mode: 1 or 2 if the features are the channels; 0 if they are all of (C, H, W).
        debug: Changes nothing. CuPy uses it to report an overflow in cuDNN's kernel for mode 2.
        d_layout: 1 if `x` is shaped (N, H, W, C). As in CuPy, it applies only to four axes.

    Returns:
        ``(y, mean, inv_std)``, or only `y` if `mean` and `inv_std` were given. The new statistics
        have the shape of `gamma`, and are float64 for a float64 `x`, or else float32.
    """
    if (mean is None) != (inv_std is None):
        raise ValueError("mean and inv_std must both be arrays, or both be None")
    written = {"running_mean": running_mean, "running_var": running_var}
    if is_given := mean is not None:
        written |= {"mean": mean, "inv_std": inv_std}
    xp = namespace(x=x, gamma=gamma, beta=beta, **written)
    batch = _Batch(x, is_for_conv2d, cudnn_mode, d_layout, gamma=gamma, beta=beta, **written)
    for name, array in written.items():
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise ValueError(f"{name} is read-only, but is written in place")
    if not is_given:
        mean, inv_std = (xp.empty(gamma.shape, batch.dtype) for _ in range(2))
    y, eps, decay = xp.empty(x.shape, x.dtype), float(eps), float(decay)
    with cupy_pool():
        data = batch.fold(x)
        center, var = _moments(data, batch.dtype)
        scale, bias, out = batch.load(gamma), batch.load(beta), y.reshape(batch.shape)
        db.batch_norm(data, mean=center, var=var, scale=scale, bias=bias, eps=eps, out=out)
        # Every input is read before the first store, as callers may pass one array for several.
        bessel = batch.samples / max(batch.samples - 1, 1)
        new_mean = batch.load(running_mean) * decay + center * (1 - decay)
        new_var = batch.load(running_var) * decay + var * (bessel * (1 - decay))
        batch.store(new_mean, running_mean)
        batch.store(new_var, running_var)
        batch.store(center, mean)
        batch.store((var + eps) ** -0.5, inv_std)
    return y if is_given else (y, mean, inv_std)


def batch_normalization_forward_inference(
    x: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    var: Any,
    eps: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    d_layout: int = 0,
) -> Any:
    """Return ``(x - mean) / sqrt(var + eps) * gamma + beta``.

    The arguments follow the rules of `batch_normalization_forward_training`.
    """
    parameters = {"gamma": gamma, "beta": beta, "mean": mean, "var": var}
    xp = namespace(x=x, **parameters)
    batch = _Batch(x, is_for_conv2d, cudnn_mode, d_layout, **parameters)
    y = xp.empty(x.shape, x.dtype)
    with cupy_pool():
        scale, bias, mean, var = map(batch.load, parameters.values())
        data, out = batch.fold(x), y.reshape(batch.shape)
        db.batch_norm(data, mean=mean, var=var, scale=scale, bias=bias, eps=float(eps), out=out)
    return y


def batch_normalization_backward(
    x: Any,
    gamma: Any,
    gy: Any,
    mean: Any,
    inv_std: Any,
    eps: float,
    is_for_conv2d: bool,
    cudnn_mode: int,
    debug: bool,
    d_layout: int = 0,
    *,
    reserve_space: Any = None,
) -> tuple[Any, Any, Any]:
    """Return ``(gx, ggamma, gbeta)``, the gradients of `batch_normalization_forward_training`.

    `gy` is the incoming gradient, and `mean` and `inv_std` come from the forward call. `eps`,
    `debug` and `reserve_space` change nothing. `ggamma` and `gbeta` have the shape of `gamma`. They
    are float32 if `x` is float16 and `gamma` is float32, and otherwise have the dtype of `x`.
    """
    parameters = {"gamma": gamma, "mean": mean, "inv_std": inv_std}
    xp = namespace(x=x, gy=gy, **parameters)
    check_alike(x=x, gy=gy)
    batch = _Batch(x, is_for_conv2d, cudnn_mode, d_layout, **parameters)
    gx, dtype = xp.empty(x.shape, x.dtype), batch.dtype if gamma.dtype == batch.dtype else x.dtype
    ggamma, gbeta = (xp.empty(gamma.shape, dtype) for _ in range(2))
    with cupy_pool():
        data, dy = (batch.fold(array).to(dtype=batch.dtype) for array in (x, gy))
        gamma, mean, inv_std = map(batch.load, parameters.values())
        scratch = data - mean[:, None]
        scratch *= dy
        dgamma, dbeta = db.sum(scratch, _SAMPLES) * inv_std, db.sum(dy, _SAMPLES)
        batch.store(dgamma, ggamma)
        batch.store(dbeta, gbeta)

        # gx = gamma * inv_std * (dy - (normalized x * dgamma + dbeta) / samples)
        scale, bias, var = dgamma / batch.samples, dbeta / batch.samples, inv_std**-2
        db.batch_norm(data, mean=mean, var=var, scale=scale, bias=bias, eps=0, out=scratch)
        db.subtract(dy, scratch, out=scratch)
        factor, out = (gamma * inv_std)[:, None], gx.reshape(batch.shape)
        if gx.dtype == batch.dtype:
            db.multiply(scratch, factor, out=out)
        else:
            db.multiply(scratch, factor, out=scratch).to(dtype=gx.dtype, out=out)
    return gx, ggamma, gbeta


def _moments(data: db.Tensor, dtype: Any) -> tuple[Any, Any]:
    """Return each feature's mean and biased variance, in two passes to avoid cancellation."""
    wide = data.to(dtype=dtype)
    mean = db.mean(wide, _SAMPLES)
    squares = db.subtract(wide, mean[:, None], out=None if wide is data else wide)
    squares *= squares
    return mean, db.mean(squares, _SAMPLES)


class _Batch:
    """Folds `x` to three axes with the features in the middle, and its parameters to vectors."""

    def __init__(
        self, x: Any, is_for_conv2d: bool, cudnn_mode: int, d_layout: int, **parameters: Any
    ) -> None:
        per_activation = member("cudnn_mode", cudnn_mode, _Mode) is _Mode.PER_ACTIVATION
        is_nhwc = is_channels_last("d_layout", d_layout) and x.ndim == 4
        if not x.size:
            raise ValueError(f"x is empty, with shape {x.shape}")
        if is_for_conv2d and x.ndim < 2:
            raise ValueError(f"is_for_conv2d takes x as (N, C, ...), not shape {x.shape}")
        if is_for_conv2d and per_activation:
            first, end = 1, x.ndim
        elif is_for_conv2d and not is_nhwc:
            first, end = 1, 2
        else:
            first, end = x.ndim - 1, x.ndim
        parts = x.shape[:first], x.shape[first:end], x.shape[end:]
        self.shape = outer, features, inner = tuple(map(math.prod, parts))
        self.samples, self.dtype = outer * inner, compute_dtype(x)
        for name, array in parameters.items():
            if array.size != features:
                raise ValueError(
                    f"{name} has shape {array.shape}, but x of {x.shape} has {features} features "
                    f"with is_for_conv2d={is_for_conv2d}, cudnn_mode={cudnn_mode} and "
                    f"d_layout={d_layout}"
                )
        #: cuDNN orders per-activation parameters (C, H, W) even for NHWC data. This is then C.
        self._reordered = x.shape[-1] if is_for_conv2d and per_activation and is_nhwc else None

    def fold(self, array: Any) -> db.Tensor:
        return db.asarray(array).reshape(self.shape)

    def load(self, parameter: Any) -> Any:
        vector = db.asarray(parameter, dtype=self.dtype)
        return (vector.reshape(self._reordered, -1).T if self._reordered else vector).reshape(-1)

    def store(self, vector: db.Tensor, parameter: Any) -> None:
        ordered = vector.reshape(-1, self._reordered).T if self._reordered else vector
        ordered.reshape(parameter.shape).to(dtype=parameter.dtype, out=parameter)
