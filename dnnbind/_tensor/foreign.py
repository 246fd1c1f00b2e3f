"""Viewing other libraries' arrays in place."""

from __future__ import annotations

import array
import functools
import math
import re
from typing import Any, NamedTuple

import numpy as np

from dnnbind._backends import HOST, backend_for
from dnnbind._core.arguments import Shape, stream_handle
from dnnbind._core.buffer import Buffer, borrowed
from dnnbind._core.capture import refuse_in_capture
from dnnbind._core.device import Device, gpu
from dnnbind._core.dtypes import UINT8, Array, DType, as_dtype
from dnnbind._core.layout import layout_strides
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, make_spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._runtime.devices import default_device
from dnnbind._runtime.transfer import copy, empty
from dnnbind._tensor import pytorch
from dnnbind._tensor.frameworks import GPU_IMPORTERS, cupy_stream, is_instance
from dnnbind._tensor.literals import is_literal, literal_array
from dnnbind.bindings import _dlpack
from dnnbind.bindings.cuda._memory import pointer_device

_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__", "__array__")
# By a typestr without its byte order, the names of the dtypes that it may stand for.
_OPAQUE_TYPES = {"V2": "bfloat16", "V1": r"float8_\w+", "f1": r"float8_\w+"}


class Imported(NamedTuple):
    """A foreign array as a view. A host array's spec has no device: it follows the others."""

    view: View
    #: Whether `view` is a copy, so that writing to it does not reach the array.
    copied: bool = False
    #: The array's own bytes, if it was copied only because no spec can describe them.
    raw: View | None = None
    #: The current stream of the array's framework.
    current_stream: DeviceStream | None = None

    def write_back(self, stream: DeviceStream) -> None:
        """Carry what was written to `view` over to the array."""
        if self.raw:
            copy(self.raw, self.view.as_bytes(), stream)


def is_array(obj: Any) -> bool:
    """Tell whether `obj` has one of the array protocols. NumPy's scalars count as numbers."""
    return not isinstance(obj, np.generic | type) and any(hasattr(obj, name) for name in _PROTOCOLS)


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


def _from_numpy(values: Array) -> Imported:
    if is_instance(values, "numpy.ma", "MaskedArray") and np.ma.is_masked(values):
        raise TypeError("a masked array would lose its mask; pass its .filled(value)")
    buffer = Buffer(HOST.default_stream, values, readonly=not values.flags.writeable)
    return _describe(buffer, values.ctypes.data, values.shape, values.strides, values.dtype, None)


def _from_torch(tensor: Any) -> Imported:
    if tensor.is_neg():
        refuse_in_capture("resolving a PyTorch tensor's lazy negation")
        return _from_torch(tensor.resolve_neg())._replace(copied=True)
    view = pytorch.view_tensor(tensor)
    return Imported(view, current_stream=view.buffer.users[0] if view.spec.on_gpu else None)


def _from_cupy(values: Any) -> Imported:
    GPU_IMPORTERS[type(values)] = _view_cupy
    buffer, ptr, device = _borrow_from_cupy(values)
    fields = values.shape, values.strides, values.dtype
    return _describe(buffer, ptr, *fields, device, buffer.users[0])


def _view_cupy(values: Any) -> View | None:
    buffer, ptr, device = _borrow_from_cupy(values)
    spec = _spec_of(values.shape, values.strides, values.dtype, device, ptr % FULL_ALIGNMENT)
    return View(buffer, ptr, spec) if spec else None


def _borrow_from_cupy(values: Any) -> tuple[Buffer, int, Device]:
    device, ptr = gpu(values.data.device_id), values.data.ptr
    return borrowed(values, cupy_stream(backend_for(device)), (ptr, values.nbytes)), ptr, device


