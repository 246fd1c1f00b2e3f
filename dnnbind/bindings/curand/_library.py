"""Which cuRAND is loaded."""

from __future__ import annotations

from dnnbind.bindings.curand._loading import library


def version() -> int:
    """Return cuRAND's version, such as 10401 for 10.4.1. Needs no GPU."""
    major, minor, patch = library.version()
    return major * 1000 + minor * 100 + patch


def cuda_major() -> int:
    """Return the CUDA that cuRAND is built for, which only its own version tells."""
    return 13 if version() >= 10400 else 12
