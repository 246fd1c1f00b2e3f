"""A graph's blocks of memory, and the views through which its nodes use them."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from dnnbind._core.arguments import Shape
from dnnbind._core.layout import packed_strides, reshaped_strides
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, make_spec


class Role(enum.Enum):
    """Where a value lives."""

    #: In the arena, while it is needed.
    TEMPORARY = enum.auto()
    #: In new memory, which a call returns.
    RESULT = enum.auto()
    #: In an argument, or in an array that the function closes over.
    EXTERNAL = enum.auto()
    #: In memory that is filled once, and that all programs of a function share. But see
    #: `weight_updates`.
    CONSTANT = enum.auto()


@dataclass(eq=False)
class Value:
    """An aligned block of bytes. No two values share memory that a node writes."""

    nbytes: int
    role: Role = Role.TEMPORARY


class Ref(NamedTuple):
    """A strided view of a value, from `offset` bytes on."""

    value: Value
    offset: int
    spec: Spec

    @classmethod
    def new(cls, spec: Spec) -> Ref:
        """Return all of a new value, which has the shape, dtype and memory order of `spec`."""
        return cls(Value(spec.nbytes), 0, spec.packed(spec.device))

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def is_whole(self) -> bool:
        """Whether it holds each byte of its value once."""
        return self.spec.nbytes == self.value.nbytes and self.spec.is_dense

    @property
    def is_broadcast(self) -> bool:
        return any(n > 1 and not s for n, s in zip(self.shape, self.spec.strides, strict=True))

    @property
    def innermost(self) -> int | None:
        """The axis along which neighbours are closest in memory, if any has neighbours."""
        moving = (axis for axis in reversed(self.spec.order) if self.spec.strides[axis])
        return next((axis for axis in moving if self.shape[axis] > 1), None)

    def same_as(self, other: Ref) -> bool:
        """Tell whether the two are the same memory, element for element."""
        mine, theirs = self.spec, other.spec
        alike = (*self[:2], mine.shape, mine.dtype) == (*other[:2], theirs.shape, theirs.dtype)
        return alike and mine.has_strides(theirs.strides)

    def restrided(self, shape: Shape, strides: Shape, start: int = 0) -> Ref:
        """Return another view of the value, which begins `start` elements further."""
        old = self.spec
        offset = self.offset + start * old.dtype.itemsize
        fields = old.dtype, old.device, offset % FULL_ALIGNMENT
        hint = old.channels_last if len(shape) == len(old.shape) else None
        spec = make_spec(shape, strides, *fields, hint)
        # Axes of size 1 get their usual strides, so that equal work shares a plan.
        if spec.is_dense:
            spec = make_spec(shape, packed_strides(shape, spec.order), *fields, spec.channels_last)
        return Ref(self.value, offset, spec)

    def permuted(self, axes: Shape) -> Ref:
        strides = self.spec.strides
        return self.restrided(tuple(self.shape[a] for a in axes), tuple(strides[a] for a in axes))

    def transposed(self) -> Ref:
        """Return the view with the last two axes swapped."""
        *batch, rows, columns = range(len(self.shape))
        return self.permuted((*batch, columns, rows))

    def reshaped(self, shape: Shape) -> Ref | None:
        """Regroup as many elements, in row-major order; ``None`` if no strides can express that."""
        strides = reshaped_strides(self.shape, self.spec.strides, shape)
        return None if strides is None else self.restrided(shape, strides)

    def broadcast(self, shape: Shape) -> Ref:
        return self._replace(spec=self.spec.broadcast(shape))

    def along(self, axis: int, shape: Shape) -> Ref:
        """Repeat a vector along all other axes of a shape."""
        (stride,) = self.spec.strides
        return self.restrided(shape, tuple(stride * (a == axis) for a in range(len(shape))))

    def vector(self, axes: Shape) -> Ref | None:
        """Return the view with only these axes, if it merely repeats along the others."""
        strides = self.spec.strides
        if any(n > 1 and strides[a] and a not in axes for a, n in enumerate(self.shape)):
            return None
        return self.permuted(axes)

    def rebased(self, frame: Ref, onto: Ref) -> Ref | None:
        """Return the view that is to `onto` what this view is to `frame`, if strides can say that.

        `frame` is all of this view's value, and `onto` any view of the frame's shape. So if `onto`
        holds what the frame does, the result holds what this view does.
        """
        if self.same_as(frame):
            return onto
        if self.spec.dtype != frame.spec.dtype or not self.spec.size:
            return None
        axes = zip(frame.spec.strides, frame.shape, onto.spec.strides, strict=True)
        walk = _Walk(sorted((axis for axis in axes if axis[1] > 1), reverse=True))
        start = walk.begin((self.offset - frame.offset) // frame.spec.dtype.itemsize)
        strides = tuple(map(walk.stride_for, self.shape, self.spec.strides))
        if None in strides or not walk.stays_inside():
            return None
        return onto.restrided(self.shape, tuple(each or 0 for each in strides), start)


class _Walk:
    """Follows a view through a frame's axes, outermost first: (stride, size, new stride)."""

    def __init__(self, axes: list[tuple[int, int, int]]) -> None:
        self._axes = axes

    def begin(self, start: int) -> int:
        """Take the position of the view's first element, and return its new one."""
        self._lowest = [start // stride % size for stride, size, _ in self._axes]
        self._highest = self._lowest.copy()
        return sum(index * new for index, (_, _, new) in zip(self._lowest, self._axes, strict=True))

    def stride_for(self, count: int, stride: int) -> int | None:
        """Return the new stride of an axis of the view, which may span several of the frame."""
        result, passed = 0, 1
        while count > 1 and stride:
            at = next((i for i, axis in enumerate(self._axes) if axis[0] <= abs(stride)), None)
            if at is None:
                return None
            own, size, new = self._axes[at]
            step, rest = divmod(stride, own)
            taken = count if abs(step) * (count - 1) < size else size // abs(step)
            result = step * new if passed == 1 else result
            if rest or taken < 2 or count % taken or step * new != result * passed:
                return None
            (self._highest if step > 0 else self._lowest)[at] += step * (taken - 1)
            count, stride, passed = count // taken, stride * taken, passed * taken
        return result

    def stays_inside(self) -> bool:
        """Tell whether no index runs past its axis, into the next."""
        ranges = zip(self._lowest, self._highest, self._axes, strict=True)
        return all(low >= 0 and high < size for low, high, (_, size, _) in ranges)
