"""dnnbind's convolution in PyTorch: with autograd, autocast and ``torch.compile``.

The work goes to PyTorch's current stream, and the memory comes from its allocator.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

import dnnbind as db

__all__ = ["Conv2d", "allocator", "conv2d"]

_INTEGERS = (int, numbers.Integral, torch.SymInt)

# The sets of options that forward passes have run under. A backward pass runs on another thread,
# perhaps inside compiled code, so it gets its place in this list as a tensor: the *token*.
_settings: list[dict[str, Any]] = []
_settings_lock = threading.Lock()


def allocator(nbytes: int, device_index: int, stream_ptr: int) -> tuple[int, torch.Tensor]:
    """Take GPU memory from PyTorch's allocator. For ``options(allocator=allocator)``."""
    scope: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if stream_ptr != torch._C._cuda_getCurrentRawStream(device_index):
        scope = torch.cuda.stream(
            torch.cuda.ExternalStream(stream_ptr, device_index)  # type: ignore[no-untyped-call]
            if stream_ptr
            else torch.cuda.default_stream(device_index)
        )
    with scope:
        block = torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", device_index))
    return block.data_ptr(), block


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> torch.Tensor:
    """Like `torch.nn.functional.conv2d`, on the tensors' own device.

    dnnbind's options apply, and the backward pass reuses those of the forward pass. So float32 is
    not TF32 unless ``tf32=True``, whatever PyTorch's flags say. Either library's ``deterministic``
    setting is obeyed. Gradients of any order work; forward mode and ``torch.func.grad`` raise.

    >>> x = torch.tensor([[[[1.0, 2.0, 3.0]]]], requires_grad=True)
    >>> conv2d(x, torch.tensor([[[[1.0, 10.0]]]])).sum().backward()
    >>> x.grad.tolist()
    [[[[1.0, 11.0, 10.0]]]]
    """
    for name, operand in (("input", input), ("weight", weight), ("bias", bias)):
        if not isinstance(operand, torch.Tensor) and (name != "bias" or operand is not None):
            raise TypeError(
                f"{name} must be a torch.Tensor, not {type(operand).__module__}."
                f"{type(operand).__name__}; dnnbind.conv2d takes any array"
            )
    if input.ndim == 3:
        return conv2d(input[None], weight, bias, stride, padding, dilation, groups)[0]
    if input.ndim != 4 or weight.ndim != 4:
        raise ValueError(
            "conv2d takes input as (N, C, H, W) or (C, H, W) and weight as (K, C / groups, R, S), "
            f"not shapes {tuple(input.shape)} and {tuple(weight.shape)}"
        )
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != input.device:
            raise ValueError(f"{name} is on {tensor.device}, but input is on {input.device}")
    if not isinstance(groups, _INTEGERS):
        raise TypeError(f"groups must be an integer, not {groups!r}")
    kind = input.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        input, weight = _autocast(input, kind), _autocast(weight, kind)
        bias = None if bias is None else _autocast(bias, kind)
    if _is_channels_last(weight):  # the result then is too, as PyTorch's would be
        input = _in_format(input, True)
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    window = [*strides, *_pads(padding, weight, strides, dilations), *dilations, groups]
    result: torch.Tensor = _forward(input, weight, bias, window, None)[0]
    return result


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d` on `conv2d`. Its arguments and its state are the same."""

    def _conv_forward(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            pixels = self._reversed_padding_repeated_twice
            input, padding = torch.nn.functional.pad(input, pixels, self.padding_mode), (0, 0)
        return conv2d(input, weight, bias, self.stride, padding, self.dilation, self.groups)


# Arguments. A *window* is 2 strides, 2 (before, after) pairs of padding, 2 dilations and groups.


def _autocast(tensor: torch.Tensor, kind: str) -> torch.Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if eligible else tensor


def _pair(name: str, value: Any, minimum: int) -> list[int]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if not all(isinstance(each, _INTEGERS) for each in values):
        raise TypeError(f"{name} must be one or two integers, not {value!r}")
    if len(values) not in (1, 2) or min(values) < minimum:
        raise ValueError(f"{name} must be one or two integers of {minimum} or more, not {value}")
    return [values[0], values[-1]]


def _pads(
    padding: Any, weight: torch.Tensor, strides: list[int], dilations: list[int]
) -> list[int]:
    if not isinstance(padding, str) or padding == "valid":
        rows, columns = _pair("padding", 0 if padding == "valid" else padding, 0)
        return [rows, rows, columns, columns]
    if padding != "same" or strides != [1, 1]:
        raise ValueError(f"padding must be cells, 'valid', or 'same' at stride 1, not {padding!r}")
    rows, columns = (dilations[axis] * (weight.shape[2 + axis] - 1) for axis in range(2))
    return [rows // 2, rows - rows // 2, columns // 2, columns - columns // 2]


def _keywords(window: list[int]) -> dict[str, Any]:
    padding = window[2:4], window[4:6]
    return {"stride": window[:2], "padding": padding, "dilation": window[6:8], "groups": window[8]}


def _is_channels_last(tensor: torch.Tensor) -> bool:
    if 0 < tensor.stride(1) < tensor.stride(2):  # noqa: SIM103 - decides a symbolic condition
        return True
    return False


def _format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _in_format(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    if _is_channels_last(tensor) == channels_last:
        return tensor
    return tensor.to(memory_format=_format(channels_last))


def _empty(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    layout = _format(_is_channels_last(like))
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _empty_result(x: torch.Tensor, w: torch.Tensor, window: list[int]) -> torch.Tensor:
    shape = [x.shape[0], w.shape[0]]
    for axis in range(2):
        padded = x.shape[2 + axis] + window[2 + 2 * axis] + window[3 + 2 * axis]
        room = padded - window[6 + axis] * (w.shape[2 + axis] - 1) - 1
        if room < 0:
            raise ValueError(f"weight {tuple(w.shape)} spans more than padded {tuple(x.shape)}")
        shape.append(room // window[axis] + 1)
    return _empty(shape, x)


# Options


def _note_options() -> int:
    """Return the place in `_settings` of the options that are in force."""
    with db.options(device="cpu", stream=None) as settings:  # GPU tensors bring their own of both
        settings["allocator"] = settings["allocator"] or allocator
    if settings["stream"] is not None:
        raise db.NotSupportedError(
            "dnnbind.capture would miss PyTorch's part of the work; use torch.cuda.graph"
        )
    if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        settings["deterministic"] = True
    with _settings_lock:
        if settings not in _settings:
            _settings.append(settings)
        return _settings.index(settings)


def _noted(place: int) -> contextlib.AbstractContextManager[object]:
    """Return the scope of those options, for an operator to run in."""
    # A custom operator would drop the tangents without a word.
    if forward_ad._current_level >= 0:
        raise NotImplementedError("dnnbind's conv2d has no forward-mode autograd")
    return db.options(**_settings[place])


# Operators. Each is linear in both of its tensors, so its gradients are the other two.

# The token is on the CPU, so torch.compile must leave them out of its CUDA graphs.
_operator = functools.partial(
    torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)


@_operator("dnnbind::conv2d")
def _forward(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    window: list[int],
    token: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    place, y = _note_options() if token is None else int(token), _empty_result(x, w, window)
    with _noted(place):
        db.conv2d(x, w, bias=bias, out=y, **_keywords(window))
    return y, torch.full((), place, device="cpu")


@_operator("dnnbind::conv2d_backward_data")
def _data(
    dy: torch.Tensor, w: torch.Tensor, shape: list[int], window: list[int], token: torch.Tensor
) -> torch.Tensor:
    dx = _empty(shape, dy)
    with _noted(int(token)):
        db.conv_backward_data(dy, w, shape, out=dx, **_keywords(window))
    return dx


@_operator("dnnbind::conv2d_backward_filter")
def _filter(
    x: torch.Tensor, dy: torch.Tensor, shape: list[int], window: list[int], token: torch.Tensor
) -> torch.Tensor:
    dw = _empty(shape, x)
    with _noted(int(token)):
        db.conv_backward_filter(x, dy, shape, out=dw, **_keywords(window))
    return dw


@_forward.register_fake
def _fake_forward(x: Any, w: Any, bias: Any, window: list[int], token: Any) -> tuple[Any, Any]:
    return _empty_result(x, w, window), torch.empty((), dtype=torch.int64, device="cpu")


def _fake_gradient(first: Any, second: Any, shape: list[int], window: Any, token: Any) -> Any:
    return _empty(shape, first)


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    # A saved tensor might be recomputed, under other options.
    ctx.window, ctx.token = inputs[3], output[1]
    ctx.save_for_backward(*inputs[:2])


def _save_gradient(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.window, ctx.token = inputs[3:]
    ctx.save_for_backward(*inputs[:2])


def _differentiate_forward(ctx: Any, dy: torch.Tensor, _: Any) -> tuple[Any, ...]:
    (x, w), token, needed = ctx.saved_tensors, ctx.token, ctx.needs_input_grad
    dy = _in_format(dy, _is_channels_last(x))
    dx = _data(dy, w, list(x.shape), ctx.window, token) if needed[0] else None
    dw = _filter(x, dy, list(w.shape), ctx.window, token) if needed[1] else None
    return dx, dw, dy.sum((0, 2, 3)) if needed[2] else None, None, None


def _differentiate_data(ctx: Any, x: torch.Tensor) -> tuple[Any, ...]:
    (dy, w), token, needed = ctx.saved_tensors, ctx.token, ctx.needs_input_grad
    ddy = _forward(x, w, None, ctx.window, token)[0] if needed[0] else None
    dw = _filter(x, dy, list(w.shape), ctx.window, token) if needed[1] else None
    return ddy, dw, None, None, None


def _differentiate_filter(ctx: Any, w: torch.Tensor) -> tuple[Any, ...]:
    (x, dy), token, needed = ctx.saved_tensors, ctx.token, ctx.needs_input_grad
    dx = _data(dy, w, list(x.shape), ctx.window, token) if needed[0] else None
    ddy = _forward(x, w, None, ctx.window, token)[0] if needed[1] else None
    return dx, ddy, None, None, None


_data.register_fake(_fake_gradient)
_filter.register_fake(_fake_gradient)
_forward.register_autograd(_differentiate_forward, setup_context=_save_forward)
_data.register_autograd(_differentiate_data, setup_context=_save_gradient)
_filter.register_autograd(_differentiate_filter, setup_context=_save_gradient)
