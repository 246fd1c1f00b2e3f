"""Naming a kernel of the folder ``kernels``, and launching it.

Each kernel is a template that is compiled for types, ranks and tile shapes, never for sizes. Its
one parameter is a struct of 8-byte fields: pointers, then the call's numbers, then sizes.
"""

from __future__ import annotations

import functools
import importlib.resources
import logging
import struct
from collections.abc import Callable, Sequence
from typing import Any

from dnnbind._core import disk_cache as cache
from dnnbind._core.dtypes import DType
from dnnbind._core.spec import Spec
from dnnbind.bindings.cuda import Kernel
from dnnbind.bindings.cuda._kernel import compile_kernel, compiler_version

#: Takes the name of a ``.cu`` file and a C++ expression, and returns that kernel.
Compiler = Callable[[str, str], Kernel]

THREADS = 256
#: Compiling takes a quarter of a second or more. Below this many products, even cuDNN's generic
#: engine is done in the time that a launch takes.
WORTH_COMPILING = 1 << 20
_HEADERS = (
    "jit/include/numeric.cuh",
    "jit/include/functions.cuh",
    "jit/include/indexing.cuh",
    "jit/include/thread_groups.cuh",
)
# Leaves room for a loop's last step past the end.
_MOST_FOR_INT32 = 2**31 - 2**26


@functools.cache
def kernel_source(file: str) -> str:
    """Return the CUDA C++ of one file of kernels, after the headers that they all share."""
    folder = importlib.resources.files("dnnbind._backends.cuda")
    return "".join((folder / name).read_text("utf-8") for name in (*_HEADERS, file))


def machine_code(file: str, name: str, architecture: str) -> tuple[bytes, bytes]:
    """Return a kernel's image and symbol, which are compiled unless the disk has them."""
    source = kernel_source(file)
    key = str(compiler_version()), architecture, name, source
    if kept := cache.load("kernel", key):
        symbol, _, image = kept.partition(b" ")
        return image, symbol
    logging.getLogger("dnnbind").debug("compiling %s", name)
    image, symbol = compile_kernel(source, name, architecture)
    cache.store("kernel", key, f"{name} for {architecture}", symbol + b" " + image)
    return image, symbol


def template(name: str, *arguments: Any) -> str:
    """Spell out a C++ template's instance. The headers give each dtype's name to its type."""
    words = (str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return f"{name}<{', '.join(words)}>"


def bits(dtype: DType) -> str:
    """Return the type in which elements are moved unchanged."""
    return f"uint{8 * dtype.itemsize}"


def index_type(*specs: Spec) -> str:
    """Return the narrowest type for these operands' positions and offsets."""
    spans = ((spec.reach[1] - spec.reach[0]) // spec.dtype.itemsize for spec in specs)
    return "int32" if max(*spans, *(spec.size for spec in specs)) < _MOST_FOR_INT32 else "int64"


def ceil_div(count: int, size: int) -> int:
    """Return how many groups of `size` hold `count`."""
    return -(-count // size)


def power_of_two(count: int) -> int:
    """Return the first power of two that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def floor_power_of_two(count: int) -> int:
    """Return the last power of two that is not above `count`."""
    return 1 << count.bit_length() - 1


class Launch:
    """A kernel with its grid and sizes. `numbers` is the `struct` format of the call's numbers."""

    def __init__(
        self,
        kernel: Kernel,
        blocks: int,
        sizes: Sequence[int],
        *,
        threads: int = THREADS,
        numbers: str = "",
    ) -> None:
        self._kernel = kernel
        self._grid = blocks, threads
        self._numbers = struct.Struct(numbers)
        self._zeros = bytes(self._numbers.size)
        self._sizes = struct.pack(f"{len(sizes)}q", *sizes)

    def __call__(self, pointers: Sequence[int], stream: int, numbers: Sequence[float] = ()) -> None:
        """Queue the kernel, whose GPU must be current. Numbers that are left out are 0."""
        head = struct.pack(f"{len(pointers)}Q", *pointers)
        middle = self._numbers.pack(*numbers) if numbers else self._zeros
        self._kernel._launch(*self._grid, head + middle + self._sizes, stream)
