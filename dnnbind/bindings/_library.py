"""Finding NVIDIA's libraries, and calling them through ctypes."""

from __future__ import annotations

import ctypes
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dnnbind.errors import LibraryNotFoundError

INSTALL_HINT = (
    "Install NVIDIA's libraries with dnnbind's extra: pip install '.[cu13]' in its checkout "
    "('.[cu12]' for a driver older than 580)."
)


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


class Library:
    """A shared library, which is loaded when one of its functions is first called.

    Args:
        prefix: That of its functions' names.
        title: Its name in messages.
        check: Makes a function that returns a status raise the library's error.
        load: Returns the library, opened. The default finds it by `prefix`.
    """

    def __init__(
        self,
        prefix: str,
        title: str,
        check: Callable[[Callable[..., Any]], Callable[..., Any]],
        load: Callable[[], ctypes.CDLL] | None = None,
    ) -> None:
        self._prefix, self._title, self.check = prefix, title, check
        self._load = functools.cache(load or (lambda: ctypes.CDLL(str(locate(prefix, title)))))
        #: Those that its raw module declares, by name.
        self.functions: dict[str, Callable[..., Any]] = {}

    def symbol(self, name: str) -> Any:
        """Return a new ctypes function, or raise if the loaded version lacks it."""
        library = self._load()
        try:
            return library[name]
        except AttributeError:
            version = ".".join(map(str, self.version()))
            raise LibraryNotFoundError(
                f"{self._title} {version} has no {name}; use a version that has it, in place of "
                f"{library._name}"
            ) from None

    def version(self) -> tuple[int, ...]:
        """Return the loaded library's major, minor and patch numbers."""
        parts = [ctypes.c_int() for _ in range(3)]
        for kind, part in enumerate(parts):
            self.functions[f"{self._prefix}GetProperty"](kind, part)
        return tuple(part.value for part in parts)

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
