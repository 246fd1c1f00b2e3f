"""Checks for the kinds of argument that many calls share."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from dnnbind._core.dtypes import FLOAT8S

Shape = tuple[int, ...]

#: ``CU_STREAM_LEGACY``, the default stream's own handle. The handle 0 names the per-thread default
#: stream instead in cuda-python's calls, if ``CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM`` is set.
LEGACY_STREAM = 1

_BOOLS = (bool, np.bool_)


def integer(name: str, value: Any, minimum: int | None = None, maximum: int | None = None) -> int:
    """Return `value` as an int. Floats and bools are refused, whatever their value."""
    if type(value) is not int and (isinstance(value, _BOOLS) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {number}")
    return number


def integers(name: str, values: Any, minimum: int | None = None) -> tuple[int, ...]:
    """Return one integer, or an iterable of them, as a tuple."""
    if type(values) is int and minimum is None:
        return (values,)
    if getattr(values, "ndim", 1) > 1:
        raise TypeError(f"{name} must be integers, not an array of shape {tuple(values.shape)}")
    if not np.iterable(values):
        values = (values,)
    return tuple(integer(f"each entry of {name}", value, minimum) for value in values)


def nested(name: str, value: Any) -> Any:
    """Return a string, an integer, or nested tuples of integers."""
    if type(value) is int:
        return value
    if isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim):
        return tuple([each if type(each) is int else nested(name, each) for each in value])
    return value if isinstance(value, str) else integer(name, value)


def _is_number_type(kind: type) -> bool:
    """Tell whether values of a type are real numbers: Python's, or NumPy scalars."""
    if issubclass(kind, np.generic):
        return np.dtype(kind).kind in "biuf" or kind.__name__ in ("bfloat16", *FLOAT8S)
    return issubclass(kind, numbers.Real)


#: Cached, as it is on the launch path.
is_number_type: Callable[[type], bool] = functools.lru_cache(256)(_is_number_type)


def real(name: str, value: Any) -> float:
    """Return a number as a float."""
    if not is_number_type(type(value)):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for any floating-point type") from None


def epsilon(eps: Any) -> float:
    """Return a norm's `eps` as a float."""
    if not 0 <= (value := eps if type(eps) is float else real("eps", eps)) < math.inf:
        raise ValueError(f"eps must be finite and at least 0, not {eps}")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. Truthy strings such as ``"false"`` are refused."""
    if type(value) is bool:
        return value
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    """Return `value` if it is one of the `allowed` strings."""
    if isinstance(value, str) and value in allowed:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def stream_handle(stream: Any) -> int:
    """Return the CUDA handle of anything that stands for a stream. ``None`` and 0 are legacy."""
    if stream is None:
        return LEGACY_STREAM
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        return int((protocol() if callable(protocol) else protocol)[1]) or LEGACY_STREAM
    if hasattr(stream, "cuda_stream"):  # PyTorch, before it had the protocol
        return int(stream.cuda_stream) or LEGACY_STREAM
    if hasattr(stream, "launch_host_func"):  # CuPy, likewise
        return int(stream.ptr) or LEGACY_STREAM
    if isinstance(stream, int | np.integer):
        return integer("a stream handle", stream, 0) or LEGACY_STREAM
    raise TypeError(
        "stream must be a dnnbind, PyTorch or CuPy stream, an object with __cuda_stream__ "
        f"or a raw handle, not {type(stream).__name__}"
    )
