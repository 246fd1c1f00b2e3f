"""Pooling, and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dnnbind._backends.cuda.jit.indexing import Axes, divider
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.ops.reduce import add_reduction
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.problems.pool import PoolGradientProblem, Pooling, PoolProblem
from dnnbind._core.spec import Spec

# A kernel is compiled for a window of so few taps, and for a gradient's block of so few elements.
_FEW_TAPS, _FEW_ELEMENTS = 32, 9
_TAPS_IN_A_BYTE = 256
# Room for the sum of a position and a window.
_MAX_FOR_INT32 = 2**30


def pool(launches: LaunchList, problem: PoolProblem) -> None:
    """Give each window a thread; or a thread group, if the windows are large and apart."""
    (x, result), pooling = operand_slices(problem.x, problem.result), problem.pooling
    apart = all(slide.stays_inside and slide.stride >= slide.taps for slide in pooling.slides)
    if apart and pooling.taps > _FEW_TAPS:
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
    strides = [slide.stride for slide in slides]
    fixed = pooling.taps <= _FEW_TAPS and math.prod(strides) <= _FEW_ELEMENTS
    size = tuple(ceil_div(s.inputs + s.padding, s.stride) if fixed else s.inputs for s in slides)
    taps = _sizes([slide.taps for slide in slides], fixed)
    block = template("Sizes", *(stride if fixed else 1 for stride in strides))
    windows = _sizes([ceil_div(slide.taps, slide.stride) for slide in slides], fixed)
    slices = result, dy, winners
    kind = tap, dy.spec.dtype, _index(pooling, slices), taps, block, windows
    _add(launches, "pool_gradient", kind, pooling, size, slices)


def _add_as_reduction(
    launches: LaunchList, pooling: Pooling, x: BufferSlice, result: BufferSlice
) -> None:
    """See the taps as further axes of `x`."""
    y, along, rank = result.spec, x.spec.strides[2:], len(pooling.slides)
    between = (slide.stride * step for slide, step in zip(pooling.slides, along, strict=True))
    taps = (slide.taps for slide in pooling.slides)
    windows = x.spec.restrided((*y.shape, *taps), (*x.spec.strides[:2], *between, *along))
    kept = y.restrided(y.shape + (1,) * rank, y.strides + (0,) * rank)
    row, divisor = ("Max", 1) if pooling.is_max else ("Sum", pooling.taps)
    axes = tuple(range(2 + rank, 2 + 2 * rank))
    add_reduction(launches, [row], x.seen_as(windows), [result.seen_as(kept)], axes, divisor)


def _add_windows(
    launches: LaunchList, pooling: Pooling, row: list[str], x: BufferSlice, out: BufferSlice
) -> None:
    """Append a `row` of pool.cu's table: its name, then any template arguments of its own."""
    types = x.spec.dtype, _index(pooling, (x, out))
    taps = _sizes([slide.taps for slide in pooling.slides], pooling.taps <= _FEW_TAPS)
    kind = template(row[0], *types, *row[1:]), *types, taps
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
    axes, along = _walk(specs, size), [_spatial_steps(spec) for spec in specs]
    width = axes.widest_chunk(specs, [step for row in along for step in row])
    kernel = launches.compiler("ops/pool.cu", template(name, *kind, axes.rank, width))
    fields: list[int] = []
    for slide, *own in zip(pooling.slides, *along, strict=True):
        margin = slide.padding if pooling.counts_padding else 0
        fields += *slide, margin, divider(slide.stride), *own
    chunks = axes.chunked(width)
    launches.add(
        KernelLaunch(kernel, ceil_div(chunks.size, THREADS), (*fields, *chunks.fields)), *slices
    )


def _walk(specs: Sequence[Spec], size: Shape) -> Axes:
    """Return the `axes` of pool.cu, in the first operand's memory order."""
    first, rank = specs[0], len(size)
    guide = first.packed(None, shape=first.shape[:2] + size)
    rows = [spec.strides[:2] + (0,) * rank for spec in specs]
    rows += [(0, 0, *(int(i == axis) for i in range(rank))) for axis in range(rank)]
    axes = Axes.of([guide, *(guide.restrided(guide.shape, strides) for strides in rows)])
    return axes._replace(strides=axes.strides[1:])


def _spatial_steps(spec: Spec) -> Shape:
    return tuple(step * (n > 1) for n, step in zip(spec.shape[2:], spec.strides[2:], strict=True))


def _sizes(sizes: Sequence[int], fixed: bool) -> str:
    return template("Sizes", *(size if fixed else 0 for size in sizes))


def _index(pooling: Pooling, slices: Sequence[BufferSlice]) -> str:
    reaches = (slide.inputs + 2 * slide.taps + slide.stride for slide in pooling.slides)
    padded = math.prod(slide.inputs + slide.padding for slide in pooling.slides)
    threads = math.prod(slices[0].spec.shape[:2]) * padded
    near = max(*reaches, pooling.taps, threads) < _MAX_FOR_INT32
    return index_type(*(piece.spec for piece in slices)) if near else "int64"
