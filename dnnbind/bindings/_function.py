"""The functions of the raw modules: declared in C's words, and bound at their first call.

ctypes cuts an integer to its parameter's width and takes any address on trust. So each argument is
checked against its C type here first.
"""

from __future__ import annotations

import array
import ctypes
import functools
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dnnbind._core.arguments import real, stream_handle
from dnnbind.bindings._arguments import address
from dnnbind.bindings._library import Library
from dnnbind.bindings._owner import Owner

_Convert = Callable[[Any], Any]

#: C's own types, and those that the libraries take from the CUDA runtime.
C_TYPES: dict[str, Any] = {
    "char": ctypes.c_char,
    "unsigned char": ctypes.c_ubyte,
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "unsigned int": ctypes.c_uint,
    "long long int": ctypes.c_longlong,
    "unsigned long long": ctypes.c_ulonglong,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "cudaStream_t": ctypes.c_void_p,
    "cudaGraph_t": ctypes.c_void_p,
}
# The dtypes that hold the types that ctypes lacks. A complex number is also two floats.
_ITEMS = {
    "__half": ("float16", "int16", "uint16"),
    "__nv_bfloat16": ("bfloat16", "int16", "uint16"),
    "cuComplex": ("complex64", "float32", "structs of 8 bytes"),
    "cuDoubleComplex": ("complex128", "float64", "structs of 16 bytes"),
}
_BYTES = "int8", "uint8"
_REFERENCE = type(ctypes.byref(ctypes.c_int()))
_CALLBACK = ctypes.CFUNCTYPE(None).__mro__[1]
_ADDRESSES: tuple[Any, ...] = ctypes.c_void_p, ctypes._Pointer, _CALLBACK
_POINTERS: tuple[Any, ...] = _REFERENCE, ctypes.Array, ctypes._Pointer, _CALLBACK, ctypes.c_char_p
_VALUES: tuple[Any, ...] = ctypes._SimpleCData, ctypes.Structure
_HANDLES = "cudnnHandle_t", "cublasHandle_t"
# No memory is mapped below this address.
_FIRST_PAGE = 4096


class Function:
    """A C function. If it returns a status, a call returns ``None`` or raises the library's error.

    Args:
        library: Where it is.
        types: The typedefs that its declaration may use.
        declaration: Its prototype, in which each parameter has a name and no array appears.
    """

    def __init__(self, library: Library, types: Mapping[str, Any], declaration: str) -> None:
        self._library, self._types = library, types
        head, _, self._parameter_list = declaration.partition("(")
        self._result, _, self.__name__ = head.rpartition(" ")
        library.functions[self.__name__] = self

    @functools.cached_property
    def _parameters(self) -> list[str]:
        return [each.strip() for each in self._parameter_list.removesuffix(")").split(",") if each]

    def __call__(self, *args: Any) -> Any:
        if len(args) != len(self._parameters):
            raise TypeError(f"{self!r} takes {len(self._parameters)} arguments, not {len(args)}")
        converted = [*map(operator.call, self._converters, args)]
        return self._native(*converted)

    def __repr__(self) -> str:
        return f"{self._result} {self.__name__}({', '.join(self._parameters)})"

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        return repr(self)

    @functools.cached_property
    def _native(self) -> Callable[..., Any]:
        function = self._library.symbol(self.__name__)
        function.restype, function.argtypes = self.restype, self.argtypes
        return self._library.check(function) if self._result.endswith("Status_t") else function

    @property
    def restype(self) -> Any:
        """The ctypes type of the result."""
        special = {"void": None, "const char*": ctypes.c_char_p}
        return special[self._result] if self._result in special else self._c_type(self._result)

    @property
    def argtypes(self) -> list[Any]:
        """The ctypes type of each parameter."""
        return [self._c_type(each.rpartition(" ")[0]) for each in self._parameters]

    def _c_type(self, kind: str) -> Any:
        found = ctypes.c_void_p if "*" in kind else C_TYPES.get(kind) or self._types[kind]
        return ctypes.c_void_p if issubclass(found, _CALLBACK) else found

    @functools.cached_property
    def _converters(self) -> list[_Convert]:
        return [self._converter(*each.rsplit(" ", 1)) for each in self._parameters]

    def _converter(self, kind: str, name: str) -> _Convert:
        label, c_type = f"{self.__name__}: {kind} {name}", self._c_type(kind)
        if c_type in (ctypes.c_float, ctypes.c_double):
            return lambda value: real(label, _unboxed(value))
        if c_type is not ctypes.c_void_p:
            return _integer(label, c_type)
        if "*" in kind:
            pointee = kind.removesuffix("*").removeprefix("const ")
            known = "*" in pointee or pointee in C_TYPES or pointee in self._types
            return _Pointer(label, kind, name, self._c_type(pointee) if known else None).convert
        if issubclass(self._types.get(kind, c_type), _CALLBACK):
            return _callback(label, self._types[kind])
        return _handle(label, kind, self._types)


