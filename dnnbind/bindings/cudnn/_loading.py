"""Loading one complete copy of cuDNN.

``libcudnn`` is a shim that opens its parts by name when they are first needed. It aborts the
process if one is missing, and takes one from another copy if the loader path offers it. So the
parts are checked and loaded here, by their full paths, before the first call.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dnnbind import errors
from dnnbind.bindings._library import INSTALL_HINT, Library, locate
from dnnbind.errors import CudnnError, LibraryNotFoundError, check_cudnn

_SHIM = "libcudnn.so.9"
# Each depends only on those before it.
_PARTS = ("graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled")
_NEWER_PARTS = ("engines_tensor_ir", "ext")
# Recurrent networks, the CTC loss and the classic attention, which few programs call.
_PART_ON_DEMAND = "adv"
_REINSTALL = (
    "Keep one complete cuDNN 9: uninstall every nvidia-cudnn-* package and take other copies off "
    f"LD_LIBRARY_PATH. {INSTALL_HINT}"
)
_VERSION_MISMATCH, _LOADING_FAILED, _PART_UNAVAILABLE = 1002, 1008, 3009

_opened: dict[str, ctypes.CDLL] = {}


def _load() -> ctypes.CDLL:
    path = _locate()
    parts = [*_PARTS, *(part for part in _NEWER_PARTS if _file(path, part).exists())]
    folders = {file.resolve().parent for file in (path, _file(path, "graph"))}
    if strangers := _loaded_folders() - folders:
        raise _unusable(path, f"is mixed with parts loaded from {', '.join(map(str, strangers))}")
    _open(path, parts)
    shim = ctypes.CDLL(str(path))
    if shim.cudnnGetVersion() != _opened["graph"].cudnnGetVersion():
        raise _unusable(path, "mixes files of different versions")
    errors._CUDNN.explain = _explain
    return shim


def _file(path: Path, part: str) -> Path:
    return path.with_name(path.name.replace("cudnn", f"cudnn_{part}"))


def _open(path: Path, parts: Sequence[str]) -> None:
    """Load parts of the cuDNN whose shim is at `path`, and check their versions."""
    if missing := [_file(path, part).name for part in parts if not _file(path, part).exists()]:
        raise _unusable(path, f"lacks {', '.join(missing)}")
    try:
        opened = {part: ctypes.CDLL(str(_file(path, part))) for part in parts}
    except OSError as error:
        raise _unusable(path, f"cannot be loaded ({error})") from error
    try:
        for part in opened.keys() & {"ops", "cnn", "adv"}:
            check_cudnn(opened[part][f"cudnn{part.title()}VersionCheck"])()
    except CudnnError as error:
        raise _unusable(path, "mixes files of different versions") from error
    _opened.update(opened)


def _locate() -> Path:
    try:
        return locate("cudnn", "cuDNN 9")
    except LibraryNotFoundError as error:
        copies = _copies()
        if not copies or any(copy.name.startswith(_SHIM) for copy in copies):
            raise
        raise LibraryNotFoundError(
            f"dnnbind needs cuDNN 9, but there is only cuDNN {copies[0].name.split('.')[2]}: "
            f"{copies[0]}. {INSTALL_HINT}"
        ) from error


def _copies() -> list[Path]:
    """Return the shims of any version that wheels, conda, the loader's path and its cache have."""
    from ctypes.util import find_library  # noqa: PLC0415 - slow to import

    folders = [Path(entry, "nvidia", "cudnn", "lib") for entry in sys.path]
    folders += Path(sys.prefix, "lib"), *_loaded_folders()
    folders += map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    shims = [shim for folder in folders for shim in sorted(folder.glob("libcudnn.so.*"))]
    return shims or [Path(name) for name in [find_library("cudnn")] if name and ".so." in name]


def _loaded_folders() -> set[Path]:
    maps = Path("/proc/self/maps")
    lines = os.fsdecode(maps.read_bytes()).splitlines() if maps.exists() else []
    return {Path(line.split(maxsplit=5)[5]).parent for line in lines if "/libcudnn_" in line}


def _unusable(path: Path, problem: str) -> LibraryNotFoundError:
    others = sorted({str(copy.parent) for copy in _copies()} - {str(path.parent), "."})
    also = f" There is another copy in {', '.join(others)}." if others else ""
    return LibraryNotFoundError(f"The cuDNN in {path.parent} {problem}.{also} {_REINSTALL}")


class _Cudnn(Library):
    def symbol(self, name: str) -> Any:
        function = super().symbol(name)
        if not any(hasattr(part, name) for part in _opened.copy().values()):
            _open(Path(self._load()._name), [_PART_ON_DEMAND])
        return function


library = _Cudnn("cudnn", "cuDNN", check_cudnn, _load)


def _explain(status: Any) -> str:
    text = take_last_error()
    if status in (_VERSION_MISMATCH, _LOADING_FAILED, _PART_UNAVAILABLE):
        return f"{text} {_REINSTALL}".lstrip()
    return text


def take_last_error() -> str:
    """Return and clear this thread's error text, which would otherwise land on the next error."""
    text = ctypes.create_string_buffer(4096)
    library.functions["cudnnGetLastErrorString"](text, len(text))
    return " ".join(text.value.decode(errors="replace").split())
