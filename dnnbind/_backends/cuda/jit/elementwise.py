"""Specializing the elementwise kernel for its operands."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.codegen import functor
from dnnbind._backends.cuda.jit.compile import Compiler
from dnnbind._backends.cuda.jit.indexing import Axes, access, operand
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.jit.transpose import transpose_kernel
from dnnbind._core.dtypes import bits_dtype
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import FULL_ALIGNMENT

# A thread needs several narrow vectors in flight to saturate the memory bandwidth.
_MAX_ITEMS = 4


def elementwise_kernel(compiler: Compiler, problem: ElementwiseProblem) -> KernelLaunch:
    """Return the launch for any expression. It takes the inputs' addresses, then the result's."""
    if problem.is_copy:
        (src,), dst = problem.inputs, problem.result
        if src.dtype == dst.dtype:  # one kernel serves each width, and keeps a NaN's payload
            bits = bits_dtype(dst.dtype)
            problem = ElementwiseProblem.copy(src.viewed_as(bits), dst.viewed_as(bits))
        if tiled := transpose_kernel(compiler, problem.result, *problem.inputs):
            return tiled
    specs = result, *inputs = problem.result, *problem.inputs
    axes, operation = Axes.of(specs), functor(problem.expression, len(inputs))
    # Broadcast inputs come from the cache, so their types do not limit the vector width.
    streamed = result, *(spec for spec in inputs if not spec.overlaps_itself)
    width = widest = FULL_ALIGNMENT // max(spec.dtype.itemsize for spec in streamed)
    while width > 1 and access(result, axes.strides[0], width) != "VECTOR":
        width //= 2
    items = min(widest // width, _MAX_ITEMS)
    reads = [operand(*each, width) for each in zip(inputs, axes.strides[1:], strict=True)]
    indexing = (
        index_type(*specs),
        axes.rank,
        width,
        items,
        template("Inputs", *range(1, len(specs))),
    )
    name = template("elementwise", operation.name, *indexing, result.dtype, *reads)
    chunks = axes.chunked(width)
    return KernelLaunch(
        compiler("jit/elementwise.cu", name, operation.source),
        ceil_div(chunks.size, THREADS * items),
        (axes.shape[0], *axes.inner_strides, *chunks.fields),
        scalars=operation.scalars or "8x",
    )
