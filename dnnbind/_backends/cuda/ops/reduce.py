"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import KernelLaunch, index_type, template
from dnnbind._backends.cuda.jit.thread_groups import (
    ThreadGroups,
    form_thread_groups,
    general_groups,
)
from dnnbind._backends.cuda.ops.rearrange import flattened
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import UINT8, compute_dtype
from dnnbind._core.elementwise.expression import Constant
from dnnbind._core.layout import packed_strides
from dnnbind._core.problems.reduce import ReduceProblem
from dnnbind._core.spec import packed_spec

# A reducer's state fits this many bytes, or else this many of its result's elements.
_STATE_BYTES, _STATE_ELEMENTS = 16, 4
# Several waves on any GPU. It is a constant so that the summation order is the same on all GPUs.
_ENOUGH_BLOCKS = 8192
_MIN_ROUNDS = 4


def reduce(launches: LaunchList, problem: ReduceProblem) -> None:
    """Reduce the input into the results."""
    a, *results = operand_slices(problem.a, *problem.kept_results)
    row, axes = problem.reduction, problem.axes
    if not problem.a.size:  # only a sum or a product gets here
        identity = Constant(row.identity, compute_dtype(problem.result.dtype))
        launches.elementwise(identity, [], results[0])
        return
    if row.finds_position and len(axes) > 1:  # the kernel counts positions in memory order
        a, axes = flattened(launches, a), (0,)
        results = [piece.seen_as(piece.spec.restrided((1,), (0,))) for piece in results]
    add_reduction(launches, (row.cuda, problem.result.dtype), a, results, axes, problem.divisor)


def add_reduction(
    launches: LaunchList,
    reducer: Sequence[object],
    a: BufferSlice,
    results: Sequence[BufferSlice],
    axes: Shape,
    divisor: int = 1,
) -> None:
    """Append the kernels for a `reducer` of reduce.cu: its name, then its extra template arguments.

    The one or two results keep `axes`, with size 1.
    """
    outputs = results[0], results[-1]
    specs = a.spec, *(piece.spec for piece in outputs)
    kept = Axes.of(specs, set(range(len(a.spec.shape))) - set(axes))
    groups = form_thread_groups(kept, Axes.of(specs[:1], axes), specs[:1], held=0)
    index = index_type(*specs)
    state = template(str(reducer[0]), a.spec.dtype, index, *reducer[1:])

    def add(groups: ThreadGroups, element: str, parts: int, *slices: BufferSlice) -> None:
        indexing = index, groups.name, parts > 1, groups.kept.rank, groups.sliced.rank
        kernel = launches.compiler("ops/reduce.cu", template("reduce", state, element, *indexing))
        sizes = divisor, parts, *kept.inner_strides[1:], *groups.kept.fields, *groups.sliced.fields
        launches.add(
            KernelLaunch(kernel, groups.blocks * parts, sizes, threads=groups.threads), *slices
        )

    parts = min(_ENOUGH_BLOCKS // groups.blocks, groups.rounds // _MIN_ROUNDS)
    if parts <= 1:
        add(groups, a.spec.dtype.name, 1, a, *outputs)
        return
    state_bytes = max(_STATE_BYTES, _STATE_ELEMENTS * results[0].spec.dtype.itemsize)
    states = launches.scratch(packed_spec((kept.size, parts, state_bytes), UINT8, None))
    add(groups, a.spec.dtype.name, parts, a, states, states)
    add(_merging_groups(kept, parts), state, 1, states, *outputs)


def add_window_reduction(
    launches: LaunchList,
    reducer: str,
    x: BufferSlice,
    result: BufferSlice,
    *,
    taps: Shape,
    between: Shape,
    within: Shape,
    divisor: int = 1,
) -> None:
    """Reduce a window of `x` for each result, over a view that has the `taps` as further axes.

    The strides in `x` are `between` windows, along each axis of the result, and `within` one.
    """
    y, rank = result.spec, len(result.spec.shape)
    windows = x.seen_as(x.spec.restrided(y.shape + taps, between + within))
    kept = result.seen_as(y.restrided(y.shape + (1,) * len(taps), y.strides + (0,) * len(taps)))
    add_reduction(launches, [reducer], windows, [kept], (*range(rank, rank + len(taps)),), divisor)


def _merging_groups(kept: Axes, parts: int) -> ThreadGroups:
    """Return the groups that read rows of `parts` states, one row per kept position."""
    rows = packed_strides((parts, *kept.shape), range(kept.rank, -1, -1))[1:]
    kept = kept._replace(strides=(rows, *kept.strides[1:]))
    return general_groups(kept, Axes((parts,), ((1,),)), _STATE_BYTES)
