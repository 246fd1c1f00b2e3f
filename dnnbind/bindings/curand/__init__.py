"""cuRAND: seeded random numbers, written to GPU memory."""

from dnnbind.bindings.curand import raw
from dnnbind.bindings.curand._generator import Generator
from dnnbind.bindings.curand._library import version

__all__ = ["Generator", "raw", "version"]
