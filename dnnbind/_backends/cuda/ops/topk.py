"""The largest or smallest entries of each row.

A long row is cut into segments, and a reduction finds each segment's best entry. The row's best k
entries lie in the k segments whose best are best, or in the remainder, so only those are sorted.
The row is read once, and the time does not depend on its values.
"""

from __future__ import annotations

import math

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import (
    KernelLaunch,
    ceil_div,
    floor_power_of_two,
    index_type,
    power_of_two,
    template,
)
from dnnbind._backends.cuda.ops.reduce import add_window_reduction
from dnnbind._backends.cuda.ops.sort import MAX_KEYS_PER_BLOCK, MIN_KEYS_PER_BLOCK, Order, add_sort
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import INT64
from dnnbind._core.problems.reduce import TopkProblem
from dnnbind._core.spec import Spec, packed_spec

# For rows that a block could sort whole, two more launches pay from this many elements on, and
# with segments of this length.
_LARGE_PROBLEM, _WORTHWHILE_SEGMENT = 1 << 19, 8


def topk(launches: LaunchList, problem: TopkProblem) -> None:
    """Select along the last axis, of views that have the problem's axis there."""
    slices = operand_slices(problem.a, problem.values, problem.indices)
    order = [*(axis for axis in range(len(problem.a.shape)) if axis != problem.axis), problem.axis]
    a, values, indices = (piece.seen_as(piece.spec.permuted(order)) for piece in slices)
    _add_topk(launches, a, values, indices, problem.largest)


def _add_topk(
    launches: LaunchList, a: BufferSlice, values: BufferSlice, indices: BufferSlice, largest: bool
) -> None:
    length, k = a.spec.shape[-1], values.spec.shape[-1]
    segment, chosen = _segment_length(a.spec, k), indices  # a dummy, unless there are segments
    if segment:
        best = _add_best_of_segments(launches, a, segment, largest)
        chosen = launches.scratch(packed_spec(indices.spec.shape, INT64, None))
        _add_topk(launches, best, values, chosen, largest)
    elif length > MAX_KEYS_PER_BLOCK:
        _add_whole_sort(launches, a, values, indices, largest)
        return
    rest = length - length % segment if segment else 0
    candidates = k * segment + length - rest
    padded = power_of_two(candidates)
    slots, slices = max(padded, MIN_KEYS_PER_BLOCK), (a, values, indices, chosen)
    specs = [piece.spec for piece in slices]
    rows = Axes.of(specs, range(len(a.spec.shape) - 1))
    name = template("sort_candidates", a.spec.dtype, index_type(*specs), slots, rows.rank)
    order = Order.LARGEST_FIRST if largest else Order.ASCENDING
    segments = k * segment, max(segment.bit_length() - 1, 0), rest
    steps = (spec.strides[-1] for spec in specs)
    sizes = k, candidates, padded, order, *segments, *steps, *rows.fields
    kernel, blocks = launches.compiler("ops/sort.cu", name), ceil_div(rows.size, slots // padded)
    launches.add(KernelLaunch(kernel, blocks, sizes, threads=slots // 2), *slices)


def _segment_length(a: Spec, k: int) -> int:
    """Return a power of two that balances the two sorts; 0 if whole rows are to be sorted."""
    length = a.shape[-1]
    fitting = MAX_KEYS_PER_BLOCK // (k + 1)  # with the remainder
    if fitting < 2:
        return 0
    segment = min(power_of_two(math.isqrt(length // k)), floor_power_of_two(fitting))
    if length > MAX_KEYS_PER_BLOCK:
        return max(segment, 2)
    return segment if a.size >= _LARGE_PROBLEM and segment >= _WORTHWHILE_SEGMENT else 0


def _add_best_of_segments(
    launches: LaunchList, a: BufferSlice, segment: int, largest: bool
) -> BufferSlice:
    (*others, length), (*strides, step) = a.spec.shape, a.spec.strides
    best = launches.scratch(a.spec.packed(None, shape=(*others, length // segment)))
    reducer, between = "Max" if largest else "NanMin", (*strides, step * segment)
    add_window_reduction(
        launches, reducer, a, best, taps=(segment,), between=between, within=(step,)
    )
    return best


def _add_whole_sort(
    launches: LaunchList, a: BufferSlice, values: BufferSlice, indices: BufferSlice, largest: bool
) -> None:
    results = values, indices
    wholes = [launches.scratch(packed_spec(a.spec.shape, r.spec.dtype, None)) for r in results]
    add_sort(launches, a, wholes[0], wholes[1], descending=largest, nan_is_largest=True)
    for result, whole in zip(results, wholes, strict=True):
        launches.copy(result, whole.seen_as(whole.spec.part(result.spec.shape, 0)[0]))
