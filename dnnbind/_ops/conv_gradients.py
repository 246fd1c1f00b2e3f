"""The gradients of a convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dnnbind._core.arguments import integers, real
from dnnbind._core.geometry import Conv2dParam, Window
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import PLAN_ONLY, dispatch
from dnnbind._ops.checks import check_beta, check_floats, check_gradient, layout_spec
from dnnbind._ops.conv_arguments import ONE, ZERO, Padding, PerAxis, check_ranks, window_fields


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
    return _gradient(Direction.DATA, {"dy": dy, "w": w}, x_shape, window, beta, out, stream)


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
    return _gradient(Direction.FILTER, {"x": x, "dy": dy}, w_shape, window, beta, out, stream)


def _gradient(
    direction: Direction,
    operands: dict[str, Any],
    shape: Sequence[int],
    window: tuple[Any, ...],
    beta: float,
    out: Any,
    stream: Any,
) -> Any:
    # A plan may get its `out` when it is called.
    beta = real("beta", beta) if stream is PLAN_ONLY else check_beta(beta, out)
    arguments = direction, integers(f"{direction.target}_shape", shape, 0), window, bool(beta)
    return dispatch(_describe, operands, arguments, out, stream, (beta,) if beta else ())


def _describe(specs: dict[str, Spec], arguments: tuple[Any, ...]) -> ConvProblem:
    direction, shape, window, has_beta = arguments
    operation, target = f"conv_backward_{direction.name.lower()}", direction.target
    check_ranks(operation, {name: spec.shape for name, spec in specs.items()} | {target: shape})
    check_floats(operation, specs)
    tensors = specs | {target: layout_spec(shape, next(iter(specs.values())))}
    x, w, dy = tensors["x"], tensors["w"], tensors["dy"]
    geometry = Window(*window).over(x.shape, w.shape)
    source = f"convolving x of {x.shape} with w of {w.shape} gives"
    check_gradient(dy, geometry.output_shape(x.shape, w.shape), source)
    return ConvProblem(direction, x, w, dy, geometry, has_beta=has_beta, is_gradient=True)
