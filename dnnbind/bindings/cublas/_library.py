"""Loading cuBLAS."""

from __future__ import annotations

import ctypes

from dnnbind import errors
from dnnbind.bindings._library import Library, loader
from dnnbind.bindings.cublas import _generated as c
from dnnbind.errors import check_cublas

_open = loader("cublas", "cuBLAS")


def _load() -> ctypes.CDLL:
    library = _open()
    errors._CUBLAS.explain = lambda status: ctypes.string_at(
        lib.cublasGetStatusString(status)
    ).decode()
    return library


lib = Library(_load, c.SIGNATURES, check_cublas)
lt = Library(loader("cublasLt", "cuBLAS"), c.SIGNATURES, check_cublas)


def version() -> int:
    """Return cuBLAS's version, such as 130100 for 13.1.0. Needs no GPU."""
    parts = [ctypes.c_int() for _ in range(3)]
    for kind, part in enumerate(parts):  # major, minor and patch
        lib.cublasGetProperty(kind, ctypes.byref(part))
    return parts[0].value * 10000 + parts[1].value * 100 + parts[2].value
