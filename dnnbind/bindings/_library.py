"""Finding NVIDIA's libraries, and calling them through ctypes."""

from __future__ import annotations

import ctypes
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dnnbind.errors import LibraryNotFoundError

INSTALL_HINT = (
    "Install NVIDIA's libraries with dnnbind's extra: pip install '.[cu13]' in its checkout "
    "('.[cu12]' for a driver older than 580)."
)

#: A function's result type, then its argument types.
Signature = tuple[Any, ...]


def locate(name: str, title: str) -> Path:
    """Load a library, preferring a copy that the process already has, and return its file."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # noqa: PLC0415 - slow to import

        return Path(str(load_nvidia_dynamic_lib(name).abs_path))
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0].partition(": No such file")[0]
        raise LibraryNotFoundError(
            f"{title} could not be loaded ({cause}). {INSTALL_HINT}"
        ) from error


def loader(name: str, title: str) -> Callable[[], ctypes.CDLL]:
    """Return a function that opens a library, once."""
    return functools.cache(lambda: ctypes.CDLL(str(locate(name, title))))


class Library:
    """A shared library whose functions are bound, and checked, at their first use."""

    def __init__(
        self,
        load: Callable[[], ctypes.CDLL],
        signatures: Mapping[str, Signature],
        check: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        self._load = load
        self._signatures = signatures
        self._check = check

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in self._signatures:
            raise AttributeError(name)
        library = self._load()
        try:
            function: Any = library[name]
        except AttributeError:
            message = f"{library._name} is too old: it has no {name}. {INSTALL_HINT}"
            raise LibraryNotFoundError(message) from None
        function.restype, *function.argtypes = self._signatures[name]
        bound = self._check(function) if function.restype is ctypes.c_int else function
        setattr(self, name, bound)
        return bound

    @functools.cache  # noqa: B019 - a library lasts as long as the process
    def unchecked(self, name: str, *, keep_gil: bool) -> Callable[..., int]:
        """Return a function for the launch path, which neither converts nor checks anything.

        Pass every pointer as a ctypes object or bytes: a Python int would be cut to 32 bits. Only a
        function that never blocks may `keep_gil`.
        """
        library = self._load()
        kind = ctypes.PyDLL if keep_gil else ctypes.CDLL
        return kind(library._name, handle=library._handle)[name]


class NativeLog:
    """Where a library's messages go. The library itself may send more than `level` asks for."""

    level = logging.CRITICAL + 1

    def write(self, level: int, message: bytes) -> None:
        if level >= self.level:
            logging.getLogger("dnnbind").log(level, "%s", message.decode(errors="replace").rstrip())


def create_handle(create: Callable[..., Any], *args: Any) -> int:
    """Call a function whose last argument receives a new handle, and return the handle."""
    handle = ctypes.c_void_p()
    create(*args, ctypes.byref(handle))
    return handle.value or 0


def pointer_argument(address: int) -> Any:
    """Return an address as the object that an unchecked function takes fastest."""
    return ctypes.byref(ctypes.c_char.from_address(address))


def answer_slot() -> tuple[Any, Sequence[int]]:
    """Return an argument that receives a handle, and the one-element sequence that shows it."""
    slot = ctypes.c_void_p()
    return ctypes.byref(slot), memoryview(slot).cast("B").cast("P")
