"""Thin, checked, owning bindings to NVIDIA's libraries. Each library loads at its first use."""

from dnnbind.bindings import cuda, cudnn

__all__ = ["cuda", "cudnn"]
