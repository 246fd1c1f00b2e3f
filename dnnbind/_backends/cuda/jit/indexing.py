"""A kernel's index space, with each operand's strides."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from dnnbind._backends.cuda.jit.launch import ceil_div, template
from dnnbind._core.arguments import Shape
from dnnbind._core.spec import FULL_ALIGNMENT, Spec


class Axes(NamedTuple):
    """At least one axis, innermost first. `strides` has one entry per operand."""

    shape: Shape
    strides: tuple[Shape, ...]

    @classmethod
    def of(cls, specs: Sequence[Spec], only: Container[int] | None = None) -> Axes:
        """Collapse the operands' axes as far as possible, in the memory order of the first."""
        shape: list[int] = []
        columns: list[Shape] = []
        for axis in reversed(specs[0].order):
            size, column = specs[0].shape[axis], tuple(spec.strides[axis] for spec in specs)
            if size == 1 or (only is not None and axis not in only):
                continue
            if shape and column == tuple(stride * shape[-1] for stride in columns[-1]):
                shape[-1] *= size
            else:
                shape.append(size)
                columns.append(column)
        if not shape:
            return cls((1,), ((0,),) * len(specs))
        return cls(tuple(shape), tuple(zip(*columns, strict=True)))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def fields(self) -> Shape:
        """The fields of the struct `Axes` in indexing.cuh."""
        strides = (stride for row in self.strides for stride in row)
        return (self.size, *self.shape, *map(divider, self.shape), *strides)

    @property
    def inner_strides(self) -> Shape:
        """Each operand's stride along the innermost axis."""
        return tuple(row[0] for row in self.strides)

    def chunked(self, width: int) -> Axes:
        """Return the axes in units of chunks: `width` elements along the innermost axis."""
        shape = (ceil_div(self.shape[0], width), *self.shape[1:])
        return Axes(shape, tuple((row[0] * width, *row[1:]) for row in self.strides))

    def widest_chunk(self, specs: Sequence[Spec], others: Sequence[int] = ()) -> int:
        """Return the widest vector that tiles `specs`, the first operands, without a remainder.

        `others` are any further strides that must keep the vectors aligned.
        """
        rows = self.strides[: len(specs)]
        if any(row[0] != 1 for row in rows):
            return 1
        outer = (stride for row in rows for stride in row[1:])
        return math.gcd(self.shape[0], *outer, *others, *map(aligned_elements, specs))


def index_space(specs: Sequence[Spec], guide: Spec, shape: Shape, steps: Mapping[int, int]) -> Axes:
    """Return the axes of `shape`, in the memory order of `guide`, with each operand's strides.

    Along an axis in `steps` those are 0, and a further row gives the position, in such steps.
    """
    guide, every = guide.packed(None, shape=shape), range(len(shape))
    rows = [tuple(0 if axis in steps else spec.strides[axis] for axis in every) for spec in specs]
    rows += [tuple(step * (axis == own) for axis in every) for own, step in steps.items()]
    axes = Axes.of([guide, *(guide.restrided(shape, strides) for strides in rows)])
    return axes._replace(strides=axes.strides[1:])


def access(spec: Spec, strides: Shape, width: int) -> str:
    """Return the `Access` of indexing.cuh, for chunks that lie along the first of these strides."""
    if strides[0] == 0:
        return "REPEATED"
    whole_rows = all(stride % width == 0 for stride in strides[1:])
    aligned = spec.alignment >= min(width * spec.dtype.itemsize, FULL_ALIGNMENT)
    return "VECTOR" if strides[0] == 1 and aligned and whole_rows else "STRIDED"


def operand(spec: Spec, strides: Shape, width: int, is_invariant: bool = False) -> str:
    """Return the `Loaded` of indexing.cuh, which `load` takes."""
    return template("Loaded", spec.dtype, access(spec, strides, width), is_invariant)


def aligned_elements(spec: Spec) -> int:
    """Return the widest vector, in elements, that an operand's alignment allows."""
    return spec.alignment // spec.dtype.itemsize


def widest_vector(spec: Spec, axis: int) -> int:
    """Return the widest aligned vector that tiles an axis; 1 unless that is contiguous."""
    others = (s for i, s in enumerate(spec.strides) if i != axis and spec.shape[i] > 1)
    widest = math.gcd(spec.shape[axis], aligned_elements(spec), *others)
    return widest if spec.strides[axis] == 1 else 1


def coarse_width(width: int, widest: int, itemsize: int) -> int:
    """Narrow a vector that is below the `widest` to 4 bytes at most, so that sizes share kernels.

    Loads of 4 bytes saturate the memory bandwidth too, as long as a thread has several in flight.
    """
    return widest if width >= widest else min(width, ceil_div(4, itemsize))


def divider(size: int) -> int:
    """Return the magic number, and above it the shift, that divide an int32 >= 0 by `size`."""
    shift = (size - 1).bit_length()
    excess = (1 << shift) - size
    return shift << 32 | ((excess << 32) // size + 1) & 0xFFFFFFFF
