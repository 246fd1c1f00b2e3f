"""Resizing, and its gradient."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Mapping, Sequence

from dnnbind._backends.cuda.jit.indexing import Axes, aligned_elements, divider
from dnnbind._backends.cuda.jit.launch import (
    SMALL_PROBLEM,
    THREADS,
    KernelLaunch,
    ceil_div,
    index_type,
    template,
)
from dnnbind._backends.cuda.ops.reduce import add_reduction
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import FLOAT32, FLOAT64, DType
from dnnbind._core.problems.resize import Filter, ResizeProblem, Sampling, sampling
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, packed_spec

_FILE = "ops/resize.cu"
_SINGLE = sampling(1, 1, "nearest", align_corners=False, antialias=False)
_SECTOR_BYTES, _WARP = 32, 32
# Leaves int32 headroom for the sum of a position and a window.
_MAX_FOR_INT32 = 2**30
# A thread walks up to so many rows, as long as that leaves enough threads to fill a GPU.
_MAX_ROWS, _ENOUGH_THREADS = 16, 1 << 18
# The offsets and weights of a chunk's columns stay in registers.
_MAX_COLUMN_TAPS = 16
# A box of more taps than this takes a launch for each axis, unless all the work is small.
_FEW_TAPS, _FEW_TAPS_IF_SMALL = 36, 256
_MAX_WIDTH = 8


def resize(launches: LaunchList, problem: ResizeProblem) -> None:
    """Append one launch where an output has few taps, and else one for each axis."""
    (source, result), resized = operand_slices(problem.source, problem.result), problem.resized
    if not source.spec.size:  # only a gradient gets here
        launches.clear(result)
    elif not resized:
        launches.copy(result, source)
    elif not (problem.is_gradient or _filter(resized).is_normalized):
        _add_interpolation(launches, problem, source, result)
    elif _has_large_even_windows(problem):
        _add_as_reduction(launches, source, result)
    else:
        _add_passes(launches, problem, source, result)


def _add_interpolation(
    launches: LaunchList, problem: ResizeProblem, x: BufferSlice, result: BufferSlice
) -> None:
    samplings = (*[_SINGLE] * (3 - len(problem.samplings)), *problem.samplings)
    specs = source, target = _as_volume(x.spec), _as_volume(result.spec)
    rows = max(min(target.size // (_ENOUGH_THREADS * _MAX_WIDTH), _MAX_ROWS), 1)
    rows = ceil_div(target.shape[3], strips := ceil_div(target.shape[3], rows))
    axes = _index_space(specs, (*target.shape[:3], strips, target.shape[4]), {2: 1, 3: rows, 4: 1})
    along_rows = axes.inner_strides[-1] == target.strides[4] == 1
    if along_rows:
        others = (s for s, n in zip(target.strides[:4], target.shape, strict=False) if n > 1)
        most = _MAX_COLUMN_TAPS // samplings[2].taps
        width = math.gcd(target.shape[4], *others, aligned_elements(target), most, _MAX_WIDTH)
    else:
        width = _width(axes, specs, (2, 3, 4))
    types = x.spec.dtype, result.spec.dtype, _real(problem), _index(samplings, specs)
    filters = (each.filter.name for each in samplings)
    name = template("interpolate", *types, *filters, axes.rank, width, along_rows)
    chunks = axes.chunked(width)
    sizes = rows, *_fields(dict(enumerate(samplings, 2)), source, target), *chunks.fields
    launch = KernelLaunch(launches.compiler(_FILE, name), ceil_div(chunks.size, THREADS), sizes)
    launches.add(launch, x, result)


def _has_large_even_windows(problem: ResizeProblem) -> bool:
    samplings = problem.resized.values()
    are_even = all(each.filter is Filter.AREA and each.pitch == 1 for each in samplings)
    is_large = math.prod(each.taps for each in samplings) > _FEW_TAPS
    sums_in_real = problem.source.dtype.kind != "u" and problem.source.dtype == problem.result.dtype
    return are_even and is_large and sums_in_real and not problem.is_gradient


def _add_as_reduction(launches: LaunchList, x: BufferSlice, result: BufferSlice) -> None:
    """Take the means over a view of `x` that has the taps as further axes."""
    y, rank = result.spec, len(result.spec.shape)
    taps = tuple(n // m for n, m in zip(x.spec.shape, y.shape, strict=True))
    between = tuple(count * stride for count, stride in zip(taps, x.spec.strides, strict=True))
    windows = x.spec.restrided(y.shape + taps, between + x.spec.strides)
    kept = result.seen_as(y.restrided(y.shape + (1,) * rank, y.strides + (0,) * rank))
    axes = tuple(range(rank, 2 * rank))
    add_reduction(launches, ["Sum"], x.seen_as(windows), [kept], axes, math.prod(taps))


def _add_passes(
    launches: LaunchList, problem: ResizeProblem, source: BufferSlice, result: BufferSlice
) -> None:
    resized, real = problem.resized, _real(problem)
    normalizers = source
    if problem.is_gradient and _filter(resized).name.startswith("ANTIALIASED"):
        normalizers = _add_normalizers(launches, problem)
    box = math.prod(_taps(problem, each) for each in resized.values())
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
    axes = _index_space(specs, target.shape, dict.fromkeys(along, 1))
    width, taps = _width(axes, specs, along), _taps(problem, samplings[along[-1]])
    # A group shares taps that lie close together, or that are too many for one thread.
    are_close = abs(source.strides[along[-1]]) * source.dtype.itemsize < _SECTOR_BYTES
    per_member = 4 if are_close else 256
    size = next((n for n in (1, 4, _WARP) if taps <= 4 * n * per_member), THREADS)
    types = source.dtype, target.dtype, _real(problem), _index(list(samplings.values()), specs)
    kind = _filter(samplings).name, problem.is_gradient, len(along), axes.rank
    name = template("weighted_sums", *types, *kind, width, size, 2 if taps <= 2 else 4)
    chunks = axes.chunked(width)
    sizes = *_fields(samplings, source, target, _normalizer_starts(problem)), *chunks.fields
    blocks = ceil_div(chunks.size, THREADS // size)
    launches.add(KernelLaunch(launches.compiler(_FILE, name), blocks, sizes), *slices)


def _add_normalizers(launches: LaunchList, problem: ResizeProblem) -> BufferSlice:
    resized, real = problem.resized, _real(problem)
    outputs = [each.outputs for each in resized.values()]
    room = launches.scratch(packed_spec((sum(outputs),), real, None))
    name = template("normalizers", real, _filter(resized).name, len(resized))
    sizes = _fields(resized, problem.source, problem.result, _normalizer_starts(problem))
    blocks = ceil_div(max(outputs), THREADS // _WARP)
    launches.add(KernelLaunch(launches.compiler(_FILE, name), blocks, sizes), room)
    return room


def _normalizer_starts(problem: ResizeProblem) -> dict[int, int]:
    starts = itertools.accumulate((each.outputs for each in problem.resized.values()), initial=0)
    return dict(zip(problem.resized, starts, strict=False))


def _filter(samplings: Mapping[int, Sampling]) -> Filter:
    return next(iter(samplings.values())).filter


def _taps(problem: ResizeProblem, sampling: Sampling) -> int:
    """Return the most terms that a result has along an axis."""
    if problem.is_gradient:
        return min(sampling.readers, sampling.outputs)
    return min(sampling.taps, sampling.inputs)


def _real(problem: ResizeProblem) -> DType:
    return FLOAT64 if FLOAT64 in (problem.source.dtype, problem.result.dtype) else FLOAT32


def _index(samplings: Sequence[Sampling], specs: Sequence[Spec]) -> str:
    farthest = max(s.inputs * s.pitch + s.outputs * s.step + 4 * s.before for s in samplings)
    return index_type(*specs) if farthest < _MAX_FOR_INT32 else "int64"


def _as_volume(spec: Spec) -> Spec:
    """Return an (N, C, ...) spec with three spatial axes."""
    missing = 5 - len(spec.shape)
    shape = (*spec.shape[:2], *[1] * missing, *spec.shape[2:])
    return spec.restrided(shape, (*spec.strides[:2], *[0] * missing, *spec.strides[2:]))


def _index_space(specs: Sequence[Spec], shape: Shape, steps: Mapping[int, int]) -> Axes:
    """Return the `axes` of resize.cu, in the result's memory order.

    Along each axis in `steps` they give a position, in such steps, instead of the two offsets.
    """
    guide, every = specs[1].packed(None, shape=shape), range(len(shape))
    rows = [tuple(0 if axis in steps else spec.strides[axis] for axis in every) for spec in specs]
    rows += [tuple(step * (axis == own) for axis in every) for own, step in steps.items()]
    axes = Axes.of([guide, *(guide.restrided(shape, strides) for strides in rows)])
    return axes._replace(strides=axes.strides[1:])


def _width(axes: Axes, specs: Sequence[Spec], resized: Sequence[int]) -> int:
    """Return the vector width along an axis that is not resized. A store may take 32 bytes."""
    source, target = specs
    others = [spec.strides[axis] for spec in specs for axis in resized if spec.shape[axis] > 1]
    width = math.gcd(axes.widest_chunk([source], others), _MAX_WIDTH)
    if axes.inner_strides[1] != 1:
        return 1
    is_aligned = target.alignment == FULL_ALIGNMENT
    most = 2 * FULL_ALIGNMENT // target.dtype.itemsize if is_aligned else aligned_elements(target)
    return math.gcd(width, most, *axes.strides[1][1:])


def _fields(
    samplings: Mapping[int, Sampling],
    source: Spec,
    target: Spec,
    normalizer_starts: Mapping[int, int] | None = None,
) -> list[int]:
    """Return the `Sampling` structs of resize.cu, for some axes."""
    fields: list[int] = []
    for axis, each in samplings.items():
        nearest = each.rounded_ratio, each.offset / each.step
        floats = struct.unpack("3q", struct.pack("3f4xd", *nearest, 1 / each.unit, 1 / each.unit))
        strides = source.strides[axis], target.strides[axis]
        fields += *each[1:], divider(each.pitch), divider(each.step), *floats, *strides
        fields.append(normalizer_starts[axis] if normalizer_starts else 0)
    return fields
