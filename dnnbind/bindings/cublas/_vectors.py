"""Level 1 of BLAS: ``axpy``, ``scal``, ``dot`` and ``nrm2``."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dnnbind._core.arguments import integer, real
from dnnbind._core.dtypes import DType, accumulator_dtype
from dnnbind._core.options import current_options
from dnnbind.bindings._arguments import scalar
from dnnbind.bindings._library import create_handle
from dnnbind.bindings.cublas import raw
from dnnbind.bindings.cublas._handle import Handle
from dnnbind.bindings.cublas._operands import (
    DATA_TYPES,
    checked,
    checked_vector,
    element_type,
    sizes_of,
)
from dnnbind.bindings.cublas._runs import lowest, runs
from dnnbind.bindings.cuda._capture import is_capturing
from dnnbind.errors import NotSupportedError


def axpy(
    handle: Handle, n: int, alpha: float, x: Any, incx: int, y: Any, incy: int, *, dtype: Any
) -> None:
    """Queue ``y = alpha * x + y``, over `n` elements.

    A negative increment walks a vector from its end; its memory is still the lowest address.
    """
    element, (n,) = element_type(dtype), sizes_of(n=n)
    factor, compute = scalar(real("alpha", alpha), element), _compute_type(element)
    for count, *vectors in _calls(n, element, x=(x, incx), y=(y, incy)):
        checked(handle)._launch(raw.cublasAxpyEx_64, count, factor, compute, *vectors, compute)


def scal(handle: Handle, n: int, alpha: float, x: Any, incx: int, *, dtype: Any) -> None:
    """Queue ``x = alpha * x``, over `n` elements. Unlike BLAS, it takes a negative increment."""
    element, (n,) = element_type(dtype), sizes_of(n=n)
    factor, compute = scalar(real("alpha", alpha), element), _compute_type(element)
    for count, *vector in _calls(n, element, x=(x, _upwards(incx))):
        checked(handle)._launch(raw.cublasScalEx_64, count, factor, compute, *vector, compute)


def dot(handle: Handle, n: int, x: Any, incx: int, y: Any, incy: int, *, dtype: Any) -> float:
    """Return the dot product of two vectors of `n` elements. Waits for the GPU.

    Half types are summed in float32, and the sum is rounded to `dtype`.
    """
    element, (n,) = element_type(dtype), sizes_of(n=n)
    calls = _calls(n, element, x=(x, incx), y=(y, incy))
    return sum(_reduce("dot", raw.cublasDotEx_64, handle, element, *call) for call in calls)


def nrm2(handle: Handle, n: int, x: Any, incx: int, *, dtype: Any) -> float:
    """Return the Euclidean norm of a vector of `n` elements. Waits for the GPU.

    It is rounded like `dot`. Unlike BLAS, it takes a negative increment.
    """
    element, (n,) = element_type(dtype), sizes_of(n=n)
    calls = _calls(n, element, x=(x, _upwards(incx)))
    norms = [_reduce("nrm2", raw.cublasNrm2Ex_64, handle, element, *call) for call in calls]
    return math.hypot(*norms)


def _compute_type(dtype: DType) -> int:
    return DATA_TYPES[accumulator_dtype(dtype).name]


def _upwards(incx: Any) -> int:
    """BLAS takes a lone vector with a negative increment for empty, though order is irrelevant."""
    return abs(integer("incx", incx))


def _calls(n: int, dtype: DType, **named: tuple[Any, Any]) -> list[list[int]]:
    """Check vectors, given as memory and increment, and return the arguments for each run.

    Those are its length, then each vector's address, type and increment.
    """
    vectors = [checked_vector(name, memory, n, inc, dtype) for name, (memory, inc) in named.items()]
    calls = []
    for first, count in runs(n, max(abs(inc) for _, inc in vectors)):
        call = [count]
        for ptr, inc in vectors:
            start = ptr + lowest(first, count, n, inc) * dtype.itemsize
            call += start, DATA_TYPES[dtype.name], inc if count > 1 else 1
        calls.append(call)
    return calls


def _reduce(
    name: str, function: Callable[..., Any], handle: Handle, dtype: DType, *args: int
) -> float:
    """Call a function that waits for the handle's stream, and writes one value to the host."""
    stream = create_handle(raw.cublasGetStream_v2, checked(handle).ptr)
    if current_options().capturing or handle._context.call(is_capturing, stream):
        raise NotSupportedError(
            f"{name} waits for its result, so it cannot be captured; gemv leaves a sum on the GPU"
        )
    result = np.zeros(1, dtype)
    handle._launch(
        function, *args, result.ctypes.data, DATA_TYPES[dtype.name], _compute_type(dtype)
    )
    return float(result[0])
