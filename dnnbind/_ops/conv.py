"""Convolutions."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from dnnbind._core.arguments import flag, integer, nested
from dnnbind._core.device import DeviceLike
from dnnbind._core.dtypes import as_dtype, convert
from dnnbind._core.elementwise.activations import Activation, as_activation
from dnnbind._core.geometry import Conv2dParam, Window
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import BIAS, FLOAT, Operation
from dnnbind._ops.checks import layout_spec
from dnnbind._ops.conv_arguments import Padding, PerAxis, check_ranks
from dnnbind._tensor.tensor import Tensor


class _Default(int):
    """A default that can be told from the same number, passed on purpose."""


ZERO, ONE = _Default(0), _Default(1)


def conv2d(
    x: Any,
    w: Any,
    param: Conv2dParam | None = None,
    *,
    stride: PerAxis = ONE,
    padding: Padding = ZERO,
    dilation: PerAxis = ONE,
    groups: int = 1,
    flip: bool = False,
    bias: Any = None,
    residual: Any = None,
    activation: Activation | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``activation(conv(x, w) + bias + residual)``, in the memory order of `x`.

    On a GPU the work is queued and the call returns. Operands are read in place, with any strides.
    They share one dtype: float16, bfloat16, float32 or float64.

    Args:
        x: The input, (N, C, H, W) in either layout.
        w: The filter, (K, C / groups, R, S).
        param: Stride, padding and dilation in one, instead of those three keywords.
        stride: An int, or one per axis.
        padding: Zeros around the input. An int; per axis an int or a (before, after) pair;
            ``"valid"``; or ``"same"``, for ceil(input / stride) outputs with odd padding last.
        dilation: An int, or one per axis.
        groups: Into how many independent groups the channels are cut.
        flip: Mirror the filter, for a true convolution instead of a cross-correlation.
        bias: (K,). It may be float32 for half data.
        residual: Of the result's shape.
        activation: Any that `activation` takes. A fused ReLU may turn NaN into 0.
        out: Any writable array, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.conv2d([[[[1.0, 2.0, 3.0]]]], [[[[1.0, 10.0]]]]).tolist()
    [[[[21.0, 32.0]]]]
    """
    window = window_fields(param, stride, padding, dilation, groups, flip)
    activation = None if activation is None else as_activation("activation", activation)
    return dispatch(_CONV2D, (x, w, bias, residual), (window, activation), (), out, stream)