def _from_dlpack(obj: Any) -> Imported:
    kind, index = obj.__dlpack_device__()
    if kind not in (_dlpack.CPU, _dlpack.CUDA_PINNED, _dlpack.CUDA, _dlpack.CUDA_MANAGED):
        raise TypeError(f"DLPack device type {kind} is neither the CPU nor a CUDA GPU")
    device = gpu(index) if kind in (_dlpack.CUDA, _dlpack.CUDA_MANAGED) else None
    # The producer's stream is unknown, so it is asked to order its work before the legacy one.
    stream, named = (backend_for(device).default_stream, {"stream": 1}) if device else (None, {})
    try:
        capsule = obj.__dlpack__(max_version=_dlpack.VERSION, **named)
    except TypeError:  # from before DLPack 1.0
        capsule = obj.__dlpack__(**named)
    contents = _dlpack.read(capsule)
    readonly = contents.readonly or is_instance(obj, "jax", "Array")
    if stream:
        extent = contents.ptr, math.prod(contents.shape) * contents.dtype.itemsize
        buffer = borrowed(capsule, stream, extent)
        buffer.readonly = readonly
    else:
        pinned = kind == _dlpack.CUDA_PINNED
        buffer = Buffer(HOST.default_stream, capsule, readonly=readonly, pinned=pinned)
    strides = tuple(stride * contents.dtype.itemsize for stride in contents.strides)
    imported = _describe(buffer, contents.ptr, contents.shape, strides, contents.dtype, device)
    if not contents.copied:
        return imported
    refuse_in_capture(f"the copy that this {type(obj).__name__} exports")
    return imported._replace(copied=True, raw=None)


def _from_cuda_interface(obj: Any, interface: dict[str, Any]) -> Imported:
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask; fill the masked elements first")
    dtype = _interface_dtype(obj, interface["typestr"])
    shape, (ptr, readonly) = tuple(map(int, interface["shape"])), interface["data"]
    strides = interface.get("strides") or [s * dtype.itemsize for s in layout_strides(shape)]
    index = pointer_device(ptr or 0)
    device = gpu(default_device().index or 0 if index is None else index)
    backend = backend_for(device)
    handle = interface.get("stream") or 0
    theirs = backend.adopt_stream(handle, _stream_object(obj, handle))
    # A handle that only the array keeps alive is waited for, but gets none of our work.
    stream = theirs if theirs.handle_is_valid and theirs.ptr else None
    extent = ptr or 0, math.prod(shape) * dtype.itemsize
    buffer = borrowed(obj, stream or backend.default_stream, extent)
    buffer.shared, buffer.readonly = (theirs,), readonly
    return _describe(buffer, ptr or 0, shape, tuple(map(int, strides)), dtype, device, stream)


def _interface_dtype(obj: Any, typestr: str) -> DType:
    """Return an array's dtype. No typestr identifies ml_dtypes' types, so `obj` must name those."""
    pattern = _OPAQUE_TYPES.get(typestr[1:])
    if pattern and (named := re.search(pattern, str(getattr(obj, "dtype", "")))):
        return as_dtype(named[0])
    return np.dtype(typestr)


def _stream_object(obj: Any, handle: int) -> Any:
    """Return the stream of that handle, if the array holds it as Numba's do."""
    stream = getattr(obj, "stream", None)
    return (
        stream if hasattr(stream, "__cuda_stream__") and stream_handle(stream) == handle else None
    )


def _describe(
    buffer: Buffer,
    ptr: int,
    shape: Shape,
    byte_strides: Shape,
    given: DType,
    device: Device | None,
    current: DeviceStream | None = None,
) -> Imported:
    """View memory by its strides in bytes. It is repacked if unaligned or in foreign byte order."""
    if spec := _spec_of(shape, byte_strides, given, device, ptr % FULL_ALIGNMENT):
        return Imported(View(buffer, ptr, spec), current_stream=current)
    dtype, width = as_dtype(given), given.itemsize
    refuse_in_capture("repacking an array that is unaligned or in foreign byte order")
    first, step = (ptr, 1) if given.isnative else (ptr + width - 1, -1)
    spec = make_spec((*shape, width), (*byte_strides, step), UINT8, device, first % FULL_ALIGNMENT)
    raw, stream = View(buffer, first, spec), buffer.users[0]
    packed = make_spec(shape, byte_strides, dtype, device).packed(device)
    view = empty(packed, stream)
    copy(view.as_bytes(), raw, stream)
    return Imported(view, copied=True, raw=raw, current_stream=current)


@functools.lru_cache(maxsize=1024)
def _spec_of(
    shape: Shape, byte_strides: Shape, given: DType, device: Device | None, misalignment: int
) -> Spec | None:
    """Return the spec of an array with these strides in bytes, if one can describe it."""
    dtype, width = as_dtype(given), given.itemsize
    aligned = all(s % width == 0 or n == 1 for n, s in zip(shape, byte_strides, strict=True))
    if (given.isnative and aligned and misalignment % width == 0) or 0 in shape:
        strides = tuple(stride // width for stride in byte_strides)
        return make_spec(shape, strides, dtype, device, misalignment)
    return None
