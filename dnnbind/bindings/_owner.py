"""The one owner of native handles."""

from __future__ import annotations

import collections
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

from dnnbind.errors import DnnbindError

Destroy = Callable[[int], Any]

_deferred: collections.deque[tuple[Destroy, int, int]] = collections.deque()


class Owner:
    """Holds a native handle until `close`, the end of a ``with`` block, or garbage collection."""

    #: Whether destroying it waits for the GPU, which would break a capture in progress. Garbage
    #: collection then leaves it for `release_deferred`.
    _waits = False
    _ptr: int | None = None

    def _own(self, ptr: int, destroy: Destroy | None) -> None:
        """Take `ptr`, before anything else can fail. Without `destroy` it is borrowed."""
        self._ptr = ptr
        self._finalizer = None
        if destroy is not None:
            self._finalizer = weakref.finalize(
                self, _collect, self._waits, destroy, ptr, os.getpid()
            )
            self._finalizer.atexit = False

    @property
    def ptr(self) -> int:
        """The native handle. A `ValueError` once closed."""
        if self._ptr is None:
            raise ValueError(f"this {type(self).__name__} is closed")
        return self._ptr

    def close(self) -> None:
        """Release the handle now. Closing twice does nothing."""
        self._ptr = None
        if self._finalizer and (detached := self._finalizer.detach()):
            _, destroy, ptr, pid = detached[2]
            if pid == os.getpid():
                destroy(ptr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} holds a native handle and cannot be copied")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {'closed' if self._ptr is None else hex(self._ptr)}>"


def release_deferred() -> None:
    """Destroy what garbage collection left. For callers that cannot be inside a capture."""
    while True:
        try:
            entry = _deferred.popleft()
        except IndexError:
            return
        _collect(False, *entry)


def _collect(defer: bool, destroy: Destroy, ptr: int, pid: int) -> None:
    if pid != os.getpid():  # a forked child must leave its parent's handles alone
        return
    if defer:
        _deferred.append((destroy, ptr, pid))
        return
    try:
        destroy(ptr)
    except DnnbindError as error:
        warnings.warn(f"could not release a native handle: {error}", ResourceWarning, stacklevel=1)
