"""Changing the dtype. ONNX truncates and wraps round, where `Tensor.to` rounds and saturates."""

from __future__ import annotations

from typing import Any

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.table import Like, Own, operator
from dnnbind.onnx._values import DType, computable, is_integer


@operator("Cast")
def _cast(x: Own, *, to: DType) -> Any:
    return converted(x, to)


@operator("CastLike")
def _cast_like(x: Own, target: Like, *, dtype: DType | None = None) -> Any:
    return converted(x, target.dtype if dtype is None else dtype)


def converted(x: Tensor, dtype: Any) -> Any:
    """Return `x` in another dtype, by ONNX's rules."""
    dtype = np.dtype(dtype)
    if not is_integer(dtype) or np.can_cast(x.dtype, dtype):
        return x.to(dtype=dtype)
    if not is_integer(x.dtype):
        return db.trunc(computable(x)).to(dtype=dtype)
    if dtype.itemsize == 8:  # between the signed and the unsigned, the high values are complements
        is_high = x < 0 if dtype.kind == "u" else x >= 2**63
        return db.where(is_high, ~(~x).to(dtype=dtype), x.to(dtype=dtype))
    limits = np.iinfo(dtype)
    wide = x if x.itemsize == 8 else x.to(dtype="int64")
    low_bits = (wide & (2**limits.bits - 1)).to(dtype="int64")
    return ((low_bits ^ -limits.min) + limits.min).to(dtype=dtype)
