"""The gradients of a convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dnnbind._core.arguments import Shape, integers, real
from dnnbind._core.geometry import Conv2dParam, Window
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import FLOAT, Operation
from dnnbind._ops.checks import check_gradient, layout_spec
from dnnbind._ops.conv import ONE, ZERO, window_fields
from dnnbind._ops.conv_arguments import Padding, PerAxis, check_ranks


def conv_backward_data(
    dy: Any,
    w: Any,
    x_shape: Sequence[int],
    param: Conv2dParam | None = None,
    *,
    stride: PerAxis = ONE,
    padding: Padding = ZERO,
    dilation: PerAxis = ONE,
    groups: int = 1,
    flip: bool = False,
    beta: float = 0,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the gradient of a convolution's input, plus ``beta * out``, in the layout of `dy`.

    `dy` is the gradient of the result, with one to three spatial axes. The other arguments are
    those of the forward call; see `conv2d`. With ``beta=0`` the old content of `out` is ignored,
    NaN included; another `beta` needs an `out`.

    >>> db.conv_backward_data([[[1.0, 2.0]]], [[[1.0, 10.0]]], (1, 1, 3)).tolist()
    [[[1.0, 12.0, 20.0]]]
    """
    window = window_fields(param, stride, padding, dilation, groups, flip)
    beta, shape = real("beta", beta), integers("x_shape", x_shape, 0)
    return dispatch(
        _DGRAD, (dy, w), (shape, window, beta != 0), (beta,) if beta else (), out, stream
    )


def conv_backward_filter(
    x: Any,
    dy: Any,
    w_shape: Sequence[int],
    param: Conv2dParam | None = None,
    *,
    stride: PerAxis = ONE,
    padding: Padding = ZERO,
    dilation: PerAxis = ONE,
    groups: int = 1,
    flip: bool = False,
    beta: float = 0,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the gradient of a convolution's filter, plus ``beta * out``, in the layout of `x`.

    The arguments are as for `conv_backward_data`. On a GPU the last bits may differ from run to
    run, except under ``options(deterministic=True)``.

    >>> db.conv_backward_filter([[[1.0, 2.0, 3.0]]], [[[1.0, 10.0]]], (1, 1, 2)).tolist()
    [[[21.0, 32.0]]]
    """
    window = window_fields(param, stride, padding, dilation, groups, flip)
    beta, shape = real("beta", beta), integers("w_shape", w_shape, 0)
    return dispatch(
        _WGRAD, (x, dy), (shape, window, beta != 0), (beta,) if beta else (), out, stream
    )


def _describe_dgrad(dy: Spec, w: Spec, shape: Shape, *rest: Any) -> ConvProblem:
    check_ranks("conv_backward_data", {"dy": dy.shape, "w": w.shape, "x": shape})
    return _gradient(Direction.DATA, layout_spec(shape, dy), w, dy, *rest)


def _describe_wgrad(x: Spec, dy: Spec, shape: Shape, *rest: Any) -> ConvProblem:
    check_ranks("conv_backward_filter", {"x": x.shape, "dy": dy.shape, "w": shape})
    return _gradient(Direction.FILTER, x, layout_spec(shape, x), dy, *rest)


def _gradient(
    direction: Direction, x: Spec, w: Spec, dy: Spec, window: tuple[Any, ...], has_beta: bool
) -> ConvProblem:
    geometry = Window(*window).over(x.shape, w.shape)
    source = f"convolving x of {x.shape} with w of {w.shape} gives"
    check_gradient(dy, geometry.output_shape(x.shape, w.shape), source)
    return ConvProblem(direction, x, w, dy, geometry, has_beta=has_beta, is_gradient=True)


_BETA = {"beta": float}
_DGRAD = Operation("conv_backward_data", _describe_dgrad, {"dy": FLOAT, "w": FLOAT}, scalars=_BETA)
_WGRAD = Operation(
    "conv_backward_filter", _describe_wgrad, {"x": FLOAT, "dy": FLOAT}, scalars=_BETA
)
