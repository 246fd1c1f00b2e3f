"""A strided window on a buffer, and the ways of deriving one from another."""

from __future__ import annotations

from typing import Any

import numpy as np

from dnnbind._core.arguments import Shape, integer
from dnnbind._core.buffer import Buffer
from dnnbind._core.dtypes import UINT8, Array
from dnnbind._core.layout import broadcasts_to, layout_strides, reshaped_strides
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, make_spec


class View:
    """The address of a first element, a spec, and the buffer that keeps them valid."""

    __slots__ = ("buffer", "ptr", "spec")

    def __init__(self, buffer: Buffer, ptr: int, spec: Spec) -> None:
        self.buffer = buffer
        self.ptr = ptr
        self.spec = spec

    def restride(
        self, shape: Shape, strides: Shape, offset: int = 0, channels_last: bool | None = None
    ) -> View:
        """Return another view of the same memory, starting `offset` elements further."""
        old = self.spec
        ptr = self.ptr + offset * old.dtype.itemsize
        spec = make_spec(shape, strides, old.dtype, old.device, ptr % FULL_ALIGNMENT, channels_last)
        return View(self.buffer, ptr, spec)

    def seen_as(self, spec: Spec, offset: int = 0) -> View:
        """Return the memory from `offset` bytes on, under another spec."""
        return View(self.buffer, self.ptr + offset, spec)

    def owning(self) -> View:
        """Return the same memory in a view that may be kept after the call."""
        return View(self.buffer.owning(), self.ptr, self.spec)

    def coincides(self, other: View) -> bool:
        """Tell whether the two are the same memory, element for element."""
        mine, theirs = self.spec, other.spec
        alike = (self.ptr, mine.shape, mine.dtype) == (other.ptr, theirs.shape, theirs.dtype)
        return alike and mine.has_strides(theirs.strides)

    def overlaps(self, other: View) -> bool:
        """Tell whether the two address ranges meet. Host and GPUs share one address space."""
        (low, high), (other_low, other_high) = self.spec.reach, other.spec.reach
        return self.ptr + low < other.ptr + other_high and other.ptr + other_low < self.ptr + high

    def index(self, key: Any) -> View:
        """Apply NumPy's basic indexing."""
        entries = _expand_ellipsis(key if isinstance(key, tuple) else (key,), len(self.spec.shape))
        axes = iter(enumerate(zip(self.spec.shape, self.spec.strides, strict=True)))
        shape, strides, offset = [], [], 0
        for entry in entries:
            if entry is None:
                shape.append(1)
                strides.append(0)
                continue
            axis, (size, stride) = next(axes)
            if isinstance(entry, slice):
                picked = range(size)[entry]
                shape.append(len(picked))
                strides.append(stride * picked.step if len(picked) > 1 else stride)
                offset += stride * picked.start if picked else 0
            elif -size <= entry < size:
                offset += stride * (entry % size)
            else:
                raise IndexError(f"index {entry} is out of range for axis {axis} of size {size}")
        hint = self.spec.channels_last if len(shape) == len(self.spec.shape) else None
        return self.restride(tuple(shape), tuple(strides), offset, hint)

    def permute(self, axes: Shape, channels_last: bool | None = None) -> View:
        """Reorder the axes."""
        shape, strides = self.spec.shape, self.spec.strides
        if sorted(a + len(shape) if a < 0 else a for a in axes) != list(range(len(shape))):
            raise ValueError(f"axes {axes} must name each of the {len(shape)} axes once")
        permuted = tuple(shape[a] for a in axes), tuple(strides[a] for a in axes)
        return self.restride(*permuted, 0, channels_last)

    def broadcast(self, shape: Shape) -> View:
        """Repeat along new or size-1 axes, as the right side of a NumPy assignment does."""
        if self.spec.shape == shape:
            return self
        check_broadcast(self.spec.shape, shape)
        return self.seen_as(self.spec.broadcast(shape))

    def reshape(self, shape: Shape) -> View | None:
        """Regroup the elements in row-major order; ``None`` if no strides can express that."""
        if self.spec.is_packed(False):
            return self.restride(shape, layout_strides(shape))
        strides = reshaped_strides(self.spec.shape, self.spec.strides, shape)
        return None if strides is None else self.restride(shape, strides)

    def as_bytes(self) -> View:
        """Return the same memory as uint8, with one more axis for the bytes of each element."""
        old, width = self.spec, self.spec.dtype.itemsize
        strides = (*(stride * width for stride in old.strides), 1)
        spec = make_spec((*old.shape, width), strides, UINT8, old.device, self.ptr % FULL_ALIGNMENT)
        return View(self.buffer, self.ptr, spec)

    def numpy(self) -> Array:
        """Return a NumPy view of host memory that keeps the buffer alive."""
        return np.asarray(ArrayInterface(self)).view(self.spec.dtype)


class ArrayInterface:
    """Exposes a view to NumPy, as unsigned integers of its item size."""

    def __init__(self, view: View) -> None:
        spec = view.spec
        view.buffer.require_memory()
        self.buffer = view.buffer
        self.__array_interface__ = {
            "version": 3,
            "shape": spec.shape,
            "strides": tuple(stride * spec.dtype.itemsize for stride in spec.strides),
            "typestr": f"=u{spec.dtype.itemsize}",
            # NumPy treats a null pointer specially. Only an empty array gets the dummy address.
            "data": (view.ptr or FULL_ALIGNMENT, view.buffer.readonly),
        }


def check_broadcast(shape: Shape, target: Shape) -> None:
    """Raise unless an array of `shape` can be assigned to one of `target`."""
    if not broadcasts_to(shape, target):
        raise ValueError(f"cannot broadcast shape {shape} to {target}")


def _expand_ellipsis(key: tuple[Any, ...], rank: int) -> list[int | slice | None]:
    entries = [_basic_index(entry) for entry in key]
    used = sum(entry is not None and entry is not ... for entry in entries)
    if used > rank:
        raise IndexError(f"{used} indices for a tensor of {rank} axes")
    if entries.count(...) > 1:
        raise IndexError("an index can hold one ellipsis at most")
    at = entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = [slice(None)] * (rank - used)
    return entries


def _basic_index(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    try:
        return integer("index", entry)
    except TypeError:
        raise IndexError(
            f"an index is an integer, a slice, ... or None, not {type(entry).__name__}"
        ) from None
