"""Naming an instance of a kernel template, and describing its launch.

Each kernel is a template that is compiled for types, ranks and tile shapes, never for sizes. Its
one parameter is a struct of 8-byte fields: pointers, then the call's scalars, then sizes.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dnnbind._backends.base import Run
from dnnbind._core.spec import Spec
from dnnbind.bindings.cuda import Kernel

THREADS, WARP, SECTOR_BYTES = 256, 32, 32
#: Below this many elements a launch takes about as long as the memory traffic. Such a problem gets
#: a general kernel, as fitting one to its sizes would cost a compilation and gain little.
SMALL_PROBLEM = 1 << 20
#: The 8-byte fields that fit the 4 KiB of parameters which every GPU and driver allows.
PARAMETER_FIELDS = 512
# Leaves room for a loop's last step past the end.
_MAX_FOR_INT32 = 2**31 - 2**26
#: Likewise for positions along an axis with a border, whose period is twice the axis.
MAX_BORDERED_FOR_INT32 = 2**29


def template(name: str, *arguments: Any) -> str:
    """Spell out a C++ template's instance. The headers give each dtype's name to its type."""
    words = (str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return f"{name}<{', '.join(words)}>"


def index_type(*specs: Spec) -> str:
    """Return the narrowest type for these operands' positions and offsets."""
    spans = ((spec.reach[1] - spec.reach[0]) // spec.dtype.itemsize for spec in specs)
    return "int32" if max(*spans, *(spec.size for spec in specs)) < _MAX_FOR_INT32 else "int64"


def float_fields(values: Any) -> list[int]:
    """Return the fields that hold an array of floats, or Python's floats as doubles."""
    data = np.asarray(values).tobytes()
    return [field for (field,) in struct.iter_unpack("q", data + bytes(-len(data) % 8))]


def ceil_div(count: int, size: int) -> int:
    """Return how many groups of `size` hold `count`."""
    return -(-count // size)


def round_up(count: int, step: int) -> int:
    """Return the first multiple of `step` that is not below `count`."""
    return ceil_div(count, step) * step


def even_share(count: int, most: int) -> int:
    """Return the size of the fewest even parts, of at most `most`, that hold `count`."""
    return ceil_div(count, ceil_div(count, most))


def power_of_two(count: int) -> int:
    """Return the first power of two that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def floor_power_of_two(count: int) -> int:
    """Return the last power of two that is not above `count`."""
    return 1 << count.bit_length() - 1


class KernelLaunch(NamedTuple):
    """A kernel with its grid and sizes."""

    kernel: Kernel
    blocks: int
    sizes: Sequence[int]
    threads: int = THREADS
    #: The `struct` format of the call's first scalars. Pad bytes stand for zeros.
    scalars: str = ""
    #: The dynamic shared memory of a block.
    shared_bytes: int = 0

    def bind(self, pointers: int) -> Run:
        """Return the function that launches the kernel on so many addresses."""
        sizes = struct.pack(f"{len(self.sizes)}q", *self.sizes)
        grid = self.blocks, self.threads, self.shared_bytes
        return self.kernel._launcher(grid, pointers, self.scalars, sizes).run
