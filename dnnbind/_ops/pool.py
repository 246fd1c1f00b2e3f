"""Pooling, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dnnbind._core.arguments import Shape, flag, integers, nested
from dnnbind._core.problems.pool import PoolGradientProblem, Pooling, PoolProblem, slides_over
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import FLOAT, Operation
from dnnbind._ops.checks import check_gradient, layout_spec
from dnnbind._ops.conv_arguments import Padding, PerAxis, check_ranks


def max_pool(
    x: Any,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the maximum of each window, in the layout of `x`. A window with a NaN gives NaN.

    Args:
        x: (N, C, ...) with one to three spatial axes; float16, bfloat16, float32 or float64.
        kernel_size: The window's size: an int, or one per axis.
        stride: An int, or one per axis. By default it is `kernel_size`.
        padding: As for `conv2d`: an int, ``"valid"``, ``"same"``, or for each axis an int or a
            ``(before, after)`` pair. It is never the maximum. An int is at most half the dilated
            window, and each side of a pair is less than the whole.
        dilation: The distance between a window's taps: an int, or one per axis. A window whose
            taps all miss the input gives -inf.
        ceil_mode: Also take a last window that sticks out, unless it begins past the input's end.
        out: Any writable array, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.max_pool([[[1.0, 5.0, 2.0, 3.0, 4.0]]], 2, ceil_mode=True).tolist()
    [[[5.0, 3.0, 4.0]]]
    >>> db.max_pool([[[1.0, 5.0, 2.0, 3.0, 4.0]]], 2, stride=1, padding="same", dilation=2).tolist()
    [[[5.0, 2.0, 5.0, 4.0, 3.0]]]
    """
    window = _window(kernel_size, stride, padding, dilation, ceil_mode)
    return dispatch(_MAX, (x,), (window, None), (), out, stream)


def avg_pool(
    x: Any,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the mean of each window, by the rules of `max_pool`, without dilation.

    The padding holds zeros, which count only with `count_include_pad`; those of ``"same"`` too.
    What `ceil_mode` adds beyond the padding never counts.

    >>> db.avg_pool([[[2.0, 4.0, 6.0]]], 2, padding=1).tolist()
    [[[1.0, 5.0]]]
    """
    window = _window(kernel_size, stride, padding, 1, ceil_mode)
    arguments = window, flag("count_include_pad", count_include_pad)
    return dispatch(_AVG, (x,), arguments, (), out, stream)


def max_pool_backward(
    dy: Any,
    x: Any,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the gradient of `max_pool`, given its result's, in the layout of `dy`.

    The other arguments are those of the forward call. As in PyTorch, all of a window's gradient
    goes to its last NaN, or else to its first maximum, row by row. It is deterministic.

    >>> db.max_pool_backward([[[7.0, 8.0]]], [[[1.0, 5.0, 3.0, 3.0]]], 2).tolist()
    [[[0.0, 7.0, 8.0, 0.0]]]
    """
    window = _window(kernel_size, stride, padding, dilation, ceil_mode)
    return dispatch(_MAX_BACKWARD, (dy, x), (window,), (), out, stream)


def avg_pool_backward(
    dy: Any,
    x_shape: Sequence[int],
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the gradient of `avg_pool`, given its result's, in the layout of `dy`.

    The other arguments are those of the forward call. The result is deterministic.

    >>> db.avg_pool_backward([[[2.0, 4.0]]], (1, 1, 5), 2).tolist()
    [[[1.0, 1.0, 2.0, 2.0, 0.0]]]
    """
    window = _window(kernel_size, stride, padding, 1, ceil_mode)
    shape, counts = integers("x_shape", x_shape, 0), flag("count_include_pad", count_include_pad)
    return dispatch(_AVG_BACKWARD, (dy,), (shape, window, counts), (), out, stream)


def _window(
    kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> tuple[Any, ...]:
    """Return the arguments of `slides_over`."""
    return (
        kernel_size if type(kernel_size) is int else nested("kernel_size", kernel_size),
        stride if stride is None or type(stride) is int else nested("stride", stride),
        padding if type(padding) is int else nested("padding", padding),
        dilation if type(dilation) is int else nested("dilation", dilation),
        ceil_mode is not False and flag("ceil_mode", ceil_mode),
    )


def _pooling(suffix: str, shape: Shape, window: Any, counts_padding: bool | None) -> Pooling:
    """`counts_padding` is ``None`` for a maximum."""
    is_max = counts_padding is None
    check_ranks(f"{'max' if is_max else 'avg'}_pool{suffix}", {"x": shape})
    return Pooling(is_max, slides_over(shape[2:], *window), bool(counts_padding))


def _describe(x: Spec, window: Any, counts_padding: bool | None) -> PoolProblem:
    pooling = _pooling("", x.shape, window, counts_padding)
    return PoolProblem(x, layout_spec(x.shape[:2] + pooling.output_size, x), pooling)


def _describe_gradient(
    dy: Spec, shape: Shape, window: Any, counts_padding: bool | None, x: Spec | None = None
) -> PoolGradientProblem:
    pooling = _pooling("_backward", shape, window, counts_padding)
    check_gradient(dy, shape[:2] + pooling.output_size, f"pooling x of {shape} gives")
    return PoolGradientProblem(dy, x, layout_spec(shape, dy), pooling)


def _describe_max_gradient(dy: Spec, x: Spec, window: Any) -> PoolGradientProblem:
    return _describe_gradient(dy, x.shape, window, None, x)


_MAX, _AVG = (Operation(name, _describe, {"x": FLOAT}) for name in ("max_pool", "avg_pool"))
_MAX_BACKWARD = Operation("max_pool_backward", _describe_max_gradient, {"dy": FLOAT, "x": FLOAT})
_AVG_BACKWARD = Operation("avg_pool_backward", _describe_gradient, {"dy": FLOAT})