#: Takes a raw function, and returns it for a warm path: ctypes gets the arguments as they are, and
#: only the status is checked.
direct: Callable[[Callable[..., Any]], Callable[..., Any]] = operator.attrgetter("_native")


def _unboxed(value: Any) -> Any:
    return value.value if isinstance(value, ctypes._SimpleCData) else value


def _integer(label: str, c_type: Any) -> _Convert:
    bits = 8 * ctypes.sizeof(c_type)
    least = -(1 << bits - 1) if c_type(-1).value < 0 else 0
    limit = least + (1 << bits)

    def convert(value: Any) -> int:
        try:
            number = value if type(value) is int else operator.index(_unboxed(value))
        except TypeError:
            raise TypeError(f"{label} must be an integer, not {value!r}") from None
        if not least <= number < limit:
            raise ValueError(f"{label} must be from {least} to {limit - 1}, not {number}")
        return number

    return convert


def _callback(label: str, c_type: Any) -> _Convert:
    # The library may call a callback at any time, even after another has taken its place.
    kept: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if _is_address(value) or isinstance(value, ctypes.c_void_p):
            return value
        if not callable(value):
            raise TypeError(f"{label} takes a function or None, not {type(value).__name__}")
        return kept.setdefault(id(value), value if isinstance(value, _CALLBACK) else c_type(value))

    return convert


def _handle(label: str, kind: str, types: Mapping[str, Any]) -> _Convert:
    """Return the converter for an opaque pointer, such as a handle, a descriptor or a stream."""
    fitting = kind, kind.replace("cublasLtHandle", "cublasHandle")  # cuBLASLt takes cuBLAS's too

    def is_of_another_kind(owner: Owner) -> bool:
        c_name = owner._kind.replace(".", "") + "_t"  # cudnn.Handle holds a cudnnHandle_t
        known = c_name in types or c_name in _HANDLES
        return owner._kind.startswith("cuda.") or (known and c_name not in fitting)

    def convert(value: Any) -> Any:
        if _is_address(value) or isinstance(value, _ADDRESSES):
            return value
        # A descriptor of cuBLASLt may be a struct of the caller's.
        if isinstance(getattr(value, "_obj", value), ctypes.Structure):
            return value if isinstance(value, _REFERENCE) else ctypes.byref(value)
        if isinstance(value, np.integer) or hasattr(value, "getPtr"):  # the latter is cuda-python's
            return convert(int(value))
        if kind == "cudaStream_t":
            try:
                return stream_handle(value)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{label}: {error}") from None
        wrong = is_of_another_kind(value) if isinstance(value, Owner) else hasattr(value, "dtype")
        if wrong or (ptr := getattr(value, "ptr", None)) is None:
            given = value._kind if isinstance(value, Owner) else type(value).__name__
            raise TypeError(
                f"{label} takes such a handle, as an int, a ctypes.c_void_p or its owner, "
                f"not {value if type(value) is int else given}"
            )
        return int(ptr)

    return convert


def _is_address(value: Any, least: int = 0) -> bool:
    return value is None or (type(value) is int and least <= value < 1 << 64)


