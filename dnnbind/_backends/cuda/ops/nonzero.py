"""The two halves of `nonzero`."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.indexing import Axes, divider
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.ops.cumsum import add_cumsum
from dnnbind._backends.cuda.planning.launch_list import LaunchList, operand_slices
from dnnbind._core.dtypes import BOOL
from dnnbind._core.problems.nonzero import ListNonzeroProblem, MarkNonzeroProblem
from dnnbind._core.spec import packed_spec


def mark_nonzero(launches: LaunchList, problem: MarkNonzeroProblem) -> None:
    """Mark and count each tile, then scan the counts."""
    a, bits, counts = operand_slices(problem.a, problem.bits, problem.counts)
    axes = Axes.of((packed_spec(a.spec.shape, BOOL, None), a.spec))  # for the row-major order
    name = template("mark_nonzero", a.spec.dtype, index_type(a.spec), axes.rank)
    kernel, sizes = launches.compiler("ops/nonzero.cu", name), Axes(axes.shape, axes.strides[1:])
    launch = KernelLaunch(kernel, ceil_div(bits.spec.size, THREADS), sizes.fields)
    launches.add(launch, a, bits, counts)
    add_cumsum(launches, counts, counts, 0)


def list_nonzero(launches: LaunchList, problem: ListNonzeroProblem) -> None:
    """Give each word a thread."""
    rank, room = problem.result.shape
    name = template("list_nonzero", index_type(packed_spec(problem.shape, BOOL, None)), rank)
    sizes = problem.counts.size, room, *(n for size in problem.shape for n in (size, divider(size)))
    kernel = launches.compiler("ops/nonzero.cu", name)
    launch = KernelLaunch(kernel, ceil_div(problem.bits.size, THREADS), sizes)
    launches.add(launch, *operand_slices(problem.bits, problem.counts, problem.result))
