"""Fitting the elementwise kernel to its operands."""

from __future__ import annotations

from collections.abc import Sequence

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import (
    THREADS,
    Compiler,
    Launch,
    bits,
    ceil_div,
    index_type,
    template,
)
from dnnbind._backends.cuda.jit.transpose import transpose_kernel
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import compute_dtype
from dnnbind._core.spec import FULL_ALIGNMENT, Spec

# A thread needs several narrow chunks in flight to keep the memory busy.
_MOST_ITEMS = 4


def elementwise_kernel(
    compiler: Compiler,
    operation: str,
    specs: Sequence[Spec],
    types: Sequence[str] = (),
    constant: str = "Q",
) -> Launch:
    """Return the launch of one row of the table over specs of one shape, the output first.

    `types` replace the specs' dtypes, and `constant` is the format of the call's one number.
    """
    axes, types = Axes.of(specs), types or [spec.dtype.name for spec in specs]
    # The cache serves what is broadcast, so its type does not count.
    streamed = specs[0], *(spec for spec in specs if not spec.overlaps_itself)
    width = widest = FULL_ALIGNMENT // max(spec.dtype.itemsize for spec in streamed)
    while width > 1 and _access(specs[0], axes.strides[0], width) != "VECTOR":
        width //= 2
    items = min(widest // width, _MOST_ITEMS)
    positions = range(1, len(specs))
    inputs = [
        template("Operand", types[k], _access(specs[k], axes.strides[k], width)) for k in positions
    ]
    walk = index_type(*specs), axes.rank, width, items, template("Inputs", *positions)
    kernel = compiler(
        "jit/elementwise.cu", template("elementwise", operation, *walk, types[0], *inputs)
    )
    chunks = axes.chunked(width)
    sizes = axes.shape[0], *axes.steps, *chunks.fields
    return Launch(kernel, ceil_div(chunks.size, THREADS * items), sizes, numbers=constant)


def arithmetic_kernel(
    compiler: Compiler, operation: str, dst: Spec, inputs: Sequence[Spec], scalar_at: int | None
) -> Launch:
    """Return the launch of an `ElementwiseProblem`'s operation. An input may be `dst` itself."""
    row = f"arithmetic::{operation}"
    if scalar_at is not None:
        row = template("with_scalar", row, scalar_at)
    specs = dst, *(spec.broadcast(dst.shape) for spec in inputs)
    return elementwise_kernel(compiler, row, specs, constant="d")


def copy_kernel(compiler: Compiler, dst: Spec, src: Spec) -> Launch:
    """Return the launch that copies and converts."""
    same = dst.dtype == src.dtype
    types = [bits(spec.dtype) if same else spec.dtype.name for spec in (dst, src)]
    tiled = transpose_kernel(compiler, dst, src, types)
    return tiled or elementwise_kernel(compiler, "copy", (dst, src), types)


def fill_kernel(compiler: Compiler, dst: Spec) -> Launch:
    """Return the launch that writes its number's bits to every element."""
    word = bits(dst.dtype)
    return elementwise_kernel(compiler, template("constant", word), (dst,), (word,))


def epilogue_kernel(
    compiler: Compiler, dst: Spec, terms: Sequence[Spec], activation: str | None
) -> Launch:
    """Return the launch for ``dst = activation(sum(terms))``. A term may be `dst` itself."""
    row = template("sum_then", f"activation::{activation or 'none'}", compute_dtype(dst.dtype))
    return elementwise_kernel(compiler, row, (dst, *terms))


def accumulate_kernel(compiler: Compiler, dst: Spec, terms: Sequence[Spec]) -> Launch:
    """Return the launch for ``dst = number * dst + sum(terms)``. Its first input is `dst`."""
    return elementwise_kernel(compiler, "accumulate", (dst, dst, *terms), constant="d")


def _access(spec: Spec, strides: Shape, width: int) -> str:
    if strides[0] == 0:
        return "REPEATED"
    whole_rows = all(stride % width == 0 for stride in strides[1:])
    aligned = spec.alignment >= min(width * spec.dtype.itemsize, FULL_ALIGNMENT)
    return "VECTOR" if strides[0] == 1 and aligned and whole_rows else "STRIDED"
