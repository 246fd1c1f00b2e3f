"""Running sums."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.jit.thread_groups import form_thread_groups, general_groups
from dnnbind._backends.cuda.ops.rearrange import flattened
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import FLOAT32, FLOAT64, DType, compute_dtype
from dnnbind._core.problems.reduce import CumsumProblem
from dnnbind._core.spec import packed_spec

# Splitting the slices costs a second read and two more launches, so it needs few blocks with many
# rounds each. These are constants so that the summation order is the same on all GPUs.
_FEW_BLOCKS, _MANY_ROUNDS, _BLOCKS_WHEN_SPLIT = 256, 8, 4096


def cumsum(launches: LaunchList, problem: CumsumProblem) -> None:
    """Scan along the axis, or along the flattened input."""
    a, result = operand_slices(problem.a, problem.result)
    if problem.axis is None:
        a = flattened(launches, a)
    add_cumsum(launches, a, result, problem.axis or 0)


def add_cumsum(launches: LaunchList, a: BufferSlice, result: BufferSlice, axis: int) -> None:
    """Append the running sums of `a` along an axis, in the dtype of `result`, which may be `a`."""
    specs = a.spec, result.spec
    kept, scanned = Axes.of(specs, set(range(len(a.spec.shape))) - {axis}), Axes.of(specs, {axis})
    groups = form_thread_groups(kept, scanned, specs, held=0)
    if groups.reading == "STAGED":  # which the kernel does not do
        groups = general_groups(kept, scanned, a.spec.dtype.itemsize)
    rounds = groups.rounds
    if groups.blocks < _FEW_BLOCKS and rounds > _MANY_ROUNDS:
        rounds = ceil_div(rounds * groups.blocks, _BLOCKS_WHEN_SPLIT)
    parts = ceil_div(groups.rounds, rounds)

    def add(totals: BufferSlice, only_totals: bool) -> None:
        indexing = index_type(*specs), groups.name, only_totals, kept.rank
        name = template("cumsum", a.spec.dtype, result.spec.dtype, *indexing)
        span = rounds * groups.size * groups.items
        sizes = parts, span, *groups.kept.fields, *groups.sliced.fields
        kernel = launches.compiler("ops/cumsum.cu", name)
        launch = KernelLaunch(kernel, groups.blocks * parts, sizes, threads=groups.threads)
        launches.add(launch, a, result, totals)

    totals = result  # a dummy, unless there are several parts
    if parts > 1:
        accumulator = _accumulator(a.spec.dtype, result.spec.dtype)
        totals = launches.scratch(packed_spec((kept.size, parts), accumulator, None))
        add(totals, only_totals=True)
        add_cumsum(launches, totals, totals, 1)
    add(totals, only_totals=False)


def _accumulator(element: DType, result: DType) -> DType:
    """Return the `Total` of summation.cuh."""
    wide = compute_dtype(result)
    return FLOAT64 if (element, wide) == (FLOAT64, FLOAT32) else wide
