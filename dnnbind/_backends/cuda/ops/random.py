"""Random numbers."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.planning.launch_list import LaunchList, operand_slices
from dnnbind._core.problems.random import RandomProblem
from dnnbind._core.spec import packed_spec


def random(launches: LaunchList, problem: RandomProblem) -> None:
    """Give a thread two consecutive row-major positions, which share a call of the generator."""
    *seed, result = operand_slices(problem.seed, problem.result)
    spec = result.spec
    axes = Axes.of((packed_spec(spec.shape, spec.dtype, None), spec))
    name = template("draw", spec.dtype, index_type(spec), axes.rank, problem.is_normal)
    kernel, blocks = launches.compiler("ops/random.cu", name), ceil_div(axes.size, 2 * THREADS)
    sizes = len(seed), problem.series, problem.dropped_bits, *axes.fields
    launch = KernelLaunch(kernel, blocks, sizes, scalars="8x" if seed else "Q")
    launches.add(launch, result, seed[0] if seed else result)
