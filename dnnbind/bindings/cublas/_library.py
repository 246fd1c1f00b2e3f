"""Which cuBLAS is loaded."""

from __future__ import annotations

from dnnbind.bindings.cublas._loading import library


def version() -> int:
    """Return cuBLAS's version, such as 130100 for 13.1.0. Needs no GPU."""
    major, minor, patch = library.version()
    return major * 10000 + minor * 100 + patch
