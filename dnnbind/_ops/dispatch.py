"""Pickles of 0.1.0 name this module."""

from dnnbind._dispatch.plan import Plan

__all__ = ["Plan"]
