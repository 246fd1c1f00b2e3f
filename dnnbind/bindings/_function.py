"""The functions of the raw modules: declared in C's words, and bound at their first call.

ctypes cuts an integer to its parameter's width and takes any address on trust. So each argument is
checked against its C type here first.
"""

from __future__ import annotations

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
# The sizes of the items that such a pointer may point at. A complex number is also two floats.
_ITEM_SIZES = {"__half": {2}, "__nv_bfloat16": {2}, "cuComplex": {4, 8}, "cuDoubleComplex": {8, 16}}
_REFERENCE = type(ctypes.byref(ctypes.c_int()))
_CALLBACK = ctypes.CFUNCTYPE(None).__mro__[1]
_POINTERS: tuple[Any, ...] = _REFERENCE, ctypes.Array, ctypes._Pointer, _CALLBACK, ctypes.c_char_p
_VALUES: tuple[Any, ...] = ctypes._SimpleCData, ctypes.Structure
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
        if "*" not in kind:
            return _Pointer(label, is_stream=kind == "cudaStream_t").convert
        pointee = kind.removesuffix("*")
        written = not pointee.endswith("const") if "*" in pointee else "const" not in pointee
        pointee = pointee.removeprefix("const ")
        known = "*" in pointee or pointee in C_TYPES or pointee in self._types
        item = self._c_type(pointee) if known else None
        return _Pointer(
            label,
            item_sizes={ctypes.sizeof(item)} if item else _ITEM_SIZES.get(pointee),
            written=written,
            receives_pointer=written and item is ctypes.c_void_p,
            is_text=kind == "const char*",
            is_factor=name.startswith(("alpha", "beta")),
        ).convert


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


class _Pointer:
    """A parameter that is a pointer or a handle.

    Args:
        label: Its function and its declaration.
        item_sizes: Those that it may point at, if its type tells. Bytes always pass.
        written: Whether the function may write through it.
        receives_pointer: Whether what the function writes is a pointer or a handle.
        is_text: Whether it is a C string.
        is_stream: Whether it is a ``cudaStream_t``.
        is_factor: Whether it is an alpha or a beta, which is easily passed by value in error.
    """

    def __init__(
        self,
        label: str,
        *,
        item_sizes: set[int] | None = None,
        written: bool = False,
        receives_pointer: bool = False,
        is_text: bool = False,
        is_stream: bool = False,
        is_factor: bool = False,
    ) -> None:
        self._label, self._item_sizes, self._written = label, item_sizes, written
        self._receives_pointer, self._is_text, self._is_stream = (
            receives_pointer,
            is_text,
            is_stream,
        )
        self._least = _FIRST_PAGE if is_factor else 0

    def convert(self, value: Any) -> Any:
        """Return what ctypes takes as this ``void*``."""
        if value is None or (type(value) is int and self._least <= value < 1 << 64):
            return value
        if isinstance(value, ctypes.c_void_p) and not self._receives_pointer:
            return value
        if isinstance(value, _POINTERS + _VALUES):
            if self._item_sizes:
                self._check_item_size(_item_size(value))
            return value if isinstance(value, _POINTERS) else ctypes.byref(value)
        if isinstance(value, int | float | complex | np.number):
            if isinstance(value, np.integer) and self._least <= value:
                return int(value)
            raise (ValueError if type(value) is int else TypeError)(
                f"{self._label} is a pointer, and {value!r} is no address; "
                "pass a number as a ctypes value, such as ctypes.c_float(1)"
            )
        if self._is_text and isinstance(value, str | os.PathLike):
            return os.fsencode(value)
        return stream_handle(value) if self._is_stream else self._memory(value)

    def _memory(self, value: Any) -> Any:
        is_frozen = isinstance(value, np.ndarray) and not value.flags.writeable
        if self._written and (is_frozen or isinstance(value, bytes)):
            raise ValueError(f"{self._label} is written to, but was given read-only memory")
        if isinstance(value, bytes):
            return value
        if self._item_sizes:
            self._check_item_size(getattr(getattr(value, "dtype", None), "itemsize", 1))
        try:
            return address(value)
        except TypeError:
            raise TypeError(
                f"{self._label} takes an address, None, a ctypes value, an owner or an array, "
                f"not {type(value).__name__}"
            ) from None

    def _check_item_size(self, size: int) -> None:
        if self._item_sizes and size != 1 and size not in self._item_sizes:
            raise TypeError(
                f"{self._label} points at items of {max(self._item_sizes)} bytes, "
                f"but was given items of {size}"
            )


def _item_size(value: Any) -> int:
    """Return the size of what a ctypes object holds, or points at."""
    if isinstance(value, ctypes.c_char_p):
        return 1
    kind: Any = type(getattr(value, "_obj", value))
    if isinstance(value, ctypes._Pointer):
        kind = kind._type_
    while issubclass(kind, ctypes.Array):
        kind = kind._type_
    return ctypes.sizeof(kind)
