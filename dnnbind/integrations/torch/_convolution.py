"""Convolutions. Each operator is linear in both of its tensors, so its gradients are two others.

A *window* is the strides, the padding before and after each axis, the dilations, and the groups.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import flop_counter

import dnnbind as db
from dnnbind.integrations.torch._arguments import (
    Ints,
    Window,
    autocast,
    integer,
    is_for_pytorch,
    per_axis,
)
from dnnbind.integrations.torch._memory import empty, is_channels_last
from dnnbind.integrations.torch._operator import Operator, Saved, Tensors

_AXES = {1: "W", 2: "H, W", 3: "D, H, W"}


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Any:
    """Like `torch.nn.functional.conv2d`, on the tensors' own device.

    dnnbind's options apply, and the backward pass reuses those of the forward pass. So float32 is
    not TF32 unless ``tf32=True``, whatever PyTorch's flags say. Either library's ``deterministic``
    setting is obeyed. Gradients of any order work.

    >>> import torch
    >>> x = torch.tensor([[[[1.0, 2.0, 3.0]]]], requires_grad=True)
    >>> conv2d(x, torch.tensor([[[[1.0, 10.0]]]])).sum().backward()
    >>> x.grad.tolist()
    [[[[1.0, 11.0, 10.0]]]]
    """
    return _convolve("conv2d", 2, input, weight, bias, stride, padding, dilation, groups)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Any:
    """Like `torch.nn.functional.conv1d`, by the rules of `conv2d`."""
    return _convolve("conv1d", 1, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Any:
    """Like `torch.nn.functional.conv3d`, by the rules of `conv2d`."""
    return _convolve("conv3d", 3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Any:
    """Like `torch.nn.functional.conv_transpose1d`, by the rules of `conv2d`."""
    window = stride, padding, output_padding, groups, dilation
    return _convolve_transposed("conv_transpose1d", 1, input, weight, bias, *window)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Any:
    """Like `torch.nn.functional.conv_transpose2d`, by the rules of `conv2d`."""
    window = stride, padding, output_padding, groups, dilation
    return _convolve_transposed("conv_transpose2d", 2, input, weight, bias, *window)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Any:
    """Like `torch.nn.functional.conv_transpose3d`, by the rules of `conv2d`."""
    window = stride, padding, output_padding, groups, dilation
    return _convolve_transposed("conv_transpose3d", 3, input, weight, bias, *window)


# ---- Arguments


def _convolve(name: str, rank: int, x: Any, w: Any, bias: Any, *arguments: Any) -> Any:
    if w is None or is_for_pytorch(x, w, bias):
        return getattr(functional, name)(x, w, bias, *arguments)
    _check_ranks(name, rank, x, w)
    try:
        window = (_window if torch.compiler.is_compiling() else _known_window)(w.shape, *arguments)
    except TypeError:  # a list or a symbol has no hash
        window = None
    return _batched(_FORWARD, x, w, bias, window or _window(w.shape, *arguments))


def _convolve_transposed(name: str, rank: int, x: Any, w: Any, bias: Any, *rest: Any) -> Any:
    if w is not None and not is_for_pytorch(x, w, bias):
        _check_ranks(name, rank, x, w)
        stride, padding, output_padding, groups, dilation = rest
        window = _window(w.shape, stride, per_axis("padding", padding, rank, 0), dilation, groups)
        extra = per_axis("output_padding", output_padding, rank, 0)
        # With a stride's worth of further outputs, the gradient is no plain convolution.
        if all(extra[i] < window[i] for i in range(rank)):
            return _batched(_TRANSPOSED, x, w, bias, window, extra)
    return getattr(functional, name)(x, w, bias, *rest)


def _check_ranks(name: str, rank: int, x: Tensor, w: Tensor) -> None:
    if w.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"{name} takes input as (N, C, {_AXES[rank]}) or (C, {_AXES[rank]}), and "
            f"a weight of {rank + 2} axes, not shapes {tuple(x.shape)} and {tuple(w.shape)}"
        )


def _batched(operator: Operator, x: Tensor, w: Tensor, bias: Any, *arguments: Any) -> Any:
    if not x.is_meta and torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu"):
        x, w, bias = autocast(torch.get_autocast_dtype(kind), x, w, bias)
    if x.ndim < w.ndim:
        return operator((x[None], w, bias), arguments)[0]
    return operator((x, w, bias), arguments)


def _window(w_shape: Window, stride: Any, padding: Any, dilation: Any, groups: Any) -> Window:
    rank = len(w_shape) - 2
    strides, dilations = (
        per_axis("stride", stride, rank, 1),
        per_axis("dilation", dilation, rank, 1),
    )
    if not isinstance(padding, str) or padding == "valid":
        pads = per_axis("padding", 0 if padding == "valid" else padding, rank, 0) * 2
    elif padding == "same" and strides == (1,) * rank:
        totals = [dilations[i] * (w_shape[2 + i] - 1) for i in range(rank)]
        pads = (*[total // 2 for total in totals], *[total - total // 2 for total in totals])
    else:
        raise ValueError(f"padding must be ints, 'valid', or 'same' at stride 1, not {padding!r}")
    return strides + pads + dilations + (integer("groups", groups),)


_known_window = functools.lru_cache(1024, typed=True)(_window)


def _fields(window: Window) -> list[Window]:
    """Return the strides, the padding before and after, and the dilations."""
    rank = len(window) // 4
    return [window[i * rank : (i + 1) * rank] for i in range(4)]


def _keywords(window: Window) -> dict[str, Any]:
    stride, before, after, dilation = _fields(window)
    padding = tuple(zip(before, after, strict=True))
    return {"stride": stride, "padding": padding, "dilation": dilation, "groups": window[-1]}


# ---- Results


def _empty_result(
    x: Tensor, w: Tensor, bias: Tensor | None, window: Window, extra: Window | None = None
) -> list[Tensor]:
    """`extra` is the output padding of a transposed convolution."""
    groups, shapes = window[-1], f"input {tuple(x.shape)} and weight {tuple(w.shape)}"
    taken, given = (w.shape[0], w.shape[1] * groups) if extra else (w.shape[1] * groups, w.shape[0])
    if groups < 1 or x.shape[1] != taken or w.shape[0] % groups:
        fits = not extra and w.shape[1] and x.shape[1] % w.shape[1] == 0 and x.shape[1] != taken
        hint = f"; those channels would need groups={x.shape[1] // w.shape[1]}" if fits else ""
        raise ValueError(f"the channels of {shapes} do not fit {groups} group(s){hint}")
    if bias is not None and bias.shape != (given,):
        raise ValueError(f"bias must have shape ({given},), not {tuple(bias.shape)}")
    if w.dtype != x.dtype:
        raise TypeError(f"input and weight must share a dtype, not {x.dtype} and {w.dtype}")
    sizes = []
    for i, (stride, before, after, dilation) in enumerate(zip(*_fields(window), strict=True)):
        size, span = x.shape[2 + i], dilation * (w.shape[2 + i] - 1) + 1
        if extra:
            sizes.append((size - 1) * stride + span + extra[i] - before - after)
        else:
            sizes.append((size + before + after - span) // stride + 1)
        if sizes[-1] < 1:
            cause = "the padding crops all outputs" if extra else "the weight spans more than input"
            raise ValueError(f"{cause}, for {shapes}")
    return [empty((x.shape[0], given, *sizes), x, _gives_channels_last(x, w, window, extra))]


def _gives_channels_last(x: Tensor, w: Tensor, window: Window, extra: Window | None) -> bool:
    """PyTorch's answer depends on which of its back ends it would take."""
    if not (is_channels_last(x) or is_channels_last(w)):
        return False
    stride, _, after, dilation = _fields(window)
    settings = stride, after, dilation, bool(extra), extra or [0] * len(stride), window[-1]
    backend = torch._C._select_conv_backend(x, w, None, *settings)
    return torch._C._conv_determine_backend_memory_format(x, w, backend) != torch.contiguous_format


