"""Which cuDNN is loaded, and its numbers for the dtypes."""

from __future__ import annotations

from collections.abc import Collection

from dnnbind._core.dtypes import FLOATS, DType, as_dtype
from dnnbind.bindings.cudnn import raw

DATA_TYPES = {
    "float16": raw.CUDNN_DATA_HALF,
    "bfloat16": raw.CUDNN_DATA_BFLOAT16,
    "float32": raw.CUDNN_DATA_FLOAT,
    "float64": raw.CUDNN_DATA_DOUBLE,
    "float8_e4m3fn": raw.CUDNN_DATA_FP8_E4M3,
    "float8_e5m2": raw.CUDNN_DATA_FP8_E5M2,
    "int8": raw.CUDNN_DATA_INT8,
    "uint8": raw.CUDNN_DATA_UINT8,
    "int32": raw.CUDNN_DATA_INT32,
    "int64": raw.CUDNN_DATA_INT64,
    "bool": raw.CUDNN_DATA_BOOLEAN,
}


def version() -> int:
    """Return cuDNN's version, such as 91901 for 9.19.1. Needs no GPU."""
    return raw.cudnnGetVersion()


def data_type(dtype: DType, allowed: Collection[str] = FLOATS) -> int:
    """Return cuDNN's number for a dtype, which must have one of the `allowed` names."""
    if dtype.name not in allowed:
        raise TypeError(f"dtype must be one of {', '.join(allowed)} for cuDNN, not {dtype}")
    return DATA_TYPES[dtype.name]


def dtype_of(number: int) -> DType:
    """Return the dtype that `data_type` gives this number."""
    return as_dtype(next(name for name, known in DATA_TYPES.items() if known == number))
