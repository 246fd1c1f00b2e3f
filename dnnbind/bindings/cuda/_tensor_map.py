"""Tensor maps, which describe a matrix to the tensor memory accelerator (TMA) of Hopper."""

from __future__ import annotations

import ctypes

from dnnbind._core.bounded_cache import BoundedCache
from dnnbind._core.spec import Spec
from dnnbind.bindings.cuda._api import cu, driver, driver_error
from dnnbind.bindings.cuda._context import Context

_BYTES, _ALIGNMENT = 128, 64
_ADDRESSES_KEPT = 256


class TensorMaps:
    """For a 16-bit matrix with aligned, contiguous rows, at any address.

    A load takes a box of (rows, columns), with zeros beyond the matrix, swizzled by 128 bytes.
    """

    def __init__(self, context: Context, matrix: Spec, box: tuple[int, int]) -> None:
        self._context, self._matrix, self._box = context, matrix, box
        self._maps: BoundedCache[bytes] = BoundedCache(_ADDRESSES_KEPT)

    def at(self, ptr: int) -> bytes:
        """Return the ``CUtensorMap`` of the matrix at an address."""
        return self._maps.get(ptr) or self._maps.add(ptr, self._context.call(self._encode, ptr))

    def _encode(self, ptr: int) -> bytes:
        matrix, room = self._matrix, ctypes.create_string_buffer(_BYTES + _ALIGNMENT)
        start = -ctypes.addressof(room) % _ALIGNMENT
        status = driver.unchecked("cuTensorMapEncodeTiled", keep_gil=True)(
            ctypes.byref(room, start),
            int(cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
            len(matrix.shape),
            ctypes.c_void_p(ptr),
            (ctypes.c_uint64 * 2)(*matrix.shape[::-1]),
            (ctypes.c_uint64 * 1)(matrix.strides[0] * matrix.dtype.itemsize),
            (ctypes.c_uint32 * 2)(*self._box[::-1]),
            (ctypes.c_uint32 * 2)(1, 1),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        if status:
            raise driver_error(status, "cuTensorMapEncodeTiled")
        return room.raw[start : start + _BYTES]
