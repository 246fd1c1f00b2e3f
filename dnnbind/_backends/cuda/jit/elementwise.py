"""Specializing the elementwise kernel for its operands."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from dnnbind._backends.cuda.jit.codegen import Functor, functor
from dnnbind._backends.cuda.jit.compile import Compiler
from dnnbind._backends.cuda.jit.indexing import Axes, access, operand
from dnnbind._backends.cuda.jit.launch import (
    PARAMETER_FIELDS,
    SMALL_PROBLEM,
    THREADS,
    KernelLaunch,
    ceil_div,
    index_type,
    template,
)
from dnnbind._backends.cuda.jit.transpose import transpose_kernel
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import bits_dtype
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import FULL_ALIGNMENT

# A thread needs several narrow vectors in flight to saturate the memory bandwidth.
_MAX_ITEMS = 4
# Rows that share the loads of invariant inputs. More take registers, and are no faster.
_MIN_ROWS = 2


class Instance(NamedTuple):
    """The template's arguments. Problems with the same ones can share a launch."""

    operation: Functor
    arguments: tuple[Any, ...]


class Entry(NamedTuple):
    """One problem of a launch."""

    instance: Instance
    operands: int
    blocks: int
    sizes: Shape

    @property
    def capacity(self) -> int:
        """How many such entries fit a kernel's parameter."""
        scalars = len(self.instance.operation.scalars) or 1
        return PARAMETER_FIELDS // (self.operands + scalars + len(self.sizes) + 1)


def elementwise_kernel(compiler: Compiler, problem: ElementwiseProblem) -> KernelLaunch:
    """Return the launch for any expression. It takes the inputs' addresses, then the result's."""
    problem = _moving_bits(problem)
    if problem.is_copy and (tiled := transpose_kernel(compiler, problem.result, *problem.inputs)):
        return tiled
    return batch_kernel(compiler, [entry_for(problem)], 1)


def batch_kernel(compiler: Compiler, entries: Sequence[Entry], capacity: int) -> KernelLaunch:
    """Return the launch for entries of one instance. It takes their addresses and their scalars."""
    (operation, arguments), operands, _, sizes = entries[0]
    name = template("elementwise", capacity, operation.name, *arguments)
    unused = capacity - len(entries)
    *first_blocks, blocks = itertools.accumulate((each.blocks for each in entries), initial=0)
    table = [field for each in entries for field in each.sizes] + [0] * len(sizes) * unused
    scalars = (operation.scalars or "8x") * len(entries)
    unused_scalars = unused * (len(operation.scalars) or 1)
    return KernelLaunch(
        compiler("jit/elementwise.cu", name, operation.source),
        blocks,
        [*[0] * unused_scalars, *table, *first_blocks, *[blocks] * unused],
        scalars=f"{8 * operands * unused}x{scalars}",
    )


def _moving_bits(problem: ElementwiseProblem) -> ElementwiseProblem:
    """Within one dtype, one kernel copies each width, and keeps a NaN's payload."""
    if not problem.is_copy or problem.inputs[0].dtype != problem.result.dtype:
        return problem
    bits = bits_dtype(problem.result.dtype)
    return ElementwiseProblem.copy(*(s.viewed_as(bits) for s in (*problem.inputs, problem.result)))


def entry_for(problem: ElementwiseProblem) -> Entry:
    """Fit the kernel to a problem's operands."""
    problem = _moving_bits(problem)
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
    instance = Instance(operation, (*indexing, result.dtype.name, *reads))
    sizes = axes.shape[0], *axes.inner_strides, rows, *chunks.fields
    return Entry(instance, len(specs), ceil_div(chunks.size, per_block), sizes)
