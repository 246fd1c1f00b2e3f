"""Finalizers that run no Python code.

CPython discards an exception that is raised in ``__del__``, so a Ctrl-C that lands in a finalizer
written in Python is lost, along with the rest of the finalizer.
"""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any


class Finalizer:
    """Calls ``function(argument)`` when it is dropped. The function must be a built-in one."""

    __slots__ = ("__del__",)
    #: Each instance's own. A bound method is the cheapest way to pair a function with an argument.
    __del__: MethodType

    def __init__(self, function: Callable[[Any], object], argument: Any) -> None:
        self.__del__ = MethodType(function, argument)

    @property
    def argument(self) -> Any:
        return self.__del__.__self__

    def redirect(self, function: Callable[[Any], object]) -> None:
        """Have another function called instead."""
        self.__del__ = MethodType(function, self.argument)
