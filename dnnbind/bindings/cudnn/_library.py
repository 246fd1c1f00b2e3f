"""Which cuDNN is loaded, and its numbers for the dtypes."""

from __future__ import annotations

from dnnbind._core.dtypes import DType, as_dtype
from dnnbind.bindings.cudnn import raw

_DATA_TYPES = {
    "float16": raw.CUDNN_DATA_HALF,
    "bfloat16": raw.CUDNN_DATA_BFLOAT16,
    "float32": raw.CUDNN_DATA_FLOAT,
    "float64": raw.CUDNN_DATA_DOUBLE,
}


def version() -> int:
    """Return cuDNN's version, such as 91901 for 9.19.1. Needs no GPU."""
    return raw.cudnnGetVersion()


def data_type(dtype: DType) -> int:
    """Return cuDNN's number for a floating-point dtype."""
    if dtype.name not in _DATA_TYPES:
        raise TypeError(f"dtype must be one of {', '.join(_DATA_TYPES)} for cuDNN, not {dtype}")
    return _DATA_TYPES[dtype.name]


def dtype_of(number: int) -> DType:
    """Return the dtype that `data_type` gives this number."""
    return as_dtype(next(name for name, known in _DATA_TYPES.items() if known == number))
