"""Loading cuBLAS."""

from __future__ import annotations

import ctypes

from dnnbind import errors
from dnnbind.bindings._library import Library, locate
from dnnbind.errors import check_cublas


def _load() -> ctypes.CDLL:
    opened = ctypes.CDLL(str(locate("cublas", "cuBLAS")))
    describe = library.functions["cublasGetStatusString"]
    errors._CUBLAS.explain = lambda status: describe(status).decode()
    return opened


library = Library("cublas", "cuBLAS", check_cublas, _load)
