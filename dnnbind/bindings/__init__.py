"""Thin, checked, owning bindings to NVIDIA's libraries. Each library loads at its first use."""

from dnnbind.bindings import cublas, cuda, cudnn, curand

__all__ = ["cublas", "cuda", "cudnn", "curand"]
