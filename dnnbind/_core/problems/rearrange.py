"""Concatenating, splitting, tiling, padding, gathering and scattering."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import Array, DType, convert
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

PAD_MODES = ("constant", "edge", "reflect", "wrap")
SCATTER_REDUCTIONS = ("add", "multiply", "max", "min")


class Piece(NamedTuple):
    """A copy of one input into the result, starting `offset` bytes in."""

    source: Spec
    target: Spec
    offset: int


@dataclass(frozen=True)
class CopyProblem(Problem):
    """A result that is made of one copy from each input."""

    inputs: tuple[Spec, ...]
    result: Spec

    @property
    def pieces(self) -> list[Piece]:
        raise NotImplementedError


@dataclass(frozen=True)
class ConcatProblem(CopyProblem):
    """The inputs, one after another along an axis."""

    axis: int

    @functools.cached_property
    def starts(self) -> Shape:
        """Where each input starts along the result's axis, and then where the last one ends."""
        axis = self.axis
        return tuple(itertools.accumulate([spec.shape[axis] for spec in self.inputs], initial=0))

    def piece(self, slot: int) -> Piece:
        """Return the copy of one input."""
        spec, start = self.inputs[slot], self.starts[slot] * self.result.strides[self.axis]
        return Piece(spec, *self.result.part(spec.shape, start))

    @property
    def pieces(self) -> list[Piece]:
        return list(map(self.piece, range(len(self.inputs))))


@dataclass(frozen=True)
class TileProblem(CopyProblem):
    """One input, repeated along each of the result's axes."""

    repeats: Shape

    @property
    def pieces(self) -> list[Piece]:
        (given,), result = self.inputs, self.result
        source = given.broadcast((1,) * (len(self.repeats) - len(given.shape)) + given.shape)
        axes = []  # of size, source stride and target stride
        for i, size in enumerate(source.shape):
            axes.append((self.repeats[i], 0, result.strides[i] * size))
            axes.append((size, source.strides[i], result.strides[i]))
        shape, reads, writes = (tuple(axis[k] for axis in axes if axis[0] != 1) for k in range(3))
        return [Piece(given.restrided(shape, reads), result.restrided(shape, writes), 0)]


@dataclass(frozen=True)
class PadProblem(Problem):
    """`x` with so many entries added before and after each axis. The one scalar is the constant."""

    x: Spec
    result: Spec
    widths: tuple[tuple[int, int], ...]
    #: One of `PAD_MODES`.
    mode: str
    #: The 64-bit type in which the scalar arrives. It is stored as `convert` does.
    value_dtype: DType


def filler_of(dtype: DType) -> Array:
    """Return what stands for an entry that does not exist: NaN, or 0 where there is none."""
    return np.zeros((), dtype) if dtype.kind in "biu" else convert(np.array(np.nan), dtype)


@dataclass(frozen=True)
class TakeProblem(Problem):
    """The entries of `a` at `indices` along an axis. An index out of range takes `filler_of`."""

    a: Spec
    indices: Spec
    result: Spec
    axis: int
    #: Whether a negative index counts from the end. If not, all are clamped to the axis instead.
    wraps: bool

    @property
    def length(self) -> int:
        """The number of entries that an index chooses from."""
        return self.a.shape[self.axis]


@dataclass(frozen=True)
class TakeAlongProblem(TakeProblem):
    """Like `TakeProblem`, but `indices` has the axes of `a`, and the other axes broadcast."""

    #: Whether `a` is read as one axis, in row-major order.
    flat: bool

    @property
    def length(self) -> int:
        return self.a.size if self.flat else super().length


@dataclass(frozen=True)
class ScatterProblem(Problem):
    """`a`, with `values` merged into the entries that a `TakeProblem` of the same indices reads.

    An index out of range makes the nearest entry NaN, and is ignored where there is no NaN.
    """

    wraps = True

    a: Spec
    indices: Spec
    values: Spec
    result: Spec
    axis: int
    #: One of `SCATTER_REDUCTIONS`. With ``None``, an entry takes its last value in row-major order.
    reduce: str | None

    @property
    def works_in_place(self) -> bool:  # type: ignore[override]
        """The result may be `a`, but neither of the other inputs."""
        kind = self.result.shape, self.result.dtype
        return all((spec.shape, spec.dtype) != kind for spec in (self.indices, self.values))

    @property
    def length(self) -> int:
        """The number of entries that an index chooses from."""
        return self.a.shape[self.axis]

    @property
    def updates(self) -> Spec:
        """`values`, broadcast to the shape that the take would have."""
        shape, axis = self.a.shape, self.axis
        return self.values.broadcast(shape[:axis] + self.indices.shape + shape[axis + 1 :])


@dataclass(frozen=True)
class BroadcastProblem(Problem):
    """A view of `a` with this shape. It has no results of its own, and no work."""

    outputs = ()

    a: Spec
    shape: Shape


@dataclass(frozen=True)
class SplitProblem(Problem):
    """Views of `a` with these sizes along an axis. It has no results of its own, and no work."""

    outputs = ()

    a: Spec
    sizes: Shape
    axis: int
