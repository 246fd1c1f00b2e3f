"""Learning that someone else's CUDA graph is gone.

The driver says so by calling a C function from a thread of its own, perhaps after Python has shut
down. So that function is no callback, but the one with which CPython opens a lock.
"""

from __future__ import annotations

import ctypes
from typing import Any

from dnnbind.bindings.cuda._api import cu

_NO_DESTRUCTOR_SYNC = _MOVE = 1
_Lock = ctypes.c_void_p

_new_lock = ctypes.PYFUNCTYPE(_Lock)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, _Lock)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _Lock, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value


class GraphWatch:
    """Follows a graph, and every copy and instance of it."""

    def __init__(self, graph: Any) -> None:
        self._lock = _new_lock()
        _acquire(self._lock, 0)
        token = cu.cuUserObjectCreate(self._lock, _RELEASE, 1, _NO_DESTRUCTOR_SYNC)
        cu.cuGraphRetainUserObject(graph, token, 1, _MOVE)

    def is_gone(self) -> bool:
        """Tell whether all are destroyed, and their last launch has finished."""
        if self._lock and _acquire(self._lock, 0):
            lock, self._lock = self._lock, None
            _free_lock(lock)
        return self._lock is None
