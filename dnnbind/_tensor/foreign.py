"""Viewing other libraries' arrays in place."""

from __future__ import annotations

import array
import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from dnnbind._backends import HOST, backend_for
from dnnbind._core.arguments import Shape, stream_handle
from dnnbind._core.buffer import Buffer, Queue
from dnnbind._core.device import Device
from dnnbind._core.dtypes import UINT8, Array, DType, as_dtype
from dnnbind._core.layout import layout_strides
from dnnbind._core.spec import FULL_ALIGNMENT, make_spec
from dnnbind._core.view import View
from dnnbind._runtime.devices import default_device
from dnnbind._runtime.transfer import copy
from dnnbind._tensor.frameworks import cupy_queue, is_instance, torch_queue
from dnnbind._tensor.literals import is_literal, literal_array
from dnnbind.bindings import _dlpack
from dnnbind.bindings.cuda._memory import pointer_device


class Imported(NamedTuple):
    """A foreign array as a view. A host array's spec has no device: it follows the others."""

    view: View
    #: Whether `view` is a copy, so that writing to it does not reach the array.
    copied: bool = False
    #: The array's own bytes, if it was copied only because no spec can describe them.
    raw: View | None = None
    #: The current stream of the array's framework.
    queue: Queue | None = None

    def write_back(self, queue: Queue) -> None:
        """Carry what was written to `view` over to the array."""
        if self.raw:
            copy(self.raw, self.view.as_bytes(), queue)


def import_array(obj: Any, dtype: DType | None = None) -> Imported:
    """View anything array-like. `dtype` applies to literals alone."""
    if isinstance(obj, np.ndarray):
        return _from_numpy(obj)
    if is_instance(obj, "torch", "Tensor"):
        return _from_torch(obj)
    if is_instance(obj, "cupy", "ndarray"):
        return _from_cupy(obj)
    if is_literal(obj):
        return _from_numpy(literal_array(obj, dtype))._replace(copied=True)
    if hasattr(obj, "__dlpack__"):
        return _from_dlpack(obj)
    if (interface := getattr(obj, "__cuda_array_interface__", None)) is not None:
        return _from_cuda_interface(obj, interface)
    values = np.asarray(obj)
    if values.dtype.kind in "OSU":
        raise TypeError(f"expected an array, a nested list or a number, not {type(obj).__name__}")
    in_place = isinstance(obj, memoryview | bytearray | array.array) or (
        hasattr(obj, "__array_interface__") and not isinstance(obj, np.generic)
    )
    return _from_numpy(values) if in_place else _from_numpy(values)._replace(copied=True, raw=None)


def note_write(obj: Any) -> None:
    """Tell an array's framework that it was written to, so that autograd notices stale values."""
    if is_instance(obj, "torch", "Tensor"):
        sys.modules["torch"].autograd.graph.increment_version(obj)


def _from_numpy(values: Array) -> Imported:
    if is_instance(values, "numpy.ma", "MaskedArray") and np.ma.is_masked(values):
        raise TypeError("a masked array would lose its mask; pass its .filled(value)")
    buffer = Buffer(HOST.default_queue, values, readonly=not values.flags.writeable)
    return _describe(buffer, values.ctypes.data, values.shape, values.strides, values.dtype, None)


def _from_torch(tensor: Any) -> Imported:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            "this PyTorch tensor requires grad, which dnnbind would not record; pass "
            "tensor.detach(), or use dnnbind.integrations.torch for autograd"
        )
    if tensor.layout is not torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(
            f"a {tensor.layout} tensor on {tensor.device} is not dense memory of the CPU or a "
            "CUDA GPU; convert it first"
        )
    if tensor.is_neg():
        return _from_torch(tensor.resolve_neg())._replace(copied=True)
    try:
        storage, shape, strides = tensor.untyped_storage(), tuple(tensor.shape), tensor.stride()
        ptr = tensor.data_ptr()
        has_memory = 0 in shape or ptr > tensor.storage_offset() * tensor.element_size()
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise TypeError(
            f"this {type(tensor).__name__} has no memory of its own to read: it is fake, nested, "
            "wrapped or freed; pass a plain tensor"
        )
    device = _gpu(tensor.get_device()) if tensor.is_cuda else None
    queue = torch_queue(backend_for(device)) if device else None
    spec = make_spec(shape, strides, _torch_dtype(tensor.dtype), device, ptr % FULL_ALIGNMENT)
    # The storage is the owner, as assigning to `.data` points the tensor at another.
    return Imported(View(_borrow(storage, queue), ptr, spec), queue=queue)


