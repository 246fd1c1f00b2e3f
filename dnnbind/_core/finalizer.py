"""Finalizers that run no Python code.

CPython discards an exception that is raised in ``__del__``, so a Ctrl-C that lands in a finalizer
written in Python is lost, along with the rest of the finalizer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Finalizer(functools.partial):  # type: ignore[type-arg]
    """Calls ``function(*args)`` when it is dropped. The function must be a built-in one."""

    __slots__ = ()
    __del__ = functools.partial.__call__

    def replace(self, function: Callable[..., Any], *args: Any) -> None:
        """Change the call, atomically."""
        self.__setstate__((function, args, None, None))  # type: ignore[attr-defined]
