"""Convolutions, products, norms, attention and pooling; and dnnbind's own operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

import dnnbind as db
from dnnbind import Tensor
from dnnbind.integrations.torch import _options
from dnnbind.integrations.torch._backend.aten.table import ROWS, Call, Row, aten, require
from dnnbind.integrations.torch._operator import OPERATORS, Operator

Ints = Sequence[int]


def _per_axis(values: Ints) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


@aten("convolution")
def _convolution(call: Call, x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = window
    keywords = {"bias": bias, "stride": _per_axis(stride), "padding": _per_axis(padding)}
    keywords |= {"dilation": _per_axis(dilation), "groups": groups}
    with call.flags.scope(call.flags.tf32_convolutions):
        if transposed:
            return db.conv_transpose(x, w, output_padding=_per_axis(output_padding), **keywords)
        return getattr(db, f"conv{x.ndim - 2}d")(x, w, **keywords)


@aten("mm", "bmm", "mv", "dot")
def _product(call: Call, a: Tensor, b: Tensor, **keywords: Any) -> Any:
    with call.flags.scope(call.flags.tf32_products):
        return db.matmul(a, b, **keywords)


@aten("addmm", "baddbmm")
def _add_product(
    call: Call, x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Any:
    require(alpha, "an alpha other than 0")
    bias = x if beta == 1 else x * beta
    return _product(call, a, b, bias=bias if beta else None, alpha=alpha)


# ---- Norms. In inference nothing reads their statistics.


@aten("_native_batch_norm_legit_no_training")
def _batch_norm(call: Call, x: Tensor, scale: Any, bias: Any, *statistics: Any) -> Any:
    mean, var, _, eps = statistics
    return db.batch_norm(x, mean=mean, var=var, scale=scale, bias=bias, eps=eps)


@aten("_native_batch_norm_legit.no_stats")
def _instance_norm(call: Call, x: Tensor, scale: Any, bias: Any, *settings: Any) -> Any:
    training, _, eps = settings
    require(training, "statistics")
    return db.batch_norm_training(x, scale=scale, bias=bias, eps=eps)[0]


@aten("native_layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Ints, scale: Any, bias: Any, eps: float) -> Any:
    return db.layer_norm(x, axis=tuple(range(-len(shape), 0)), scale=scale, bias=bias, eps=eps)


@aten("_fused_rms_norm")
def _rms_norm(call: Call, x: Tensor, shape: Ints, scale: Any, eps: float | None) -> Any:
    if eps is None:
        eps = torch.finfo(torch.float64 if call.dtype == "float64" else torch.float32).eps
    return db.rms_norm(x, axis=tuple(range(-len(shape), 0)), scale=scale, eps=eps)


@aten("native_group_norm")
def _group_norm(call: Call, x: Tensor, scale: Any, bias: Any, *settings: Any) -> Any:
    *_, groups, eps = settings
    return db.group_norm(x, groups, scale=scale, bias=bias, eps=eps)


# ---- Attention, under the name of each kernel that PyTorch may choose


@aten("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    require(not dropout_p, "attention without dropout")
    with call.flags.scope(call.flags.tf32_products):
        return db.attention(q, k, v, scale=scale, causal=is_causal, mask=attn_mask)


@aten("_scaled_dot_product_flash_attention")
def _flash_attention(call: Call, q: Tensor, k: Tensor, v: Tensor, *args: Any, **named: Any) -> Any:
    # This kernel aligns a causal mask with the last key, and the others with the first.
    require(not any(args[1:2]) or q.shape[2] == k.shape[2], "as many keys as causal queries")
    return _attention(call, q, k, v, *args, **named)


@aten("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _masked_attention(call: Call, *args: Any, **named: Any) -> Any:
    q, k, v, mask, _, *others = args
    return _attention(call, q, k, v, *others, attn_mask=mask, **named)


# ---- Pooling and sampling


def _pooling(rank: int, function: Callable[..., Any], call: Call, x: Tensor, *args: Any) -> Any:
    """The batch axis may be missing."""
    return function(x, *args) if x.ndim == rank + 2 else function(x[None], *args)[0]


def _window(kernel: Ints, stride: Ints, padding: Ints) -> dict[str, Any]:
    values = map(_per_axis, (kernel, stride or kernel, padding))
    return dict(zip(("kernel_size", "stride", "padding"), values, strict=True))


def _max_pool(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Any:
    window = _window(kernel, stride, padding)
    return db.max_pool(x, **window, dilation=_per_axis(dilation), ceil_mode=ceil_mode)


def _avg_pool(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    require(divisor_override is None, "a mean's own divisor")
    window = _window(kernel, stride, padding)
    return db.avg_pool(x, **window, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


for _rank in (2, 3):
    aten(f"max_pool{_rank}d_with_indices")(functools.partial(_pooling, _rank, _max_pool))
    aten(f"avg_pool{_rank}d")(functools.partial(_pooling, _rank, _avg_pool))
    aten(f"_adaptive_avg_pool{_rank}d")(functools.partial(_pooling, _rank, db.adaptive_avg_pool))


@aten("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler")
def _grid_sample(
    call: Call, x: Tensor, grid: Tensor, mode: int = 0, border: int = 0, align_corners: bool = True
) -> Any:
    name = ("linear", "nearest", "cubic")[mode]
    padding = ("zeros", "border", "reflection")[border]
    return db.grid_sample(x, grid, mode=name, padding_mode=padding, align_corners=align_corners)


# ---- The operators of `dnnbind.integrations.torch`


def _own(own: Operator, call: Call, *inputs: Any) -> Any:
    tensors, arguments, options = own.split(inputs)
    with db.options(**_options.decoded(options)):
        return own.apply(operator.call, *tensors, *arguments)


for _overload, _operator in OPERATORS.items():
    if "backward" not in _overload.name():
        ROWS[_overload] = Row(functools.partial(_own, _operator))
