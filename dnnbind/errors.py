"""dnnbind's exceptions, and the decorators that turn a native status into one."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, ParamSpec

from dnnbind import _statuses

__all__ = [
    "CublasError",
    "CudaError",
    "CudnnError",
    "CurandError",
    "DeviceUnavailableError",
    "DnnbindError",
    "LibraryNotFoundError",
    "NativeError",
    "NotSupportedError",
    "OutOfMemoryError",
    "check_cublas",
    "check_cuda",
    "check_cudnn",
    "check_curand",
]

_P = ParamSpec("_P")


class DnnbindError(RuntimeError):
    """Base of dnnbind's own errors. Bad arguments raise the built-in exceptions instead."""


class OutOfMemoryError(DnnbindError, MemoryError):
    """The device or the host has no room for an allocation."""


class NotSupportedError(DnnbindError):
    """The problem is valid, but no engine can run it under the current options."""


class LibraryNotFoundError(DnnbindError):
    """A library is missing, incomplete or mixed with another copy."""


class DeviceUnavailableError(DnnbindError):
    """A GPU was asked for, or is there, and cannot be used."""


class NativeError(DnnbindError):
    """A native call failed.

    Attributes:
        status: The number that the call returned.
        status_name: Its name in NVIDIA's manual.
        function: The name of the call.
        location: ``file:line`` of the nearest caller outside dnnbind.
    """

    def __init__(
        self,
        message: str,
        status: int = 0,
        status_name: str = "",
        function: str = "",
        location: str = "",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.status_name = status_name
        self.function = function
        self.location = location


class CudaError(NativeError):
    """The CUDA driver, the CUDA runtime or NVRTC failed."""


class CudnnError(NativeError):
    """cuDNN failed."""


class CublasError(NativeError):
    """cuBLAS failed."""


class CurandError(NativeError):
    """cuRAND failed."""


class _CudaOutOfMemoryError(CudaError, OutOfMemoryError): ...


class _CudnnOutOfMemoryError(CudnnError, OutOfMemoryError): ...


class _CublasOutOfMemoryError(CublasError, OutOfMemoryError): ...


class _CurandOutOfMemoryError(CurandError, OutOfMemoryError): ...


class _CudnnNotSupportedError(CudnnError, NotSupportedError): ...


class _CublasNotSupportedError(CublasError, NotSupportedError): ...


#: Says why the GPU can do no more work, if so. The driver's binding replaces it.
_sticky_error: Callable[[], str] = str
#: Tells whether the GPU is all but full. The driver's binding replaces it too.
_memory_is_exhausted: Callable[[], bool] = bool
# An error's location is the first frame outside these.
_PLUMBING = ("dnnbind", "contextlib", "functools")


@dataclass
class _Library:
    """How one library's statuses become exceptions. Its binding may replace the last two."""

    error: type[NativeError]
    special: Mapping[Any, type[NativeError]]
    #: The statuses that the library may also give when it runs out of GPU memory, and their class.
    vague: Mapping[int, type[NativeError]]
    name: Callable[[Any], str]
    explain: Callable[[Any], str] = lambda status: ""

    def failure(self, status: Any, function: str) -> NativeError:
        code = operator.index(status)
        name, explanation, location = self.name(status), self.explain(status), _caller()
        kind = self.special.get(name) or self.special.get(code, self.error)
        if kind is self.error and code in self.vague and _memory_is_exhausted():
            kind, explanation = self.vague[code], f"The GPU is out of memory. {explanation}".strip()
        if not issubclass(kind, CudaError | NotSupportedError):
            explanation = " ".join(filter(None, (_sticky_error(), explanation)))
        message = f"{function} failed with {name} ({code}) at {location}"
        if explanation:
            message += f": {explanation}"
        return kind(message, code, name, function, location)

    def check(self, function: Callable[_P, Any]) -> Callable[_P, Any]:
        if not callable(function):  # a status, as C++'s macros take, which would pass unseen
            raise TypeError(
                f"a check takes the function, not its result {function!r}: "
                "write check_cuda(function)(arguments), or use it as a decorator"
            )
        label = getattr(function, "__name__", repr(function))

        @functools.wraps(function)
        def checked(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            status = result = function(*args, **kwargs)
            if isinstance(result, tuple):
                status = result[0]
                if status == 0:
                    return result[1] if len(result) == 2 else result[1:] or None
            elif status == 0:
                return None
            if not hasattr(status, "__index__"):
                raise TypeError(f"{label} must return a status or (status, *values): {result!r}")
            raise self.failure(status, label)

        return checked


def _caller() -> str:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _names(prefix: str, table: Mapping[int, str]) -> Callable[[Any], str]:
    return lambda status: f"{prefix}_STATUS_{table.get(status, f'UNKNOWN_{int(status)}')}"


_CUDA = _Library(
    CudaError,
    # By name, since NVRTC numbers its statuses differently from the driver and the runtime.
    dict.fromkeys(
        ("CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation", "NVRTC_ERROR_OUT_OF_MEMORY"),
        _CudaOutOfMemoryError,
    ),
    {},
    _names("CUDA", {}),
)
_CUDNN = _Library(
    CudnnError,
    dict.fromkeys((4003, 4004), _CudnnOutOfMemoryError)
    | dict.fromkeys(range(3000, 4000), _CudnnNotSupportedError),
    dict.fromkeys((1001, *range(4000, 6000)), _CudnnOutOfMemoryError),
    _names("CUDNN", _statuses.CUDNN),
)
_CUBLAS = _Library(
    CublasError,
    {3: _CublasOutOfMemoryError, 15: _CublasNotSupportedError},
    dict.fromkeys((1, 13, 14), _CublasOutOfMemoryError),
    _names("CUBLAS", _statuses.CUBLAS),
)
_CURAND = _Library(
    CurandError,
    {102: _CurandOutOfMemoryError},
    dict.fromkeys((201, 203), _CurandOutOfMemoryError),
    _names("CURAND", _statuses.CURAND),
)


def check_cuda(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """Make a call that returns a CUDA status, or ``(status, *values)``, raise `CudaError`.

    On success the decorated call returns ``None``, the one value, or a tuple of the values.
    cuda-python's driver, runtime and NVRTC statuses all work; a plain int is a ``cudaError_t``.

    >>> check_cuda(lambda: (0, 132))()
    132
    """
    return _CUDA.check(function)


def check_cudnn(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """Like `check_cuda`, for cuDNN: raises `CudnnError`.

    >>> try:
    ...     check_cudnn(lambda: 2000)()
    ... except CudnnError as error:
    ...     print(error.status_name)
    CUDNN_STATUS_BAD_PARAM
    """
    return _CUDNN.check(function)


def check_cublas(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """Like `check_cuda`, for cuBLAS: raises `CublasError`."""
    return _CUBLAS.check(function)


def check_curand(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """Like `check_cuda`, for cuRAND: raises `CurandError`."""
    return _CURAND.check(function)
