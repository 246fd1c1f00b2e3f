"""Thin, checked, owning bindings to NVIDIA's libraries. Each library loads at its first use."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from dnnbind.bindings import cuda

if TYPE_CHECKING:
    from dnnbind.bindings import cublas, cublaslt, cudnn, curand

__all__ = ["cublas", "cublaslt", "cuda", "cudnn", "curand"]


def __getattr__(name: str) -> ModuleType:
    """Import a library's bindings, which are thousands of names, when they are first named."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
