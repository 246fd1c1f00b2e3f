"""The descriptors that cuDNN's graph API is made of."""

from __future__ import annotations

import ctypes
from typing import Any, TypeAlias

from dnnbind.bindings._library import create_handle
from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._handle import Handle

_C_TYPES: dict[int, Any] = {
    raw.CUDNN_TYPE_BACKEND_DESCRIPTOR: ctypes.c_void_p,
    raw.CUDNN_TYPE_BOOLEAN: ctypes.c_bool,
    raw.CUDNN_TYPE_DOUBLE: ctypes.c_double,
    raw.CUDNN_TYPE_FLOAT: ctypes.c_float,
    raw.CUDNN_TYPE_FRACTION: raw.cudnnFraction_t,
    raw.CUDNN_TYPE_HANDLE: ctypes.c_void_p,
    raw.CUDNN_TYPE_INT64: ctypes.c_int64,
    raw.CUDNN_TYPE_VOID_PTR: ctypes.c_void_p,
}  # every other type is an enum


class Descriptor(Owner):
    """A back-end descriptor. It keeps alive the descriptors that it was given."""

    def __init__(self, kind: int) -> None:
        self._own(
            create_handle(raw.cudnnBackendCreateDescriptor, kind), raw.cudnnBackendDestroyDescriptor
        )
        self._parts: list[Owner] = []

    def set(self, attribute: int, kind: int, *values: Any) -> Descriptor:
        array = (_C_TYPES.get(kind, ctypes.c_int) * len(values))(*values)
        raw.cudnnBackendSetAttribute(self.ptr, attribute, kind, len(values), array)
        return self

    def set_ints(self, attribute: int, *values: int) -> Descriptor:
        return self.set(attribute, raw.CUDNN_TYPE_INT64, *values)

    def set_text(self, attribute: int, text: bytes) -> Descriptor:
        raw.cudnnBackendSetAttribute(self.ptr, attribute, raw.CUDNN_TYPE_CHAR, len(text) + 1, text)
        return self

    def link(self, attribute: int, *parts: Owner) -> Descriptor:
        self._parts += parts
        is_handle = isinstance(parts[0], Handle)
        kind = raw.CUDNN_TYPE_HANDLE if is_handle else raw.CUDNN_TYPE_BACKEND_DESCRIPTOR
        return self.set(attribute, kind, *(part.ptr for part in parts))

    def link_gpu(
        self, target: Target, as_handle: int | None, as_described: int | None
    ) -> Descriptor:
        """Link the GPU under the attribute for its kind, if this descriptor needs that kind."""
        attribute = as_handle if isinstance(target, Handle) else as_described
        return self if attribute is None else self.link(attribute, target)

    def finalize(self) -> Descriptor:
        raw.cudnnBackendFinalize(self.ptr)
        return self

    def get(self, attribute: int, kind: int, room: int = 1) -> list[Any]:
        array = (_C_TYPES.get(kind, ctypes.c_int) * room)()
        return list(array[: self._read(attribute, kind, array)])

    def get_text(self, attribute: int) -> bytes:
        text = ctypes.create_string_buffer(self._read(attribute, raw.CUDNN_TYPE_CHAR, None))
        self._read(attribute, raw.CUDNN_TYPE_CHAR, text)
        return text.value

    def get_descriptors(
        self, attribute: int, kind: int, room: int | None = None
    ) -> list[Descriptor]:
        """Read an attribute that cuDNN writes into descriptors of the caller's making."""
        if room is None:
            room = self._read(attribute, raw.CUDNN_TYPE_BACKEND_DESCRIPTOR, None)
        results = [Descriptor(kind) for _ in range(room)]
        array = (ctypes.c_void_p * room)(*(result.ptr for result in results))
        return results[: self._read(attribute, raw.CUDNN_TYPE_BACKEND_DESCRIPTOR, array)]

    def _read(self, attribute: int, kind: int, array: Any) -> int:
        count = ctypes.c_int64()
        room = 0 if array is None else len(array)
        raw.cudnnBackendGetAttribute(self.ptr, attribute, kind, room, ctypes.byref(count), array)
        return count.value


#: Stands for the GPU in planning: a handle, or what `described_gpu` returns.
Target: TypeAlias = Handle | Descriptor


def described_gpu(properties: bytes) -> Descriptor:
    """Return a stand-in for a handle, to plan for a GPU that is known only by its JSON."""
    attribute = raw.CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION
    descriptor = Descriptor(raw.CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
    return descriptor.set_text(attribute, properties).finalize()