def _empty_gradient(first: Tensor, second: Tensor, shape: Window, window: Window) -> list[Tensor]:
    return [empty(shape, first, is_channels_last(first) or is_channels_last(second))]


# ---- Operators


def _forward(run: Any, x: Any, w: Any, bias: Any, window: Window) -> Any:
    operation = (db.conv1d, db.conv2d, db.conv3d)[x.ndim - 3]
    return run(operation, x, w, bias=bias, **_keywords(window))


def _transposed(run: Any, x: Any, w: Any, bias: Any, window: Window, extra: Window) -> Any:
    return run(db.conv_transpose, x, w, bias=bias, output_padding=extra, **_keywords(window))


# Since 0.1.0, `conv2d`'s operands may be dropped at once. The gradients run on the same stream.
_FORWARD = Operator(
    "conv(Tensor input, Tensor weight, Tensor? bias, SymInt[] window)",
    _empty_result,
    _forward,
    protects_operands=True,
)
_TRANSPOSED = Operator(
    "conv_transpose(Tensor input, Tensor weight, Tensor? bias, SymInt[] window, SymInt[] extra)",
    _empty_result,
    _transposed,
)
_DGRAD = Operator(
    "conv_backward_data(Tensor dy, Tensor weight, SymInt[] shape, SymInt[] window)",
    _empty_gradient,
    lambda run, dy, w, shape, window: run(db.conv_backward_data, dy, w, shape, **_keywords(window)),
)
_WGRAD = Operator(
    "conv_backward_filter(Tensor input, Tensor dy, SymInt[] shape, SymInt[] window)",
    _empty_gradient,
    lambda run, x, dy, shape, window: run(
        db.conv_backward_filter, x, dy, shape, **_keywords(window)
    ),
    images=2,
)