def conv1d(
    x: Any,
    w: Any,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    bias: Any = None,
    residual: Any = None,
    activation: Activation | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Like `conv2d`, for `x` of (N, C, W) and `w` of (K, C / groups, S).

    >>> db.conv1d([[[1.0, 2.0, 3.0]]], [[[1.0, 10.0]]], padding=[(0, 1)]).tolist()
    [[[21.0, 32.0, 3.0]]]
    """
    window = window_fields(None, stride, padding, dilation, groups, flip)
    activation = None if activation is None else as_activation("activation", activation)
    return dispatch(_CONV1D, (x, w, bias, residual), (window, activation), (), out, stream)


def conv3d(
    x: Any,
    w: Any,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    bias: Any = None,
    residual: Any = None,
    activation: Activation | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Like `conv2d`, for `x` of (N, C, D, H, W) and `w` of (K, C / groups, T, R, S)."""
    window = window_fields(None, stride, padding, dilation, groups, flip)
    activation = None if activation is None else as_activation("activation", activation)
    return dispatch(_CONV3D, (x, w, bias, residual), (window, activation), (), out, stream)


def conv_transpose(
    x: Any,
    w: Any,
    param: Conv2dParam | None = None,
    *,
    stride: PerAxis = ONE,
    padding: Padding = ZERO,
    output_padding: PerAxis = 0,
    dilation: PerAxis = ONE,
    groups: int = 1,
    flip: bool = False,
    bias: Any = None,
    activation: Activation | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the transposed convolution: each input adds its multiple of the filter to the result.

    `x` is (N, C, ...) with one to three spatial axes, and `w` is (C, K / groups, ...). Along each
    axis the result has ``(size - 1) * stride + (taps - 1) * dilation + 1`` elements. `padding`
    crops both ends, and cannot be ``"same"``. `output_padding` extends the far end, by less
    than the stride or the dilation. The other arguments are those of `conv2d`.

    >>> db.conv_transpose([[[1.0, 2.0]]], [[[1.0, 10.0]]], stride=2).tolist()
    [[[1.0, 10.0, 2.0, 20.0]]]
    """
    window = window_fields(param, stride, padding, dilation, groups, flip)
    activation = None if activation is None else as_activation("activation", activation)
    arguments = window, nested("output_padding", output_padding), activation
    return dispatch(_TRANSPOSE, (x, w, bias), arguments, (), out, stream)


def laplacian_filter(
    channels: int = 3,
    *,
    dtype: Any = "float32",
    device: DeviceLike | None = None,
    stream: Any = None,
) -> Tensor:
    """Return the (channels, channels, 3, 3) filter that gives every channel the edges of all.

    Its layout is channels last, like an image's.

    >>> db.laplacian_filter(1).tolist()
    [[[[1.0, 1.0, 1.0], [1.0, -8.0, 1.0], [1.0, 1.0, 1.0]]]]
    """
    channels, element = integer("channels", channels, 1), as_dtype(dtype)
    if element.kind in "bu":
        raise TypeError(f"the filter holds -8, which {element} cannot")
    taps = np.ones((channels, 3, 3, channels))
    taps[:, 1, 1] = -8
    return Tensor.from_nhwc(convert(taps, element), device=device, stream=stream)


def window_fields(
    param: Any, stride: Any, padding: Any, dilation: Any, groups: Any, flip: Any
) -> tuple[Any, ...]:
    """Return the fields of a `Window`. Types are checked here, as 1.0 would hit 1's cached plan."""
    if param is not None:
        if not isinstance(param, Conv2dParam):
            raise TypeError(
                f"param must be a Conv2dParam, not {type(param).__name__}; "
                "pass the other arguments by keyword"
            )
        if not (stride is ONE and padding is ZERO and dilation is ONE):
            raise TypeError("pass either param, or stride, padding and dilation; not both")
        stride, padding = (param.u, param.v), (param.pad_h, param.pad_w)
        dilation = (param.dilation_h, param.dilation_w)
    return (
        stride if stride is ONE or type(stride) is int else nested("stride", stride),
        padding if type(padding) is int or padding is ZERO else nested("padding", padding),
        dilation if dilation is ONE or type(dilation) is int else nested("dilation", dilation),
        groups if type(groups) is int else integer("groups", groups),
        flip is not False and flag("flip", flip),
    )


def _describe(
    rank: int,
    x: Spec,
    w: Spec,
    bias: Spec | None,
    residual: Spec | None,
    window: tuple[Any, ...],
    activation: Activation | None,
) -> ConvProblem:
    check_ranks(f"conv{rank}d", {"x": x.shape, "w": w.shape}, rank)
    geometry = Window(*window).over(x.shape, w.shape)
    y = layout_spec(geometry.output_shape(x.shape, w.shape), x)
    if residual and residual.shape != y.shape:
        raise ValueError(f"residual must have the result's shape {y.shape}, not {residual.shape}")
    _check_bias(bias, y)
    return ConvProblem(Direction.FORWARD, x, w, y, geometry, bias, residual, activation)


def _describe_transpose(
    x: Spec,
    w: Spec,
    bias: Spec | None,
    window: tuple[Any, ...],
    output_padding: Any,
    activation: Activation | None,
) -> ConvProblem:
    check_ranks("conv_transpose", {"x": x.shape, "w": w.shape})
    shape, geometry = Window(*window).transposed(x.shape, w.shape, output_padding)
    _check_bias(bias, result := layout_spec(shape, x))
    return ConvProblem(Direction.DATA, result, w, x, geometry, bias, activation=activation)


def _check_bias(bias: Spec | None, result: Spec) -> None:
    if bias and bias.shape != result.shape[1:2]:
        raise ValueError(
            f"bias must have shape {result.shape[1:2]}, one per filter, not {bias.shape}"
        )


_OPERANDS = {"x": FLOAT, "w": FLOAT, "bias": BIAS}
_CONV1D, _CONV2D, _CONV3D = (
    Operation(
        f"conv{rank}d",
        functools.partial(_describe, rank),
        _OPERANDS | {"residual": FLOAT},
        optional=("bias", "residual"),
    )
    for rank in (1, 2, 3)
)
_TRANSPOSE = Operation("conv_transpose", _describe_transpose, _OPERANDS, optional=("bias",))
