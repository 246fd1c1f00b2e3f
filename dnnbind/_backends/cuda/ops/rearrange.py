"""Tiling and gathering."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import bits_dtype
from dnnbind._core.layout import reshaped_strides
from dnnbind._core.problems.rearrange import TakeAlongProblem, TakeProblem, TileProblem, filler_of
from dnnbind._core.spec import Spec


def flattened(launches: LaunchList, a: BufferSlice) -> BufferSlice:
    """Return a tensor that has elements as one axis, in row-major order: by a copy if need be."""
    shape = (a.spec.size,)
    if (strides := reshaped_strides(a.spec.shape, a.spec.strides, shape)) is None:
        a, strides = launches.copy(launches.row_major(a), a), (1,)
    return a.seen_as(a.spec.restrided(shape, strides))


def tile(launches: LaunchList, problem: TileProblem) -> None:
    """Copy once, from a view of the input that has a stride of 0 along each repetition."""
    ((source, target, _),) = problem.pieces
    launches.copy(BufferSlice(1, target), BufferSlice(0, source))


def take(launches: LaunchList, problem: TakeProblem) -> None:
    """Index by the result: the input is broadcast along the indices' axes, and vice versa."""
    a, indices, result, axis = problem.a, problem.indices, problem.result, problem.axis
    before, after = a.strides[:axis], a.strides[axis + 1 :]
    entries = a.restrided(result.shape, before + (0,) * len(indices.shape) + after)
    picks = indices.restrided(
        result.shape, (0,) * len(before) + indices.strides + (0,) * len(after)
    )
    _add_gather(launches, problem, BufferSlice(0, a), entries, picks)


def take_along(launches: LaunchList, problem: TakeAlongProblem) -> None:
    """Like `take`, with other strides."""
    a, shape, axis = BufferSlice(0, problem.a), problem.result.shape, problem.axis
    if not problem.length:  # the bounds check refuses every index, so nothing will run
        return
    if problem.flat:
        a = flattened(launches, a)
    first, _ = a.spec.part((*a.spec.shape[:axis], 1, *a.spec.shape[axis + 1 :]), 0)
    _add_gather(launches, problem, a, first.broadcast(shape), problem.indices.broadcast(shape))


def _add_gather(
    launches: LaunchList, problem: TakeProblem, a: BufferSlice, entries: Spec, picks: Spec
) -> None:
    """For each element of the result, `picks` has its index and `entries` what index 0 reads."""
    indices, result, stride = problem.indices, problem.result, a.spec.strides[problem.axis]
    axes = Axes.of((result, entries, picks))
    width = 1 if axes.inner_strides[2] else axes.widest_chunk((result, entries), [stride])
    chunks = axes.chunked(width)
    index = index_type(a.spec, indices, result)
    name = template("take", bits_dtype(result.dtype), indices.dtype, index, axes.rank, width)
    filler = filler_of(result.dtype).view(f"i{result.dtype.itemsize}").item()
    sizes = problem.length, stride, problem.wraps, filler, *chunks.fields
    kernel = launches.compiler("ops/take.cu", name)
    launch = KernelLaunch(kernel, ceil_div(chunks.size, THREADS), sizes)
    launches.add(launch, a, *operand_slices(problem.a, indices, result)[1:])
