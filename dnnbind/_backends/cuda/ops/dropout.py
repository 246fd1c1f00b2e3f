"""Dropout."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.planning.launch_list import LaunchList, operand_slices
from dnnbind._core.problems.dropout import DRAWS_PER_CALL, DropoutProblem
from dnnbind._core.spec import packed_spec


def dropout(launches: LaunchList, problem: DropoutProblem) -> None:
    """Give a thread runs of consecutive row-major positions, which share calls of the generator."""
    x, *seed, result = operand_slices(problem.x, problem.seed, problem.result)
    specs = result.spec, x.spec
    axes = Axes.of((*specs, packed_spec(x.spec.shape, x.spec.dtype, None)))
    run = axes.strides[2].index(1) if axes.size > 1 else 0
    axes = axes._replace(strides=(*axes.strides, tuple(int(i == run) for i in range(axes.rank))))
    # Chunks along a run need not tile it: the kernel takes the remainder element by element.
    width = (axes if run else axes._replace(shape=(0, *axes.shape[1:]))).widest_chunk(specs)
    if width > 1 and not run:
        name, tiles = "dropout_along", axes.chunked(width)
    else:
        name, tiles = "dropout_across", _in_runs(axes.chunked(width), run)
    kernel = launches.compiler(
        "ops/dropout.cu", template(name, x.spec.dtype, index_type(*specs), axes.rank, width)
    )
    run_strides = (row[run] for row in axes.strides[:2])
    sizes = len(seed), axes.shape[run], *run_strides, axes.inner_strides[2], *tiles.fields
    scalars = "Qd8x" if seed else "QdQ"
    launch = KernelLaunch(kernel, ceil_div(tiles.size, THREADS), sizes, scalars=scalars)
    launches.add(launch, result, x, seed[0] if seed else x)


def _in_runs(axes: Axes, run: int) -> Axes:
    """Return the axes with steps of `DRAWS_PER_CALL` elements along the axis `run`."""
    steps = [DRAWS_PER_CALL if axis == run else 1 for axis in range(axes.rank)]
    strides = (tuple(s * n for s, n in zip(row, steps, strict=True)) for row in axes.strides)
    return Axes(tuple(map(ceil_div, axes.shape, steps)), tuple(strides))
