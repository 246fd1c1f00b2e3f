"""The memory that is given to a plan: reading it quickly, and checking it against its tensor.

``__cuda_array_interface__`` costs more than the launch, and lacks bfloat16 and float8. So the
arrays of dnnbind, PyTorch and CuPy are read through their own attributes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dnnbind._core.arguments import Shape
from dnnbind._core.layout import layout_strides, same_strides
from dnnbind._core.spec import Spec
from dnnbind.bindings._arguments import address, capacity
from dnnbind.bindings.cudnn._graph.tensors import GraphTensor, Storage

_HOST = -1


class Buffer(NamedTuple):
    """What memory says of itself. An address says nothing, and an allocation only its size."""

    nbytes: int | None = None
    #: ``None`` where a type string does not name it.
    dtype: str | None = None
    itemsize: int = 1
    shape: Shape | None = None
    #: In elements.
    strides: Shape = ()
    #: The GPU's index, or `_HOST`.
    device: int | None = None
    readonly: bool = False


class Reader(NamedTuple):
    """For one type of memory."""

    #: Returns the address, and traits that are equal for memory that `describe` cannot tell apart.
    read: Callable[[Any], tuple[int, Any]]
    describe: Callable[[Any], Buffer]


def _read_tensor(tensor: Any) -> tuple[int, Spec]:
    view = tensor._open()
    return view.ptr, view.spec


def _describe_tensor(spec: Spec) -> Buffer:
    device = spec.device.index if spec.device and spec.on_gpu else _HOST
    return _array(spec.dtype.name, spec.dtype.itemsize, spec.shape, spec.strides, device)


def _read_torch(x: Any) -> tuple[int, Any]:
    return x.data_ptr(), (x.dtype, x.shape, x.stride(), x.get_device())


def _describe_torch(traits: Any) -> Buffer:
    dtype, shape, strides, device = traits
    return _array(str(dtype).removeprefix("torch."), dtype.itemsize, shape, strides, device)


def _read_cupy(x: Any) -> tuple[int, Any]:
    data = x.data
    return data.ptr, (x.dtype, x.shape, x.strides, data.device_id)


def _describe_cupy(traits: Any) -> Buffer:
    dtype, shape, strides, device = traits
    return _array(dtype.name, dtype.itemsize, shape, [s // dtype.itemsize for s in strides], device)


def _read_other(memory: Any) -> tuple[int, Buffer]:
    if (interface := getattr(memory, "__cuda_array_interface__", None)) is None:
        return address(memory), Buffer(capacity(memory))
    typestr, shape, (ptr, readonly) = (interface[key] for key in ("typestr", "shape", "data"))
    itemsize = int(typestr[2:])
    name = None if typestr[1] == "V" or typestr[1:] == "f1" else np.dtype(typestr).name
    strides = [s // itemsize for s in interface.get("strides") or ()] or layout_strides(shape)
    return ptr, _array(name, itemsize, shape, strides, None)._replace(readonly=readonly)


def _array(dtype: str | None, itemsize: int, shape: Any, steps: Any, device: int | None) -> Buffer:
    shape, steps = tuple(shape), tuple(steps)
    is_block = _runs(shape, steps) in ([], [(1, math.prod(shape))])
    return Buffer(math.prod(shape) * itemsize * is_block, dtype, itemsize, shape, steps, device)


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        names = {f"{each.__module__}.{each.__name__}" for each in kind.__mro__}
        if hasattr(kind, "_reach"):
            reader = Reader(_read_tensor, _describe_tensor)
        elif "torch.Tensor" in names:
            reader = Reader(_read_torch, _describe_torch)
        elif "cupy.ndarray" in names:
            reader = Reader(_read_cupy, _describe_cupy)
        elif kind is int:
            reader = Reader(lambda ptr: (ptr, None), lambda traits: Buffer())
        else:
            reader = Reader(_read_other, Buffer._make)
        return self.setdefault(kind, reader)


#: By the type of the memory.
READERS = _Readers()


def check_place(what: str, given: Buffer, nbytes: int, device: int, *, written: bool) -> None:
    """Raise if memory is known to be elsewhere than on `device`, too small, or read-only."""
    if given.device not in (None, device):
        where = "the host" if given.device == _HOST else f"cuda:{given.device}"
        raise ValueError(f"{what} was given memory on {where}, but the plan is for cuda:{device}")
    if written and given.readonly:
        raise ValueError(f"{what} is written to, but was given read-only memory")
    if given.nbytes is not None and given.nbytes < nbytes:
        raise ValueError(f"{what} needs a block of {nbytes} bytes, but was given {given.nbytes}")


def check_fit(tensor: GraphTensor, given: Buffer, device: int) -> None:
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
    check_place(repr(tensor), given, tensor.nbytes * is_flat, device, written=written)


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


def _runs(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """Return the stride and size of each axis, once those that continue one another are merged."""
    runs: list[tuple[int, int]] = []
    for stride, size in sorted(_axes(shape, strides)):
        if runs and stride == math.prod(runs[-1]):
            runs[-1] = runs[-1][0], runs[-1][1] * size
        else:
            runs.append((stride, size))
    return runs
