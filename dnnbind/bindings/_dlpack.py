"""Reading and making DLPack capsules.

Capsules are made by NumPy and then corrected, because their destructor must be native code: a
ctypes callback crashes when a capsule is dropped while an exception unwinds.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import DType, as_dtype, is_float8
from dnnbind._core.layout import layout_strides
from dnnbind._core.view import ArrayInterface, View

VERSION = (1, 1)
CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13

_READ_ONLY, _COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
# Since DLPack 1.1, each 8-bit float has a code of its own.
_FLOAT8S = {
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_CODES = {kind: code for code, kind in (_KINDS | _FLOAT8S).items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Contents(NamedTuple):
    """What a capsule describes. It stays valid for as long as the capsule is kept."""

    ptr: int
    shape: Shape
    strides: Shape
    dtype: DType
    readonly: bool
    copied: bool


def _open(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), None
    if name != b"dltensor_versioned":
        raise BufferError(f"expected an unused DLPack capsule, not one named {name!r}")
    header = _Versioned.from_address(_capsule_pointer(capsule, name))
    if header.major != VERSION[0]:
        raise BufferError(f"DLPack {header.major}.{header.minor} is not supported, only 1.x")
    return header.tensor, header


def _dtype(tensor: _Tensor) -> DType:
    code, bits, lanes = tensor.code, tensor.bits, tensor.lanes
    if code in _KINDS and lanes == 1:
        kind = _KINDS[code]
        return as_dtype(kind if kind == "bool" else f"{kind}{bits}")
    if code in _FLOAT8S and (bits, lanes) == (8, 1):
        return as_dtype(_FLOAT8S[code])
    raise TypeError(f"DLPack type {code} of {bits} bits with {lanes} lanes is not supported")


def read(capsule: Any) -> Contents:
    """Describe a capsule without consuming it: dropping it later calls the producer's deleter."""
    tensor, header = _open(capsule)
    dtype, shape = _dtype(tensor), tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else layout_strides(shape)
    flags = header.flags if header else 0
    ptr = (tensor.data or 0) + tensor.byte_offset
    return Contents(ptr, shape, strides, dtype, bool(flags & _READ_ONLY), bool(flags & _COPIED))


def export(view: View, max_version: tuple[int, int] | None, *, copied: bool) -> Any:
    """Return a capsule that keeps `view`'s buffer alive."""
    # The array may point at GPU memory, so it gets no name: a debugger would print it.
    capsule = np.asarray(ArrayInterface(view)).__dlpack__(max_version=max_version)
    tensor, header = _open(capsule)
    name, float8 = view.spec.dtype.name, is_float8(view.spec.dtype)
    tensor.code = _CODES[name if float8 else name.rstrip("0123456789")]
    if header and float8:  # whatever `max_version` says: PyTorch asks for 1.0, and reads float8
        header.minor = max(header.minor, VERSION[1])
    if view.spec.device is not None and view.spec.device.index is not None:
        tensor.device_type, tensor.device_id = CUDA, view.spec.device.index
    if not view.spec.size:
        tensor.data = None
    if header and copied:
        header.flags |= _COPIED
    return capsule
