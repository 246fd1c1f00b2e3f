"""The values of a running model, and their dtypes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper

import dnnbind as db

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

_INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_FLOATS = ["FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", "FLOAT8E4M3FN", "FLOAT8E5M2"]
#: By ONNX's number, the element types that dnnbind has.
DTYPES: dict[int, DType] = {
    code: helper.tensor_dtype_to_np_dtype(code)
    for code in map(TensorProto.DataType.Value, ["BOOL", *_INTEGERS, *_FLOATS])
}
FLOAT32, INT64 = DTYPES[TensorProto.FLOAT], DTYPES[TensorProto.INT64]
HALVES = DTYPES[TensorProto.FLOAT16], DTYPES[TensorProto.BFLOAT16]

#: The types that stand for each other in a model that is loaded with a half `dtype`.
MIXED = (FLOAT32, *HALVES)
#: Work on constants up to this size is quicker on the host than a kernel is to compile.
SMALL = 1024


def type_name(code: int) -> str:
    """Return ONNX's name for an element type, such as ``float`` or ``int4``."""
    is_named = code in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(code)).lower() if is_named else f"number {code}"


def is_integer(dtype: DType) -> bool:
    """Tell whether `dtype` is a signed or an unsigned integer type."""
    return dtype.kind in "iu"


def widened(x: db.Tensor) -> db.Tensor:
    """Return half data in float32, and any other as it is."""
    return x.to(dtype=FLOAT32) if x.dtype in HALVES else x


def computable(x: db.Tensor) -> db.Tensor:
    """Return float8 data, which has no arithmetic, in float32; and any other as it is."""
    return x.to(dtype=FLOAT32) if x.dtype.name.startswith("float8") else x


class Known:
    """A value that the host has while a model is traced: a weight, a shape, or a download.

    It is hashed by its content, so a compiled part that takes one has a program for each.
    """

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape, self.dtype = array.shape, array.dtype
        self.ndim, self.size = array.ndim, array.size
        self._converted: dict[DType, Array | None] = {array.dtype: self._distinct}

    def __hash__(self) -> int:
        return hash(self._content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self._content == other._content

    def fits(self, dtype: DType) -> bool:
        """Tell whether no element overflows in a float type, and a lone one does not underflow."""
        if dtype not in self._converted:
            with np.errstate(over="raise", under="raise" if self.size == 1 else "ignore"):
                try:
                    self._converted[dtype] = _kept(self._distinct.astype(dtype))
                except FloatingPointError:
                    self._converted[dtype] = None
        return self._converted[dtype] is not None

    def tensor(self, dtype: DType | None = None) -> Any:
        """Return it on the default device, as it is or in a dtype that it `fits`."""
        assert dtype is None or self.fits(dtype)
        distinct = db.asarray(self._converted[self.dtype if dtype is None else dtype])
        return distinct if distinct.shape == self.shape else db.broadcast_to(distinct, self.shape)

    @property
    def _distinct(self) -> Array:
        """The array without the repetitions of a broadcast."""
        return self.array[(*(slice(None if stride else 1) for stride in self.array.strides), ...)]

    @functools.cached_property
    def _content(self) -> tuple[DType, Shape, Shape, bytes]:
        return self.dtype, self.shape, self._distinct.shape, self._distinct.tobytes()


#: A list is one of ONNX's sequences. ``None`` is an absent input, or that of a branch not taken.
Value: TypeAlias = "db.Tensor | Known | list[Value] | None"


def each_array(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to a value, or to each member of a sequence."""
    if isinstance(value, list):
        return list(map(function, value))
    return None if value is None else function(value)


def members(value: Any) -> list[Any]:
    """Return the arrays that `each_array` would visit."""
    return value if isinstance(value, list) else [] if value is None else [value]


def downloaded(value: db.Tensor | Known | Array) -> Known:
    """Return a value on the host. That of a tensor on a GPU waits for it."""
    return value if isinstance(value, Known) else Known(np.array(value))


def uploaded(value: db.Tensor | Known | Array, dtype: DType | None = None) -> Any:
    """Return a value on the default device."""
    return value.tensor(dtype) if isinstance(value, Known) else db.asarray(value, dtype=dtype)


def _kept(array: Array) -> Array:
    """Put a large array over `bytes`, so that `compile` need not watch it for changes."""
    if array.size <= SMALL:
        return array
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)
