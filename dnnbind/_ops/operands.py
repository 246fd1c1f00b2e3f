"""Pickles of 0.1.0 name this module."""

from dnnbind._dispatch.operands import TensorSpec

__all__ = ["TensorSpec"]
