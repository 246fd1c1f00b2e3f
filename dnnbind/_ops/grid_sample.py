"""Sampling an image at the points of a grid."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import choice, flag
from dnnbind._core.problems.grid_sample import PADDING_MODES, TAPS, GridSampleProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import FLOAT, STATISTIC, Operation
from dnnbind._ops.checks import layout_spec
from dnnbind._ops.conv_arguments import check_ranks


def grid_sample(
    x: Any,
    grid: Any,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the values of `x` at the points of `grid`, in the layout of `x`, as PyTorch does.

    A coordinate that is NaN counts as -1, and one beyond 2**40 in size as that far out.

    Args:
        x: (N, C, ...) with one to three spatial axes, in a float type.
        grid: (N, ..., axes), with the result's spatial size. A point has the coordinate of the last
            axis first, and -1 and 1 are the ends. In the dtype of `x`, or float32 for half data.
        mode: ``"linear"``, ``"nearest"`` (half to even) or ``"cubic"``.
        padding_mode: What lies outside of `x`: ``"zeros"``, ``"border"`` or ``"reflection"``.
        align_corners: Put -1 and 1 on the centres of the corner pixels, instead of their edges.
        out: Any writable array, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.grid_sample([[[2.0, 4.0]]], [[[-0.5], [0.0], [1.0]]]).tolist()
    [[[2.0, 3.0, 2.0]]]
    """
    arguments = (
        choice("mode", mode, TAPS),
        choice("padding_mode", padding_mode, PADDING_MODES),
        flag("align_corners", align_corners),
    )
    return dispatch(_GRID_SAMPLE, (x, grid), arguments, (), out, stream)


def _describe(
    x: Spec, grid: Spec, mode: str, padding_mode: str, align_corners: bool
) -> GridSampleProblem:
    check_ranks("grid_sample", {"x": x.shape})
    images, rank, size = x.shape[0], len(x.shape) - 2, grid.shape[1:-1]
    if len(size) != rank or grid.shape != (images, *size, rank):
        wanted = ", ".join(map(str, (images, *"DHW"[-rank:], rank)))
        raise ValueError(
            f"grid has shape {grid.shape}, but x of shape {x.shape} takes ({wanted}): "
            "points for each image, with their coordinates on the last axis"
        )
    if 0 in x.shape[2:] and 0 not in size:
        raise ValueError(
            f"x has the spatial size {x.shape[2:]}, so nothing can fill the size {size}"
        )
    result = layout_spec(x.shape[:2] + size, x)
    return GridSampleProblem(x, grid, result, mode, padding_mode, align_corners)


_GRID_SAMPLE = Operation("grid_sample", _describe, {"x": FLOAT, "grid": STATISTIC})
