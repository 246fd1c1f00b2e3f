"""Resizing and its gradient: the choice of a kernel, and the launches of sums.cu."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from dnnbind._backends.cuda.jit.indexing import index_space
from dnnbind._backends.cuda.jit.launch import (
    SECTOR_BYTES,
    SMALL_PROBLEM,
    THREADS,
    WARP,
    KernelLaunch,
    ceil_div,
    template,
)
from dnnbind._backends.cuda.ops.reduce import add_window_reduction
from dnnbind._backends.cuda.ops.resize.interpolate import interpolate
from dnnbind._backends.cuda.ops.resize.operands import (
    batches,
    sampling_fields,
    types_of,
)
from dnnbind._backends.cuda.ops.resize.shrink import try_shrink
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.problems.resize import Filter, ResizeProblem, Sampling
from dnnbind._core.spec import packed_spec

_FILE = "ops/resize/sums.cu"
# A box of more taps than this is summed an axis at a time, unless all the work is small.
_FEW_TAPS, _FEW_TAPS_IF_SMALL = 36, 256
_MAX_APART = 8


def resize(launches: LaunchList, problem: ResizeProblem) -> None:
    """Append one launch where an output has few taps, and else one for each axis."""
    (source, result), resized = operand_slices(problem.source, problem.result), problem.resized
    if not source.spec.size:  # only a gradient gets here
        launches.clear(result)
    elif not resized:
        launches.copy(result, source)
    elif not (problem.is_gradient or _filter(resized).is_normalized):
        interpolate(launches, problem, source, result)
    elif _has_large_even_windows(problem):
        _add_as_reduction(launches, source, result)
    elif (
        problem.is_gradient
        or _box(problem) <= _FEW_TAPS
        or not try_shrink(launches, problem, source, result)
    ):
        _add_passes(launches, problem, source, result)


def _has_large_even_windows(problem: ResizeProblem) -> bool:
    samplings = problem.resized.values()
    are_even = all(each.filter is Filter.AREA and each.pitch == 1 for each in samplings)
    sums_in_real = problem.source.dtype.kind != "u" and problem.source.dtype == problem.result.dtype
    return are_even and _box(problem) > _FEW_TAPS and sums_in_real and not problem.is_gradient


def _add_as_reduction(launches: LaunchList, x: BufferSlice, result: BufferSlice) -> None:
    taps = tuple(n // m for n, m in zip(x.spec.shape, result.spec.shape, strict=True))
    add_window_reduction(
        launches,
        "Sum",
        x,
        result,
        taps=taps,
        between=tuple(count * stride for count, stride in zip(taps, x.spec.strides, strict=True)),
        within=x.spec.strides,
        divisor=math.prod(taps),
    )


def _add_passes(
    launches: LaunchList, problem: ResizeProblem, source: BufferSlice, result: BufferSlice
) -> None:
    resized, real = problem.resized, problem.sum_dtype
    normalizers = source
    if problem.is_gradient and _filter(resized).name.startswith("ANTIALIASED"):
        normalizers = _add_normalizers(launches, problem)
    box = _box(problem)
    is_small = box * result.spec.size < 4 * SMALL_PROBLEM
    passes = [sorted(resized, key=source.spec.order.index)]
    if box > (_FEW_TAPS_IF_SMALL if is_small else _FEW_TAPS):
        # Axes that shrink come first. The passes over the most data are along outer axes, where a
        # thread can take a vector of the others.
        shrinking = [a for a in passes[0] if result.spec.shape[a] < source.spec.shape[a]]
        passes = [[a] for a in (*shrinking, *(a for a in passes[0][::-1] if a not in shrinking))]
    for axes in passes:
        target = result
        if axes is not passes[-1]:
            shape = list(source.spec.shape)
            shape[axes[0]] = result.spec.shape[axes[0]]
            target = launches.scratch(source.spec.packed(None, real, tuple(shape)))
        _add_weighted_sums(launches, problem, axes, (source, target, normalizers))
        source = target


def _add_weighted_sums(
    launches: LaunchList,
    problem: ResizeProblem,
    along: Sequence[int],
    slices: Sequence[BufferSlice],
) -> None:
    """Append the resizing of some axes, given from the outermost to the innermost."""
    specs = source, target = slices[0].spec, slices[1].spec
    samplings = {axis: problem.resized[axis] for axis in along}
    axes = index_space(specs, target, target.shape, dict.fromkeys(along, 1))
    elements, taps = batches(axes, specs, along, _MAX_APART), _taps(problem, samplings[along[-1]])
    # A group shares taps that lie close together, or that are too many for one thread.
    are_close = abs(source.strides[along[-1]]) * source.dtype.itemsize < SECTOR_BYTES
    per_member = 4 if are_close else 256
    size = next((n for n in (1, 4, WARP) if taps <= 4 * n * per_member), THREADS)
    kind = _filter(samplings).name, problem.is_gradient, len(along), elements.name, axes.rank
    name = template("weighted_sums", *types_of(problem, specs), *kind, size, 2 if taps <= 2 else 4)
    sizes = (
        *sampling_fields(samplings, source, target, _normalizer_starts(problem)),
        *elements.fields,
    )
    blocks = ceil_div(elements.axes.size, THREADS // size)
    launches.add(KernelLaunch(launches.compiler(_FILE, name), blocks, sizes), *slices)


def _add_normalizers(launches: LaunchList, problem: ResizeProblem) -> BufferSlice:
    resized, real = problem.resized, problem.sum_dtype
    outputs = [each.outputs for each in resized.values()]
    room = launches.scratch(packed_spec((sum(outputs),), real, None))
    name = template("normalizers", real, _filter(resized).name, len(resized))
    sizes = sampling_fields(resized, problem.source, problem.result, _normalizer_starts(problem))
    blocks = ceil_div(max(outputs), THREADS // WARP)
    launches.add(KernelLaunch(launches.compiler(_FILE, name), blocks, sizes), room)
    return room


def _normalizer_starts(problem: ResizeProblem) -> dict[int, int]:
    starts = itertools.accumulate((each.outputs for each in problem.resized.values()), initial=0)
    return dict(zip(problem.resized, starts, strict=False))


def _filter(samplings: Mapping[int, Sampling]) -> Filter:
    return next(iter(samplings.values())).filter


def _box(problem: ResizeProblem) -> int:
    """Return the most terms that a result has."""
    return math.prod(_taps(problem, each) for each in problem.resized.values())


def _taps(problem: ResizeProblem, sampling: Sampling) -> int:
    """Return the most terms that a result has along an axis."""
    if problem.is_gradient:
        return min(sampling.readers, sampling.outputs)
    return min(sampling.taps, sampling.inputs)
