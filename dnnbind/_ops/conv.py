"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnbind._core.arguments import choice, flag, integer
from dnnbind._core.conv import ACTIVATIONS, Conv2dParam, ConvProblem, resolve_geometry
from dnnbind._core.device import DeviceLike
from dnnbind._core.dtypes import as_dtype, convert
from dnnbind._core.spec import Spec, packed_spec
from dnnbind._ops.checks import check_floats
from dnnbind._ops.dispatch import dispatch
from dnnbind._tensor.tensor import Tensor

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


class _Default(int):
    """A default that can be told from the same number, passed on purpose."""


_ZERO, _ONE = _Default(0), _Default(1)
_PLAIN = frozenset((int, _Default))
_AXES = {1: "(N, C, W)", 2: "(N, C, H, W)", 3: "(N, C, D, H, W)"}


def conv2d(
    x: Any,
    w: Any,
    param: Conv2dParam | None = None,
    *,
    stride: PerAxis = _ONE,
    padding: Padding = _ZERO,
    dilation: PerAxis = _ONE,
    groups: int = 1,
    flip: bool = False,
    bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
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
            ``"valid"``; or ``"same"``, for ceil(input / stride) outputs with an odd cell last.
        dilation: An int, or one per axis.
        groups: Into how many independent groups the channels are cut.
        flip: Mirror the filter, for a true convolution instead of a cross-correlation.
        bias: (K,). It may be float32 for half data.
        residual: Of the result's shape.
        activation: ``"relu"``, ``"relu6"``, ``"leaky_relu"`` (slope 0.01), ``"sigmoid"``,
            ``"tanh"``, ``"silu"`` or ``"gelu"``. A fused ReLU may turn NaN into 0.
        out: Any writable array, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.conv2d([[[[1.0, 2.0, 3.0]]]], [[[[1.0, 10.0]]]]).tolist()
    [[[[21.0, 32.0]]]]
    """
    if param is not None:
        if not isinstance(param, Conv2dParam):
            raise TypeError(
                f"param must be a Conv2dParam, not {type(param).__name__}; pass bias by keyword"
            )
        if not (stride is _ONE and padding is _ZERO and dilation is _ONE):
            raise TypeError("pass either param, or stride, padding and dilation; not both")
        stride, padding = (param.u, param.v), (param.pad_h, param.pad_w)
        dilation = (param.dilation_h, param.dilation_w)
    arguments = _hashable(2, stride, padding, dilation, groups, flip, activation)
    return dispatch(_describe, _operands(x, w, bias, residual), arguments, out, stream)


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
    activation: str | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Like `conv2d`, for `x` of (N, C, W) and `w` of (K, C / groups, S).

    >>> db.conv1d([[[1.0, 2.0, 3.0]]], [[[1.0, 10.0]]], padding=[(0, 1)]).tolist()
    [[[21.0, 32.0, 3.0]]]
    """
    arguments = _hashable(1, stride, padding, dilation, groups, flip, activation)
    return dispatch(_describe, _operands(x, w, bias, residual), arguments, out, stream)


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
    activation: str | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Like `conv2d`, for `x` of (N, C, D, H, W) and `w` of (K, C / groups, T, R, S)."""
    arguments = _hashable(3, stride, padding, dilation, groups, flip, activation)
    return dispatch(_describe, _operands(x, w, bias, residual), arguments, out, stream)


def laplacian_filter(
    channels: int = 3,
    *,
    dtype: Any = "float32",
    device: DeviceLike | None = None,
    stream: Any = None,
) -> Tensor:
    """Return the (channels, channels, 3, 3) filter that gives every channel the edges of all.

    It lies channels last, as images do.

    >>> db.laplacian_filter(1).tolist()
    [[[[1.0, 1.0, 1.0], [1.0, -8.0, 1.0], [1.0, 1.0, 1.0]]]]
    """
    channels, element = integer("channels", channels, 1), as_dtype(dtype)
    if element.kind in "bu":
        raise TypeError(f"the filter holds -8, which {element} cannot")
    taps = np.ones((channels, 3, 3, channels))
    taps[:, 1, 1] = -8
    return Tensor.from_nhwc(convert(taps, element), device=device, stream=stream)


def _operands(x: Any, w: Any, bias: Any, residual: Any) -> dict[str, Any]:
    operands = {"x": x, "w": w}
    if bias is not None:
        operands["bias"] = bias
    if residual is not None:
        operands["residual"] = residual
    return operands


def _hashable(
    rank: int, stride: Any, padding: Any, dilation: Any, groups: Any, flip: Any, activation: Any
) -> tuple[Any, ...]:
    """Return the arguments as a cache key. Types are checked here, as 1.0 would hit 1's entry."""
    return (
        rank,
        stride if type(stride) in _PLAIN else _nested("stride", stride),
        padding if type(padding) in _PLAIN else _nested("padding", padding),
        dilation if type(dilation) in _PLAIN else _nested("dilation", dilation),
        groups if type(groups) is int else integer("groups", groups),
        flip is not False and flag("flip", flip),
        None if activation is None else choice("activation", activation, ACTIVATIONS),
    )


def _nested(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim):
        return tuple([each if type(each) is int else _nested(name, each) for each in value])
    return value if isinstance(value, str) else integer(name, value)


def _describe(specs: dict[str, Spec], arguments: tuple[Any, ...]) -> ConvProblem:
    rank, stride, padding, dilation, groups, flip, activation = arguments
    x, w, bias, residual = specs["x"], specs["w"], specs.get("bias"), specs.get("residual")
    for name, spec in (("x", x), ("w", w)):
        if len(spec.shape) != rank + 2:
            raise ValueError(
                f"conv{rank}d takes {name} with {rank + 2} axes, as in {_AXES[rank]}, "
                f"not shape {spec.shape}"
            )
    check_floats(f"conv{rank}d", specs)
    geometry = resolve_geometry(
        x.shape,
        w.shape,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        flip=flip,
    )
    shape = (x.shape[0], w.shape[0], *geometry.output_size(x.shape[2:], w.shape[2:]))
    if bias and bias.shape != shape[1:2]:
        raise ValueError(f"bias must have shape {shape[1:2]}, one per filter, not {bias.shape}")
    if residual and residual.shape != shape:
        raise ValueError(f"residual must have the result's shape {shape}, not {residual.shape}")
    result = packed_spec(shape, x.dtype, x.device, x.channels_last)
    return ConvProblem(x, w, bias, residual, result, geometry, activation)
