"""Sampling at the points of a grid."""

from __future__ import annotations

import math

from dnnbind._backends.cuda.jit.indexing import Axes, aligned_elements, coarse_width
from dnnbind._backends.cuda.jit.launch import (
    SMALL_PROBLEM,
    THREADS,
    KernelLaunch,
    ceil_div,
    index_type,
    template,
)
from dnnbind._backends.cuda.planning.launch_list import LaunchList, operand_slices
from dnnbind._core.problems.grid_sample import FARTHEST, PADDING_MODES, GridSampleProblem
from dnnbind._core.spec import FULL_ALIGNMENT, Spec

# The channels that share a thread's weights: more of them where there are threads enough.
_FEW_CHANNELS, _MANY_CHANNELS = 4, 8


def grid_sample(launches: LaunchList, problem: GridSampleProblem) -> None:
    """Write the result in one launch, whose threads follow the result's memory order."""
    x, grid, result = specs = problem.x, problem.grid, problem.result
    rank, width = len(x.shape) - 2, _vector_width(x, result)
    has_planes = result.order[-1] != 1
    shared = _MANY_CHANNELS if has_planes and result.size >= SMALL_PROBLEM else _FEW_CHANNELS
    chunks = x.shape[1] // width
    groups = ceil_div(chunks, ceil_div(shared, width))
    axes = _index_space(problem, groups)

    types = x.dtype, grid.dtype, index_type(*specs)
    name = template("grid_sample", *types, rank, problem.taps, width)
    method = PADDING_MODES.index(problem.padding_mode), int(problem.align_corners), FARTHEST
    channels = chunks, groups, x.strides[1] * width, result.strides[1] * width
    sampled = (n for axis in range(rank) for n in (x.shape[-1 - axis], x.strides[-1 - axis]))
    launch = KernelLaunch(
        launches.compiler("ops/grid_sample.cu", name),
        ceil_div(axes.size, THREADS),
        (*method, *channels, grid.strides[-1], *sampled, *axes.fields),
    )
    launches.add(launch, *operand_slices(*specs))


def _vector_width(x: Spec, result: Spec) -> int:
    """Return how many channels one access can take, in both operands."""
    if x.strides[1] != 1 or result.strides[1] != 1:
        return 1
    others = (
        stride
        for spec in (x, result)
        for axis, stride in enumerate(spec.strides)
        if axis != 1 and spec.shape[axis] > 1
    )
    width = math.gcd(x.shape[1], aligned_elements(x), aligned_elements(result), *others)
    return coarse_width(width, FULL_ALIGNMENT // x.dtype.itemsize, x.dtype.itemsize)


def _index_space(problem: GridSampleProblem, groups: int) -> Axes:
    """Return the result's axes, with groups for channels. None merge, so layouts share kernels."""
    x, grid, result = problem.x, problem.grid, problem.result
    shape, zeros = (result.shape[0], groups, *result.shape[2:]), [0] * len(x.shape[2:])
    rows = (
        (x.strides[0], 0, *zeros),
        (grid.strides[0], 0, *grid.strides[1:-1]),
        (result.strides[0], 0, *result.strides[2:]),
        (0, 1, *zeros),
    )
    shape, *strides = (tuple(row[i] for i in reversed(result.order)) for row in (shape, *rows))
    return Axes(shape, tuple(strides))
