"""Specializing the elementwise kernel for its operands."""

from __future__ import annotations

import itertools

from dnnbind._backends.cuda.jit.codegen import functor
from dnnbind._backends.cuda.jit.compile import Compiler
from dnnbind._backends.cuda.jit.indexing import Axes, access, operand
from dnnbind._backends.cuda.jit.launch import (
    SMALL_PROBLEM,
    THREADS,
    KernelLaunch,
    ceil_div,
    index_type,
    template,
)
from dnnbind._backends.cuda.jit.transpose import transpose_kernel
from dnnbind._core.dtypes import bits_dtype
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import FULL_ALIGNMENT

# A thread needs several narrow vectors in flight to saturate the memory bandwidth.
_MAX_ITEMS = 4
# Rows that share the loads of invariant inputs. More take registers, and are no faster.
_MIN_ROWS = 2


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
    # Vectors of channels can be more bytes than a read and a write of the data.
    # A thread then takes several rows.
    rows = axes.shape[1] if axes.rank > 1 else 1
    invariant = [rows > 1 and row[0] != 0 == row[1] for row in axes.strides[1:]]
    repeated_bytes = sum(spec.dtype.itemsize for spec in itertools.compress(inputs, invariant))
    is_worthwhile = repeated_bytes > 2 * result.dtype.itemsize and result.size >= SMALL_PROBLEM
    in_column = is_worthwhile and axes.shape[0] % width == 0
    chunks, per_block = axes.chunked(width), THREADS * items
    if in_column:
        items, per_block = max(items, _MIN_ROWS), THREADS
        chunks = chunks._replace(shape=(chunks.shape[0], ceil_div(rows, items), *chunks.shape[2:]))
    reads = [
        operand(spec, strides, width, in_column and is_invariant)
        for spec, strides, is_invariant in zip(inputs, axes.strides[1:], invariant, strict=True)
    ]
    indexing = (
        index_type(*specs),
        axes.rank,
        width,
        items,
        template("Inputs", *range(1, len(specs))),
    )
    name = template("elementwise", operation.name, *indexing, result.dtype, *reads)
    return KernelLaunch(
        compiler("jit/elementwise.cu", name, operation.source),
        ceil_div(chunks.size, per_block),
        (axes.shape[0], *axes.inner_strides, rows, *chunks.fields),
        scalars=operation.scalars or "8x",
    )