@functools.cache
def _torch_dtype(dtype: Any) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def _from_cupy(values: Any) -> Imported:
    device = _gpu(values.data.device_id)
    queue = cupy_queue(backend_for(device))
    layout = values.data.ptr, values.shape, values.strides, values.dtype
    return _describe(_borrow(values, queue), *layout, device)._replace(queue=queue)


def _from_dlpack(obj: Any) -> Imported:
    kind, index = obj.__dlpack_device__()
    if kind not in (_dlpack.CPU, _dlpack.CUDA_PINNED, _dlpack.CUDA, _dlpack.CUDA_MANAGED):
        raise TypeError(f"DLPack device type {kind} is neither the CPU nor a CUDA GPU")
    device = _gpu(index) if kind in (_dlpack.CUDA, _dlpack.CUDA_MANAGED) else None
    # The producer's stream is unknown, so it is asked to order its work before the legacy one.
    queue, stream = (backend_for(device).default_queue, {"stream": 1}) if device else (None, {})
    try:
        capsule = obj.__dlpack__(max_version=_dlpack.VERSION, **stream)
    except TypeError:  # from before DLPack 1.0
        capsule = obj.__dlpack__(**stream)
    contents = _dlpack.read(capsule)
    buffer = _borrow(capsule, queue, contents.readonly or is_instance(obj, "jax", "Array"))
    buffer.pinned = kind == _dlpack.CUDA_PINNED
    strides = tuple(stride * contents.dtype.itemsize for stride in contents.strides)
    imported = _describe(buffer, contents.ptr, contents.shape, strides, contents.dtype, device)
    return imported._replace(copied=True, raw=None) if contents.copied else imported


def _from_cuda_interface(obj: Any, interface: dict[str, Any]) -> Imported:
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask; fill the masked elements first")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and "bfloat16" in str(getattr(obj, "dtype", "")):
        dtype = as_dtype("bfloat16")
    shape, (ptr, readonly) = tuple(map(int, interface["shape"])), interface["data"]
    strides = interface.get("strides") or [s * dtype.itemsize for s in layout_strides(shape)]
    index = pointer_device(ptr or 0)
    device = _gpu(default_device().index or 0 if index is None else index)
    backend = backend_for(device)
    handle = interface.get("stream") or 0
    theirs = backend.adopt_queue(handle, _stream_object(obj, handle))
    # A handle that only the array keeps alive is waited for, but gets none of our work.
    queue = theirs if theirs.anchored and theirs.handle else None
    buffer = _borrow(obj, queue or backend.default_queue, readonly)
    buffer.shared = (theirs,)
    imported = _describe(buffer, ptr or 0, shape, tuple(map(int, strides)), dtype, device)
    return imported._replace(queue=queue)


def _stream_object(obj: Any, handle: int) -> Any:
    """Return the stream of that handle, if the array holds it as Numba's do."""
    stream = getattr(obj, "stream", None)
    return (
        stream if hasattr(stream, "__cuda_stream__") and stream_handle(stream) == handle else None
    )


@functools.cache
def _gpu(index: int) -> Device:
    return Device(f"cuda:{index}")


def _borrow(owner: Any, queue: Queue | None, readonly: bool = False) -> Buffer:
    """Return a buffer for GPU memory that its owner uses on `queue`, or for host memory."""
    buffer = Buffer(queue or HOST.default_queue, owner, readonly=readonly)
    buffer.shared = (queue,) if queue else ()
    return buffer


def _describe(
    buffer: Buffer, ptr: int, shape: Shape, byte_strides: Shape, given: DType, device: Device | None
) -> Imported:
    """View memory by its strides in bytes. It is repacked if unaligned or in foreign byte order."""
    dtype, width = as_dtype(given), given.itemsize
    aligned = all(s % width == 0 or n == 1 for n, s in zip(shape, byte_strides, strict=True))
    if (given.isnative and aligned and ptr % width == 0) or 0 in shape:
        strides = tuple([stride // width for stride in byte_strides])
        spec = make_spec(shape, strides, dtype, device, ptr % FULL_ALIGNMENT)
        return Imported(View(buffer, ptr, spec))
    first, step = (ptr, 1) if given.isnative else (ptr + width - 1, -1)
    spec = make_spec((*shape, width), (*byte_strides, step), UINT8, device, first % FULL_ALIGNMENT)
    raw, queue = View(buffer, first, spec), buffer.users[0]
    packed = make_spec(shape, byte_strides, dtype, device).packed(device)
    view = backend_for(device).allocate(packed, queue)
    copy(view.as_bytes(), raw, queue)
    return Imported(view, copied=True, raw=raw)