def _fprop(x: Tensor, w: Tensor, window: Window, saved: Saved) -> Any:
    return _FORWARD((x, w, None), (window,), saved.options)


def _dgrad(dy: Tensor, w: Tensor, x: Tensor, window: Window, saved: Saved) -> Any:
    return _DGRAD((dy, w), (tuple(x.shape), window), saved.options)


def _wgrad(x: Tensor, dy: Tensor, w: Tensor, window: Window, saved: Saved) -> Any:
    return _WGRAD((x, dy), (tuple(w.shape), window), saved.options)


def _bias_gradient(saved: Saved, dy: Tensor) -> Tensor | None:
    return dy.sum((0, *range(2, dy.ndim))) if saved.needed[2] else None


def _differentiate_forward(saved: Saved, dy: Tensor) -> Tensors:
    (x, w, _), window = saved.tensors, saved.arguments[0]
    dx = _dgrad(dy, w, x, window, saved) if saved.needed[0] else None
    dw = _wgrad(x, dy, w, window, saved) if saved.needed[1] else None
    return dx, dw, _bias_gradient(saved, dy)


def _differentiate_transposed(saved: Saved, dy: Tensor) -> Tensors:
    (x, w, _), window = saved.tensors, saved.arguments[0]
    dx = _fprop(dy, w, window, saved) if saved.needed[0] else None
    dw = _wgrad(dy, x, w, window, saved) if saved.needed[1] else None
    return dx, dw, _bias_gradient(saved, dy)


def _differentiate_dgrad(saved: Saved, x: Tensor) -> Tensors:
    (dy, w), window = saved.tensors, saved.arguments[1]
    ddy = _fprop(x, w, window, saved) if saved.needed[0] else None
    return ddy, _wgrad(x, dy, w, window, saved) if saved.needed[1] else None


def _differentiate_wgrad(saved: Saved, w: Tensor) -> Tensors:
    (x, dy), window = saved.tensors, saved.arguments[1]
    dx = _dgrad(dy, w, x, window, saved) if saved.needed[0] else None
    return dx, _fprop(x, w, window, saved) if saved.needed[1] else None


_FORWARD.gradient, _TRANSPOSED.gradient = _differentiate_forward, _differentiate_transposed
_DGRAD.gradient, _WGRAD.gradient = _differentiate_dgrad, _differentiate_wgrad


# ---- FlopCounterMode, by PyTorch's own formulas


@flop_counter.register_flop_formula(torch.ops.dnnbind.conv)
def _fprop_flops(x: Any, w: Any, *others: Any, out_shape: Any) -> int:
    return flop_counter.conv_flop_count(x, w, out_shape)


@flop_counter.register_flop_formula(
    [torch.ops.dnnbind.conv_transpose, torch.ops.dnnbind.conv_backward_data]
)
def _dgrad_flops(dy: Any, w: Any, *others: Any, out_shape: Any) -> int:
    return flop_counter.conv_flop_count(dy, w, out_shape, transposed=True)


@flop_counter.register_flop_formula(torch.ops.dnnbind.conv_backward_filter)
def _wgrad_flops(x: Any, dy: Any, w: Any, *others: Any, out_shape: Any) -> int:
    x, dy, w = ([shape[1], shape[0], *shape[2:]] for shape in (x, dy, w))
    return flop_counter.conv_flop_count(x, dy, w)
