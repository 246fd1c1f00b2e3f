"""cuRAND: seeded random numbers, written to GPU memory."""

from dnnbind.bindings.curand._generator import Generator

__all__ = ["Generator"]
