"""Writing to the entries at some indices, without atomics."""

from __future__ import annotations

import numpy as np

from dnnbind._backends.cuda.jit.elementwise import elementwise_kernel
from dnnbind._backends.cuda.jit.indexing import Axes, divider
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.ops.sort import add_sort
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import BOOL, INT64, UINT8, compute_dtype
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.problems.rearrange import ScatterProblem
from dnnbind._core.spec import packed_spec

_FANOUT = 32
#: The rules of take.cu, by the problem's `reduce`.
_RULES = {None: "Replace", "add": "Add", "multiply": "Multiply", "max": "Max", "min": "Min"}


def scatter(launches: LaunchList, problem: ScatterProblem) -> None:
    """Copy `a`, sort the indices, fill the tree by levels, and merge each run into its entry."""
    a, indices, values, result = operand_slices(*problem.operands.values())
    _add_copy_unless_in_place(launches, result, a)
    if not indices.spec.size:
        return
    keys, order, strays = _add_sorted_keys(launches, problem, indices)

    out, updates, axis = result.spec, problem.updates, problem.axis
    after = axis + len(indices.spec.shape)
    steps, others = updates.strides[axis:after], updates.strides[:axis] + updates.strides[after:]
    row_major = packed_spec(indices.spec.shape, INT64, None)
    picks = Axes.of((row_major, updates.restrided(row_major.shape, steps)))
    shape, strides = (each[:axis] + each[axis + 1 :] for each in (out.shape, out.strides))
    specs = out.restrided(shape, strides), updates.restrided(shape, others)
    entry = Axes.of(specs)
    width = entry.widest_chunk(specs, [out.strides[axis], *picks.strides[1]])
    chunks = entry.chunked(width)

    counts = [picks.size]  # of each level's nodes. A level with few of them is not worth a launch.
    while counts[-1] > 2 * _FANOUT:
        counts.append(counts[-1] // _FANOUT)
    state_bytes = compute_dtype(out.dtype).itemsize if problem.reduce else 2 * out.dtype.itemsize
    nodes = packed_spec((sum(counts[1:]), entry.size, state_bytes), UINT8, None)
    slices = keys, order, strays, values, launches.scratch(nodes), result
    types = template(_RULES[problem.reduce], out.dtype), out.dtype, keys.spec.dtype
    kind = *types, index_type(out, updates), width, picks.rank, entry.rank

    def add(name: str, levels: int, count: int) -> None:
        kernel = launches.compiler("ops/take.cu", template(name, *kind))
        sizes = levels, out.strides[axis], chunks.size, divider(chunks.size)
        blocks = ceil_div(count * chunks.size, THREADS)
        launches.add(KernelLaunch(kernel, blocks, (*sizes, *picks.fields, *chunks.fields)), *slices)

    for level, count in enumerate(counts[1:], start=1):
        add("merge_nodes", level, count)
    add("merge_runs", len(counts) - 1, picks.size)


def _add_copy_unless_in_place(launches: LaunchList, dst: BufferSlice, src: BufferSlice) -> None:
    """In place, the time then depends on the indices alone, however large the table is."""
    problem = ElementwiseProblem.copy(src.spec, dst.spec)
    copy = elementwise_kernel(launches.compiler, problem).bind(2)

    def run(pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
        if pointers[0] != pointers[1]:
            copy(pointers, stream, scalars)

    launches.add(run, src, dst)


def _add_sorted_keys(
    launches: LaunchList, problem: ScatterProblem, indices: BufferSlice
) -> tuple[BufferSlice, ...]:
    """Return the stably sorted clamped indices, their row-major positions, and which are strays."""
    dtype = np.min_scalar_type(problem.length - 1)  # the radix sort takes a pass for each byte
    flat = packed_spec((indices.spec.size,), dtype, None)
    unsorted, keys, order = map(launches.scratch, (flat, flat, flat.packed(None, INT64)))
    strays = launches.scratch(flat.packed(None, BOOL))
    axes = Axes.of((packed_spec(indices.spec.shape, dtype, None), indices.spec))
    name = template("make_keys", indices.spec.dtype, dtype, index_type(indices.spec), axes.rank)
    sizes = problem.length, *axes.fields
    kernel = launches.compiler("ops/take.cu", name)
    launches.add(
        KernelLaunch(kernel, ceil_div(axes.size, THREADS), sizes), indices, unsorted, strays
    )
    add_sort(launches, unsorted, keys, order, descending=False)
    return keys, order, strays
