"""What the bindings accept as memory, factors and enums."""

from __future__ import annotations

import ctypes
import enum
import math
from typing import Any, TypeVar

import numpy as np

from dnnbind._core.arguments import integer
from dnnbind._core.dtypes import FLOAT64, DType

_E = TypeVar("_E", bound=enum.Enum)


def _interface(memory: Any) -> Any:
    cuda = getattr(memory, "__cuda_array_interface__", None)
    return cuda or getattr(memory, "__array_interface__", None)


def _item_size(interface: Any) -> int:
    typestr = interface["typestr"]
    return 1 if typestr[1:] == "f1" else np.dtype(typestr).itemsize  # NumPy lacks float8_e5m2's


def address(memory: Any, name: str = "memory") -> int:
    """Return the address of an int, of anything with ``.ptr``, or of a GPU or NumPy array."""
    if isinstance(memory, int | np.integer):
        return integer("an address", memory, 0)
    if (ptr := getattr(memory, "ptr", None)) is not None:
        return int(ptr)
    if (interface := _interface(memory)) is not None:
        return int(interface["data"][0])
    raise TypeError(
        f"{name} must be an int or have .ptr or __cuda_array_interface__, "
        f"not {type(memory).__name__}"
    )


def capacity(memory: Any) -> int | None:
    """Return how many bytes `memory` says that it has; ``None`` for a bare address."""
    if isinstance(memory, int | np.integer):
        return None
    if (nbytes := getattr(memory, "nbytes", None)) is not None:
        return int(nbytes)
    if (interface := _interface(memory)) is not None:
        return int(math.prod(interface["shape"]) * _item_size(interface))
    return None


def reach(memory: Any) -> int | None:
    """Like `capacity`, with the gaps of a strided array: the bytes from its address to its end."""
    if hasattr(memory, "_reach"):  # a tensor's interface would order streams, and keep it alive
        return int(memory._reach)
    interface = _interface(memory)
    if not (interface and interface.get("strides")) or 0 in interface["shape"]:
        return capacity(memory)
    axes = zip(interface["shape"], interface["strides"], strict=True)
    return int(sum(max((n - 1) * s, 0) for n, s in axes) + _item_size(interface))


def sized_address(name: str, memory: Any, nbytes: int, available: int | None) -> int:
    """Return the address of `memory`, unless it is known to have fewer than `nbytes` available."""
    ptr = address(memory, name)
    if available is not None and available < nbytes:
        raise ValueError(f"{name} has {available} bytes, but {nbytes} are needed")
    return ptr


def block_address(name: str, memory: Any, nbytes: int, *, written: bool) -> int:
    """Like `sized_address`, for a call that takes the `nbytes` bytes from there on."""
    is_numpy = isinstance(memory, np.ndarray)
    backwards = any(stride < 0 for stride in getattr(memory, "strides", None) or ())
    if backwards or (is_numpy and not memory.flags.forc):
        raise ValueError(f"{name} is not one block of memory; pass a contiguous copy")
    if written and is_numpy and not memory.flags.writeable:
        raise ValueError(f"{name} is read-only")
    return sized_address(name, memory, nbytes, capacity(memory))


def scalar(value: float, dtype: DType) -> Any:
    """Return a pointer to a factor for data of `dtype`: a double for float64, else a float."""
    return ctypes.byref((ctypes.c_double if dtype == FLOAT64 else ctypes.c_float)(value))


def member(kind: type[_E], value: Any) -> _E:
    """Return the member of `kind` that `value` is, names or numbers."""
    if isinstance(value, enum.Enum) and not isinstance(value, kind):
        raise TypeError(f"expected a {kind.__name__}, not {value!r}")
    try:
        return kind[value] if isinstance(value, str) else kind(value)
    except (KeyError, ValueError):
        names = ", ".join(kind.__members__)
        raise ValueError(f"{value!r} is no {kind.__name__}; choose from {names}") from None
