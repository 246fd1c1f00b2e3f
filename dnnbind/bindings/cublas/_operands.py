"""The checks of cuBLAS's handles, dtypes, sizes and memory."""

from __future__ import annotations

import ctypes
from typing import Any

from dnnbind._core.arguments import integer
from dnnbind._core.dtypes import FLOATS, DType, as_dtype
from dnnbind.bindings.cublas import raw
from dnnbind.bindings.cublas._handle import Handle
from dnnbind.bindings.cuda._memory import gpu_address

DATA_TYPES = dict(
    zip(FLOATS, (raw.CUDA_R_16F, raw.CUDA_R_16BF, raw.CUDA_R_32F, raw.CUDA_R_64F), strict=True)
)
_LARGEST = 2**63 - 1


def checked(handle: Any) -> Handle:
    """Return `handle`, if it is cuBLAS's and has its scalars on the host."""
    if not isinstance(handle, Handle):
        raise TypeError(f"handle must be a cublas.Handle, not {handle!r}; see Handle.borrow")
    raw.cublasGetPointerMode_v2(handle.ptr, mode := ctypes.c_int())
    if mode.value != raw.CUBLAS_POINTER_MODE_HOST:
        raise ValueError("handle has its scalars on the GPU; set CUBLAS_POINTER_MODE_HOST")
    return handle


def element_type(dtype: Any) -> DType:
    """Return the dtype that `dtype` names, which must be one of the four floats."""
    element = as_dtype(dtype)
    if element.name not in FLOATS:
        raise TypeError(f"dtype must be one of {', '.join(FLOATS)} for cuBLAS, not {element}")
    return element


def sizes_of(**named: Any) -> list[int]:
    """Return sizes or strides, which must not be negative and must fit 64 bits."""
    return [integer(name, value, 0, _LARGEST) for name, value in named.items()]


def checked_matrix(
    name: str,
    memory: Any,
    shape: tuple[int, int],
    ld: Any,
    dtype: DType,
    count: int = 1,
    stride: int = 0,
) -> tuple[int, int]:
    """Return the address and the leading dimension of `count` matrices, `stride` apart."""
    rows, columns = shape
    leading = integer(f"ld{name}", ld, max(rows, 1), _LARGEST)
    span = stride * (count - 1) + leading * (columns - 1) + rows if rows * columns * count else 0
    return gpu_address(name, memory, span * dtype.itemsize, dtype.itemsize), leading


def checked_vector(name: str, memory: Any, length: int, inc: Any, dtype: DType) -> tuple[int, int]:
    """Return the lowest address and the increment of a vector."""
    stride = integer(f"inc{name}", inc, -_LARGEST, _LARGEST)
    if not stride:
        raise ValueError(f"inc{name} must not be 0")
    span = abs(stride) * (length - 1) + 1 if length else 0
    return gpu_address(name, memory, span * dtype.itemsize, dtype.itemsize), stride
