"""Pooling. A *window* is two each of kernel sizes, strides, paddings and dilations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

import dnnbind as db
from dnnbind.integrations.torch._arguments import Ints, Window, is_for_pytorch, per_axis
from dnnbind.integrations.torch._memory import empty, is_channels_last
from dnnbind.integrations.torch._operator import Operator, second_order


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Like `torch.nn.functional.max_pool2d`, by the rules of `conv2d`. PyTorch finds indices."""
    arguments: Any = kernel_size, stride, padding, dilation, ceil_mode, return_indices
    if is_for_pytorch(input) or return_indices:
        return functional.max_pool2d(input, *arguments)
    return _batched(_MAX, input, _window(kernel_size, stride, padding, dilation), bool(ceil_mode))


def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Like `torch.nn.functional.avg_pool2d`, by the rules of `conv2d`. PyTorch takes a divisor."""
    rest = padding, ceil_mode, count_include_pad, divisor_override
    arguments: Any = kernel_size, kernel_size if stride is None else stride, *rest
    if is_for_pytorch(input) or divisor_override is not None:
        return functional.avg_pool2d(input, *arguments)
    window = _window(kernel_size, stride, padding, 1)
    return _batched(_AVERAGE, input, window, bool(ceil_mode), bool(count_include_pad))


def _window(kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    kernel = per_axis("kernel_size", kernel_size, 2, 1)
    is_default = stride is None or (isinstance(stride, (tuple, list)) and not stride)
    strides = kernel if is_default else per_axis("stride", stride, 2, 1)
    pads, dilations = per_axis("padding", padding, 2, 0), per_axis("dilation", dilation, 2, 1)
    return kernel + strides + pads + dilations


def _batched(operator: Operator, x: Tensor, *arguments: Any) -> Any:
    if x.ndim not in (3, 4):
        raise ValueError(f"input must be (N, C, H, W) or (C, H, W), not {tuple(x.shape)}")
    if x.ndim == 3:
        return operator((x.contiguous()[None],), arguments)[0]
    return operator((x,), arguments)


def _empty_result(x: Tensor, window: Window, ceil_mode: bool, *others: Any) -> list[Tensor]:
    sizes = []
    for axis, size in enumerate(x.shape[2:]):
        kernel, stride, padding, dilation = window[axis::2]
        if padding > kernel // 2:
            raise ValueError(f"padding {padding} is more than half of kernel_size {kernel}")
        room = size + 2 * padding - dilation * (kernel - 1) - 1
        count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
        # A last window must not begin past the input.
        sizes.append(count - 1 if ceil_mode and (count - 1) * stride >= size + padding else count)
        if sizes[-1] < 1:
            raise ValueError(f"kernel_size {kernel} spans more than input {tuple(x.shape)}")
    return _empty_like(x, (*x.shape[:2], *sizes))


def _empty_like(x: Tensor, shape: Sequence[int], *others: Any) -> list[Tensor]:
    return [empty(shape, x, is_channels_last(x))]


def _keywords(window: Window, ceil_mode: bool, count_include_pad: bool | None = None) -> Any:
    keywords = {"kernel_size": window[:2], "stride": window[2:4], "padding": window[4:6]}
    if count_include_pad is None:
        return keywords | {"dilation": window[6:], "ceil_mode": ceil_mode}
    return keywords | {"count_include_pad": count_include_pad, "ceil_mode": ceil_mode}


_WINDOW = "SymInt[] window, bool ceil_mode"
_MAX = Operator(
    f"max_pool(Tensor input, {_WINDOW})",
    _empty_result,
    lambda run, x, *settings: run(db.max_pool, x, **_keywords(*settings)),
)
_MAX_BACKWARD = Operator(
    f"max_pool_backward(Tensor dy, Tensor input, {_WINDOW})",
    lambda dy, x, *settings: _empty_like(x, x.shape),
    lambda run, dy, x, *settings: run(db.max_pool_backward, dy, x, **_keywords(*settings)),
)
_MAX.gradient = lambda saved, dy: [
    _MAX_BACKWARD((dy, *saved.tensors), saved.arguments, saved.options)
]
_MAX_BACKWARD.gradient = second_order(
    lambda x, *settings: functional.max_pool2d(x, **_keywords(*settings))
)

_AVERAGE = Operator(
    f"avg_pool(Tensor input, {_WINDOW}, bool count_include_pad)",
    _empty_result,
    lambda run, x, *settings: run(db.avg_pool, x, **_keywords(*settings)),
    is_linear=True,
)
_AVERAGE_BACKWARD = Operator(
    f"avg_pool_backward(Tensor dy, SymInt[] shape, {_WINDOW}, bool count_include_pad)",
    _empty_like,
    lambda run, dy, shape, *settings: run(db.avg_pool_backward, dy, shape, **_keywords(*settings)),
    is_linear=True,
)
_AVERAGE.gradient = lambda saved, dy: [
    _AVERAGE_BACKWARD((dy,), (saved.shape, *saved.arguments), saved.options)
]
_AVERAGE_BACKWARD.gradient = lambda saved, x: [_AVERAGE((x,), saved.arguments[1:], saved.options)]
