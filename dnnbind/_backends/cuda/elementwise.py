"""Fitting the elementwise kernel to its operands."""

from __future__ import annotations

import functools
import importlib.resources
import math
import struct
from collections.abc import Callable, Sequence

from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import DType, compute_dtype
from dnnbind._core.spec import FULL_ALIGNMENT, Spec
from dnnbind.bindings.cuda import Kernel

_THREADS = 256

#: Returns the kernel of `kernel_source` that a C++ expression names.
Compiler = Callable[[str], Kernel]


@functools.cache
def kernel_source() -> str:
    """Return the CUDA C++ of the elementwise kernel."""
    folder = importlib.resources.files("dnnbind._backends.cuda") / "kernels"
    return "".join((folder / name).read_text("utf-8") for name in ("numeric.cuh", "elementwise.cu"))


class Elementwise:
    """A launch of one operation over specs of one shape, the output first."""

    def __init__(
        self, compiler: Compiler, operation: str, specs: Sequence[Spec], types: Sequence[str]
    ) -> None:
        shape, strides = _merge_axes(specs)
        width = FULL_ALIGNMENT // max(spec.dtype.itemsize for spec in specs)
        while width > 1 and _access(specs[0], strides[0], width) != "VECTOR":
            width //= 2
        chunks = -(-shape[0] // width) * math.prod(shape[1:])
        farthest = max((s.reach[1] - s.reach[0]) // s.dtype.itemsize for s in specs)
        index = "int32" if farthest < 2**31 else "int64"
        inputs = [
            f"Operand<{types[k]}, {_access(specs[k], strides[k], width)}>"
            for k in range(1, len(specs))
        ]
        positions = f"Inputs<{', '.join(map(str, range(1, len(specs))))}>"
        template = (operation, index, len(shape), width, positions, types[0], *inputs)
        self._kernel = compiler(f"elementwise<{', '.join(map(str, template))}>")
        self._blocks = -(-chunks // _THREADS)
        self._pack = struct.Struct(f"{len(specs) + 1}Q").pack
        sizes = [chunks, *shape, *(stride for row in strides for stride in row)]
        self._sizes = struct.pack(f"{len(sizes)}q", *sizes)

    def launch(self, pointers: Sequence[int], stream: int, constant: int = 0) -> None:
        """Queue the kernel. Its GPU must be current."""
        parameter = self._pack(*pointers, constant) + self._sizes
        self._kernel._launch(self._blocks, _THREADS, parameter, stream)


def copy_kernel(compiler: Compiler, dst: Spec, src: Spec) -> Elementwise:
    """Return the launch that copies and converts."""
    same = dst.dtype == src.dtype
    types = [_bits(spec.dtype) if same else spec.dtype.name for spec in (dst, src)]
    return Elementwise(compiler, "copy", (dst, src), types)


def fill_kernel(compiler: Compiler, dst: Spec) -> Elementwise:
    """Return the launch that writes its constant's bits to every element."""
    return Elementwise(compiler, f"constant<{_bits(dst.dtype)}>", (dst,), (_bits(dst.dtype),))


def epilogue_kernel(
    compiler: Compiler, dst: Spec, terms: Sequence[Spec], activation: str | None
) -> Elementwise:
    """Return the launch for ``dst = activation(sum(terms))``. A term may be `dst` itself."""
    operation = f"sum_then<activation::{activation or 'none'}, {compute_dtype(dst.dtype).name}>"
    specs = (dst, *terms)
    return Elementwise(compiler, operation, specs, [spec.dtype.name for spec in specs])


def _bits(dtype: DType) -> str:
    return f"uint{8 * dtype.itemsize}"


def _merge_axes(specs: Sequence[Spec]) -> tuple[list[int], list[Shape]]:
    """Return the fewest axes that walk all operands, innermost first in the output's order."""
    shape: list[int] = []
    columns: list[Shape] = []
    for axis in reversed(specs[0].order):
        size, column = specs[0].shape[axis], tuple(spec.strides[axis] for spec in specs)
        if shape and column == tuple(stride * shape[-1] for stride in columns[-1]):
            shape[-1] *= size
        elif size > 1:
            shape.append(size)
            columns.append(column)
    if not shape:
        return [1], [(1,)] * len(specs)
    return shape, list(zip(*columns, strict=True))


def _access(spec: Spec, strides: Shape, width: int) -> str:
    if strides[0] == 0:
        return "REPEATED"
    aligned = spec.alignment >= width * spec.dtype.itemsize
    whole_rows = all(stride % width == 0 for stride in strides[1:])
    return "VECTOR" if strides[0] == 1 and aligned and whole_rows else "STRIDED"
