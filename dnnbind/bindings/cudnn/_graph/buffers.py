"""The memory that is given to a plan: reading it quickly, and checking it against its tensor.

``__cuda_array_interface__`` costs more than the launch, and lacks bfloat16 and float8. So the
arrays of dnnbind, PyTorch and CuPy are read through their own attributes.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from dnnbind._core.arguments import Shape
from dnnbind._core.layout import layout_strides, same_strides
from dnnbind._core.spec import Spec
from dnnbind.bindings._arguments import address, capacity
from dnnbind.bindings.cuda._memory import pointer_device
from dnnbind.bindings.cudnn._graph.tensors import GraphTensor, Storage


class Buffer(NamedTuple):
    """What memory says of itself. An address says nothing, and an allocation only its size."""

    nbytes: int | None = None
    #: ``None`` where a type string does not name it.
    dtype: str | None = None
    itemsize: int = 1
    shape: Shape | None = None
    #: In elements.
    strides: Shape = ()
    readonly: bool = False


class Reader(NamedTuple):
    """For one type of memory."""

    #: Returns the address, and traits that are equal for memory that `describe` cannot tell apart.
    read: Callable[[Any], tuple[int, Any]]
    describe: Callable[[Any], Buffer]
    #: Returns the index of its GPU. That of host memory is ``None`` or negative.
    device: Callable[[Any], int | None]


def _read_tensor(tensor: Any) -> tuple[int, tuple[Spec, bool]]:
    view = tensor._view or tensor._open()
    return view.ptr, (view.spec, view.buffer.readonly)


def _describe_tensor(traits: tuple[Spec, bool]) -> Buffer:
    spec, readonly = traits
    return _array(spec.dtype.name, spec.dtype.itemsize, spec.shape, spec.strides, readonly)


def _read_torch(x: Any) -> tuple[int, Any]:
    return x.data_ptr(), (x.dtype, x.shape, x.stride())


def _describe_torch(traits: Any) -> Buffer:
    dtype, shape, strides = traits
    return _array(str(dtype).removeprefix("torch."), dtype.itemsize, shape, strides)


def _read_cupy(x: Any) -> tuple[int, Any]:
    return x.data.ptr, (x.dtype, x.shape, x.strides)


def _describe_cupy(traits: Any) -> Buffer:
    dtype, shape, strides = traits
    return _array(dtype.name, dtype.itemsize, shape, [s // dtype.itemsize for s in strides])


def _read_other(memory: Any) -> tuple[int, Buffer]:
    if (interface := getattr(memory, "__cuda_array_interface__", None)) is None:
        return address(memory), Buffer(capacity(memory))
    typestr, shape, (ptr, readonly) = (interface[key] for key in ("typestr", "shape", "data"))
    itemsize = int(typestr[2:])
    name = None if typestr[1] == "V" or typestr[1:] == "f1" else np.dtype(typestr).name
    strides = [s // itemsize for s in interface.get("strides") or ()] or layout_strides(shape)
    return ptr, _array(name, itemsize, shape, strides, readonly)


def _ask_driver(memory: Any) -> int | None:
    return pointer_device(ptr) if (ptr := address(memory)) < 1 << 64 else None


def _array(
    dtype: str | None, itemsize: int, shape: Any, steps: Any, readonly: bool = False
) -> Buffer:
    shape, steps = tuple(shape), tuple(steps)
    # Sorted, the axes of one block each continue the one before.
    covered = 1
    for stride, size in sorted(_axes(shape, steps)):
        covered *= size * (stride == covered)
    return Buffer(covered * itemsize, dtype, itemsize, shape, steps, readonly)


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        names = {f"{each.__module__}.{each.__name__}" for each in kind.__mro__}
        if hasattr(kind, "_reach"):
            reader = Reader(_read_tensor, _describe_tensor, attrgetter("_view.spec.device.index"))
        elif "torch.Tensor" in names:
            reader = Reader(_read_torch, _describe_torch, methodcaller("get_device"))
        elif "cupy.ndarray" in names:
            reader = Reader(_read_cupy, _describe_cupy, attrgetter("data.device_id"))
        elif kind is int:
            reader = Reader(lambda ptr: (ptr, None), lambda traits: Buffer(), _ask_driver)
        else:
            reader = Reader(_read_other, Buffer._make, _ask_driver)
        return self.setdefault(kind, reader)


#: By the type of the memory.
READERS = _Readers()


def misplaced(what: object, memory: Any, device: int) -> ValueError:
    """Return the error for memory that is not on `device`."""
    index = READERS[type(memory)].device(memory)
    where = "that is not on a GPU" if index is None or index < 0 else f"on cuda:{index}"
    return ValueError(f"{what} was given memory {where}, but the plan is for cuda:{device}")


def check_room(what: object, given: Buffer, nbytes: int, *, written: bool) -> None:
    """Raise if memory is known to be too small, or read-only."""
    if written and given.readonly:
        raise ValueError(f"{what} is written to, but was given read-only memory")
    if given.nbytes is not None and given.nbytes < nbytes:
        has_gaps = not given.nbytes and 0 not in (given.shape or (0,))
        found = "an array with gaps" if has_gaps else given.nbytes
        raise ValueError(f"{what} needs a block of {nbytes} bytes, but was given {found}")


def check_fit(tensor: GraphTensor, given: Buffer) -> None:
    """Raise unless memory can be this tensor."""
    is_flat = given.shape is None or (len(given.shape) == 1 and given.shape != tensor.shape)
    if given.shape is not None:
        if not (_has_dtype(tensor, given) or (is_flat and given.dtype == "uint8")):
            raise ValueError(f"{tensor} was given an array of {given.dtype or 'another dtype'}")
        if not (is_flat or _has_axes(tensor, given.shape, given.strides)):
            raise ValueError(
                f"{tensor} has the strides {tensor.strides}, but was given an array of shape "
                f"{given.shape} with the strides {given.strides}"
            )
    written = tensor._storage is Storage.OUTPUT
    check_room(tensor, given, tensor.nbytes * is_flat, written=written)


def _has_dtype(tensor: GraphTensor, given: Buffer) -> bool:
    """A library that lacks bfloat16 or float8 holds their bits as unsigned integers."""
    name, itemsize = tensor.dtype.name, tensor.dtype.itemsize
    as_bits = name.startswith(("bfloat", "float8")) and given.dtype in (None, f"uint{8 * itemsize}")
    return given.dtype == name or (as_bits and given.itemsize == itemsize)


def _has_axes(tensor: GraphTensor, shape: Shape, strides: Shape) -> bool:
    """Axes of size 1 do not count. An array may have the axes in memory order, as (N, H, W, C)."""
    if shape == tensor.shape:
        return same_strides(shape, strides, tensor.strides)
    own, given = _axes(tensor.shape, tensor.strides), _axes(shape, strides)
    return given in (own, sorted(own, reverse=True))


def _axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    return [(stride, size) for size, stride in zip(shape, strides, strict=True) if size != 1]
