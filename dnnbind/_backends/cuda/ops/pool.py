"""Pooling, and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dnnbind._backends.cuda.jit.indexing import divider, index_space
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.ops.reduce import add_window_reduction
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.problems.pool import PoolGradientProblem, Pooling, PoolProblem
from dnnbind._core.spec import Spec

# Windows of up to this many taps are unrolled, as are gradient blocks of up to this many elements.
_FEW_TAPS, _FEW_ELEMENTS = 32, 9
_TAPS_IN_A_BYTE = 256
# Leaves int32 headroom for the sum of a position and a window.
_MAX_FOR_INT32 = 2**30


def pool(launches: LaunchList, problem: PoolProblem) -> None:
    """Give each window a thread; or a thread group, if the windows are large and disjoint."""
    (x, result), pooling = operand_slices(problem.x, problem.result), problem.pooling
    disjoint = all(slide.stays_inside and slide.stride >= slide.span for slide in pooling.slides)
    if disjoint and pooling.taps > _FEW_TAPS:
        _add_as_reduction(launches, pooling, x, result)
    else:
        _add_windows(launches, pooling, ["Max" if pooling.is_max else "Mean"], x, result)


def pool_gradient(launches: LaunchList, problem: PoolGradientProblem) -> None:
    """For a maximum, a first launch finds the tap that won in each window."""
    *inputs, result = operand_slices(problem.dy, problem.x, problem.result)
    pooling, slides, dy = problem.pooling, problem.pooling.slides, inputs[0]
    tap, winners = "void", dy
    if pooling.is_max:
        tap = "uint8" if pooling.taps <= _TAPS_IN_A_BYTE else "int64"
        winners = launches.scratch(result.spec.packed(None, as_dtype(tap), dy.spec.shape))
        _add_windows(launches, pooling, ["Winner", tap], inputs[1], winners)
    slices = result, dy, winners
    types = tap, dy.spec.dtype, _index(pooling, slices)
    if pooling.is_dilated:
        kind = *types, _taps(pooling)
        _add(launches, "dilated_gradient", kind, pooling, result.spec.shape[2:], slices)
        return
    strides = [slide.stride for slide in slides]
    fixed = pooling.taps <= _FEW_TAPS and math.prod(strides) <= _FEW_ELEMENTS
    size = tuple(ceil_div(s.inputs + s.before, s.stride) if fixed else s.inputs for s in slides)
    taps = _sizes([slide.taps for slide in slides], fixed)
    block = template("Sizes", *(stride if fixed else 1 for stride in strides))
    windows = _sizes([ceil_div(slide.taps, slide.stride) for slide in slides], fixed)
    _add(launches, "pool_gradient", (*types, taps, block, windows), pooling, size, slices)


def _add_as_reduction(
    launches: LaunchList, pooling: Pooling, x: BufferSlice, result: BufferSlice
) -> None:
    axes = list(zip(pooling.slides, x.spec.strides[2:], strict=True))
    add_window_reduction(
        launches,
        "Max" if pooling.is_max else "Sum",
        x,
        result,
        taps=tuple(slide.taps for slide in pooling.slides),
        between=(*x.spec.strides[:2], *(slide.stride * s for slide, s in axes)),
        within=tuple(slide.dilation * s for slide, s in axes),
        divisor=1 if pooling.is_max else pooling.taps,
    )


def _add_windows(
    launches: LaunchList, pooling: Pooling, reducer: list[str], x: BufferSlice, out: BufferSlice
) -> None:
    """Append the kernel for a `reducer` of pool.cu: its name, then its extra template arguments."""
    types = x.spec.dtype, _index(pooling, (x, out))
    kind = template(reducer[0], *types, *reducer[1:]), *types, _taps(pooling), pooling.is_dilated
    _add(launches, "pool", kind, pooling, pooling.output_size, (x, out))


def _add(
    launches: LaunchList,
    name: str,
    kind: Sequence[object],
    pooling: Pooling,
    size: Shape,
    slices: Sequence[BufferSlice],
) -> None:
    """Append a kernel that has a thread for each of `size` positions, in each chunk of channels."""
    specs = [piece.spec for piece in slices]
    shape, along = specs[0].shape[:2] + size, [_spatial_strides(spec) for spec in specs]
    axes = index_space(specs, specs[0], shape, dict.fromkeys(range(2, len(shape)), 1))
    width = axes.widest_chunk(specs, [stride for row in along for stride in row])
    kernel = launches.compiler("ops/pool.cu", template(name, *kind, axes.rank, width))
    fields: list[int] = []
    for slide, *own in zip(pooling.slides, *along, strict=True):
        fields += slide.inputs, slide.outputs, slide.taps, slide.stride, slide.dilation
        fields += slide.before, *pooling.counted(slide)
        fields += divider(slide.stride), divider(slide.dilation), *own
    chunks = axes.chunked(width)
    launches.add(
        KernelLaunch(kernel, ceil_div(chunks.size, THREADS), (*fields, *chunks.fields)), *slices
    )


def _spatial_strides(spec: Spec) -> Shape:
    return tuple(s * (n > 1) for n, s in zip(spec.shape[2:], spec.strides[2:], strict=True))


def _taps(pooling: Pooling) -> str:
    return _sizes([slide.taps for slide in pooling.slides], pooling.taps <= _FEW_TAPS)


def _sizes(sizes: Sequence[int], fixed: bool) -> str:
    return template("Sizes", *(size if fixed else 0 for size in sizes))


def _index(pooling: Pooling, slices: Sequence[BufferSlice]) -> str:
    reaches = (slide.inputs + 2 * slide.span + slide.stride for slide in pooling.slides)
    padded = math.prod(slide.inputs + slide.before for slide in pooling.slides)
    threads = math.prod(slices[0].spec.shape[:2]) * padded
    fits_int32 = max(*reaches, pooling.taps, threads) < _MAX_FOR_INT32
    return index_type(*(piece.spec for piece in slices)) if fits_int32 else "int64"
