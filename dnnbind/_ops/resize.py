"""Resizing and adaptive pooling, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dnnbind._core.arguments import Shape, choice, flag, integers, nested
from dnnbind._core.dtypes import FLOATS, DType, as_dtype
from dnnbind._core.geometry import integers_per_axis
from dnnbind._core.problems.resize import MODES, ResizeProblem, Sampling, sampling
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import ANY, FLOAT, Operation
from dnnbind._ops.checks import check_gradient, layout_spec
from dnnbind._ops.conv_arguments import PerAxis, check_ranks

#: The mode, `align_corners` and `antialias`.
_Method = tuple[str, bool, bool]

_AREA: _Method = "area", False, False
_DTYPES = (*FLOATS, "uint8")


def resize(
    x: Any,
    size: PerAxis,
    *,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return `x` at another spatial size, in its layout, as PyTorch's ``interpolate`` does.

    Args:
        x: (N, C, ...) with one to three spatial axes; a float type, or uint8.
        size: An int, or one per axis.
        mode: ``"nearest"``, ``"nearest-exact"``, ``"linear"``, ``"cubic"`` or ``"area"``.
        align_corners: Put the centres of the corner pixels on each other, instead of their edges.
        antialias: Widen the filter where the image shrinks, as Pillow does.
        dtype: The result's; by default that of `x`. uint8 is rounded once, and saturates.
        out: Any writable array, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.resize([[[0.0, 4.0]]], 4).tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    method = _method(mode, align_corners, antialias)
    arguments = "resize", nested("size", size), method, None if dtype is None else as_dtype(dtype)
    return dispatch(_RESIZE, (x,), arguments, (), out, stream)


def resize_backward(
    dy: Any,
    x_shape: Sequence[int],
    *,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the gradient of `resize`, given its result's, in the dtype and layout of `dy`.

    The other arguments are those of the forward call. The result is deterministic.

    >>> db.resize_backward([[[1.0, 2.0, 3.0, 4.0]]], (1, 1, 2), mode="nearest").tolist()
    [[[3.0, 7.0]]]
    """
    method = _method(mode, align_corners, antialias)
    arguments = "resize_backward", integers("x_shape", x_shape, 0), method
    return dispatch(_RESIZE_BACKWARD, (dy,), arguments, (), out, stream)


def adaptive_avg_pool(x: Any, size: PerAxis, *, out: Any = None, stream: Any = None) -> Any:
    """Return the means of `size` windows that cover `x`, in its layout, as in PyTorch.

    `x` is (N, C, ...) with one to three spatial axes, in a float type. Of `n` elements, window `i`
    covers those from ``floor(i * n / size)`` up to ``ceil((i + 1) * n / size)``.

    >>> db.adaptive_avg_pool([[[1.0, 3.0, 7.0]]], 2).tolist()
    [[[2.0, 5.0]]]
    """
    arguments = "adaptive_avg_pool", nested("size", size), _AREA, None
    return dispatch(_POOL, (x,), arguments, (), out, stream)


def adaptive_avg_pool_backward(
    dy: Any, x_shape: Sequence[int], *, out: Any = None, stream: Any = None
) -> Any:
    """Return the gradient of `adaptive_avg_pool`, given its result's, in the layout of `dy`.

    >>> db.adaptive_avg_pool_backward([[[2.0, 4.0]]], (1, 1, 3)).tolist()
    [[[1.0, 3.0, 2.0]]]
    """
    arguments = "adaptive_avg_pool_backward", integers("x_shape", x_shape, 0), _AREA
    return dispatch(_POOL_BACKWARD, (dy,), arguments, (), out, stream)


def _method(mode: Any, align_corners: Any, antialias: Any) -> _Method:
    mode = choice("mode", mode, MODES)
    align_corners, antialias = flag("align_corners", align_corners), flag("antialias", antialias)
    if (align_corners or antialias) and mode not in ("linear", "cubic"):
        name = "align_corners" if align_corners else "antialias"
        raise ValueError(f"{name} is for the modes 'linear' and 'cubic', not for {mode!r}")
    return mode, align_corners, antialias


def _describe(x: Spec, name: str, size: Any, method: _Method, dtype: DType | None) -> ResizeProblem:
    check_ranks(name, {"x": x.shape})
    dtype = x.dtype if dtype is None else dtype
    for role, each in (("x", x.dtype), ("dtype", dtype)):
        if each.name not in _DTYPES:
            raise TypeError(f"{role} is {each}, but {name} takes {', '.join(_DTYPES)}")
    shape = x.shape[:2] + integers_per_axis("size", size, len(x.shape) - 2, 0)
    samplings = _samplings(x.shape, shape, method)
    return ResizeProblem(x, layout_spec(shape, x, dtype), samplings, is_gradient=False)


def _describe_gradient(dy: Spec, name: str, shape: Shape, method: _Method) -> ResizeProblem:
    check_ranks(name, {"x_shape": shape, "dy": dy.shape})
    check_gradient(dy, shape[:2] + dy.shape[2:], f"x of {shape} gives")
    samplings = _samplings(shape, dy.shape, method)
    return ResizeProblem(dy, layout_spec(shape, dy), samplings, is_gradient=True)


def _samplings(x: Shape, y: Shape, method: _Method) -> tuple[Sampling, ...]:
    if 0 in x[2:] and 0 not in y[2:]:
        raise ValueError(f"x has the spatial size {x[2:]}, so nothing can fill the size {y[2:]}")
    return tuple(sampling(n, m, *method) for n, m in zip(x[2:], y[2:], strict=True))


_RESIZE = Operation("resize", _describe, {"x": ANY})
_POOL = Operation("adaptive_avg_pool", _describe, {"x": FLOAT})
_RESIZE_BACKWARD, _POOL_BACKWARD = (
    Operation(f"{name}_backward", _describe_gradient, {"dy": FLOAT})
    for name in ("resize", "adaptive_avg_pool")
)
