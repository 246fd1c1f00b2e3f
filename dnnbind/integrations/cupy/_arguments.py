"""Checks for the arrays and the mode numbers that the functions share."""

from __future__ import annotations

import enum
import sys
from typing import Any, TypeVar

import numpy as np

_Mode = TypeVar("_Mode", bound=enum.IntEnum)


def namespace(**arrays: Any) -> Any:
    """Return the module ``numpy`` or ``cupy``. All the arrays must be floats of that library."""
    first, cupy = next(iter(arrays)), sys.modules.get("cupy")
    xp = cupy if cupy and isinstance(arrays[first], cupy.ndarray) else np
    for name, array in arrays.items():
        if not isinstance(array, xp.ndarray):
            wanted = (
                "a CuPy or NumPy array" if name == first else f"the same kind of array as {first}"
            )
            kind = type(array)
            raise TypeError(f"{name} must be {wanted}, not {kind.__module__}.{kind.__name__}")
        if array.dtype.type not in (np.float16, np.float32, np.float64):
            raise TypeError(f"{name} must be float16, float32 or float64, not {array.dtype}")
    return xp


def check_alike(**arrays: Any) -> None:
    """Raise unless all the arrays have the first one's shape and dtype."""
    (first, model), *others = arrays.items()
    for name, array in others:
        if array.shape != model.shape:
            raise ValueError(f"{name} has shape {array.shape}, but {first} has {model.shape}")
        if array.dtype.type is not model.dtype.type:
            raise TypeError(f"{name} is {array.dtype}, but {first} is {model.dtype}")


def compute_dtype(array: Any) -> np.dtype[Any]:
    """Return the dtype of the arithmetic on an array: float32 for float16, or else its own."""
    return np.promote_types(array.dtype, np.float32)


def member(name: str, number: int, modes: type[_Mode]) -> _Mode:
    """Return the mode that has this number in cuDNN."""
    try:
        return modes(number)
    except ValueError:
        listed = ", ".join(f"{mode.value} for {mode.name}" for mode in modes)
        raise ValueError(f"{name} must be one of {listed}; not {number!r}") from None


def is_channels_last(name: str, layout: int) -> bool:
    """Tell whether a ``cudnnTensorFormat_t`` is NHWC."""
    if layout not in (0, 1):
        raise ValueError(f"{name} must be 0 for NCHW or 1 for NHWC, not {layout!r}")
    return bool(layout)