class _Pointer:
    """A parameter that points at data.

    Args:
        label: Its function and its declaration.
        kind: Its C type.
        name: Its name.
        item: The ctypes type that it points at, if there is one.
    """

    def __init__(self, label: str, kind: str, name: str, item: Any) -> None:
        self._label, self._item, self._is_text = label, item, kind == "const char*"
        pointee = kind.removesuffix("*")
        self._written = not pointee.endswith("const") if "*" in pointee else "const" not in pointee
        self._receives_pointer = self._written and item is ctypes.c_void_p
        # A number is easily passed by value in error. A callback's own data may be any.
        self._least = 0 if name == "udata" else _FIRST_PAGE
        self._may_be_zero = not name.startswith(("alpha", "beta"))
        #: The dtypes that it may point at, besides bytes. Any, if there are none.
        self._dtypes = _dtypes_for(item) if item else _ITEMS.get(pointee.removeprefix("const "), ())
        self._is_integers = "int32" in self._dtypes or "int64" in self._dtypes
        on_gpu = item is ctypes.c_void_p or name.startswith("dev")
        self._takes_list = self._is_integers and not (self._written or on_gpu)

    def convert(self, value: Any) -> Any:
        """Return what ctypes takes as this ``void*``."""
        if _is_address(value, self._least) or (
            type(value) is int and not value and self._may_be_zero
        ):
            return value
        if isinstance(value, _POINTERS + _VALUES):
            return self._ctypes_object(value)
        if isinstance(value, np.int64 | np.uint64) or hasattr(value, "getPtr"):
            return self.convert(int(value))
        if isinstance(value, int | float | complex | np.number):
            raise (ValueError if type(value) is int else TypeError)(
                f"{self._label} is a pointer, and {value!r} is no address; "
                "pass a number as a ctypes value, such as ctypes.c_float(1)"
            )
        if self._takes_list and isinstance(value, list | tuple):
            entries = map(_integer(f"{self._label}: each entry", self._item), value)
            return (self._item * len(value))(*entries)
        if self._is_text and isinstance(value, str | os.PathLike):
            return os.fsencode(value)
        if isinstance(value, bytearray | memoryview | array.array):
            value = np.asarray(memoryview(value))
        return self._memory(value)

    def _ctypes_object(self, value: Any) -> Any:
        kind: Any = type(getattr(value, "_obj", value))
        if isinstance(value, ctypes._Pointer):
            kind = kind._type_
        if isinstance(value, _ADDRESSES):
            is_slot = not (isinstance(value, ctypes._Pointer) and issubclass(kind, _ADDRESSES))
            if self._receives_pointer and is_slot:
                return ctypes.byref(value)
            if isinstance(value, ctypes.c_void_p):
                return value
        if self._dtypes and not isinstance(value, ctypes.c_char_p):
            is_scalar = isinstance(getattr(value, "_obj", value), ctypes._SimpleCData)
            self._check_dtype(_ctypes_dtype(kind), () if is_scalar else _BYTES)
            if is_scalar and self._dtypes[0].startswith("complex"):
                raise TypeError(f"{self._label} points at two floats, but was given one")
        return value if isinstance(value, _POINTERS) else ctypes.byref(value)

    def _memory(self, value: Any) -> Any:
        is_numpy = isinstance(value, np.ndarray)
        if self._written and (isinstance(value, bytes) or (is_numpy and not value.flags.writeable)):
            raise ValueError(f"{self._label} is written to, but was given read-only memory")
        if isinstance(value, bytes):
            return value
        if self._dtypes and hasattr(value, "dtype"):
            self._check_dtype(_dtype_name(value.dtype))
        if self._is_integers and is_numpy and not value.flags.forc:  # these never have a stride
            raise ValueError(f"{self._label} is not one block of memory; pass a contiguous copy")
        if callable(data_ptr := getattr(value, "data_ptr", None)):
            return data_ptr()  # PyTorch has no array interface on the CPU, nor for a parameter
        try:
            return address(value)
        except TypeError:
            raise TypeError(
                f"{self._label} takes an address, None, a ctypes value, an owner"
                f"{', a list' * self._takes_list} or an array, not {type(value).__name__}"
            ) from None

    def _check_dtype(self, dtype: str, untyped: tuple[str, ...] = _BYTES) -> None:
        if dtype not in self._dtypes and dtype not in untyped:
            raise TypeError(f"{self._label} points at {self._dtypes[0]}, but was given {dtype}")


def _dtypes_for(item: Any) -> tuple[str, ...]:
    """Return the dtype of a ctypes type and, for an integer, those of either sign."""
    dtype = _ctypes_dtype(item)
    signed = dtype.removeprefix("u")
    return (dtype, signed, f"u{signed}") if signed.startswith("int") else (dtype,)


@functools.lru_cache(256)
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _ctypes_dtype(kind: Any) -> str:
    """Return NumPy's name for a ctypes type, or for its items. A pointer is an unsigned integer."""
    while issubclass(kind, ctypes.Array):
        kind = kind._type_
    size = ctypes.sizeof(kind)
    if issubclass(kind, ctypes.Structure):
        return f"structs of {size} bytes"
    code = kind._type_ if issubclass(kind, ctypes._SimpleCData) else "P"
    return f"{'float' if code in 'fdg' else 'uint' if code.isupper() else 'int'}{8 * size}"
