"""The two halves of `nonzero`. Between them the host learns how much room the result needs."""

from __future__ import annotations

from dataclasses import dataclass

from dnnbind._core.arguments import Shape
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

#: The elements of a tile. Its bits are a warp's 32 words of 32 bits.
TILE = 1024


@dataclass(frozen=True)
class MarkNonzeroProblem(Problem):
    """A bit for each element of `a`, in row-major order, that is set unless the element is zero.

    `bits` is (tiles, 32) of uint32, lowest bit first. `counts` has, for each tile, how many bits
    are set up to its end. Both are packed.
    """

    outputs = ("bits", "counts")

    a: Spec
    bits: Spec
    counts: Spec


@dataclass(frozen=True)
class ListNonzeroProblem(Problem):
    """The coordinates of the bits that are set, in an array of `shape`.

    The packed result has a row for each axis. Columns that it has to spare are not written.
    """

    bits: Spec
    counts: Spec
    result: Spec
    shape: Shape
