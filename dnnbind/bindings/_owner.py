"""The one owner of native handles.

Garbage collection only queues a handle, which takes no Python code and so cannot swallow an
interrupt. It is destroyed when the next handle is made, or at the next wait for a device.
"""

from __future__ import annotations

import collections
import functools
import itertools
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from dnnbind._core.finalizer import Finalizer
from dnnbind.bindings._device_waits import wait_for_device
from dnnbind.errors import DnnbindError

Destroy = Callable[[int], Any]
_T = TypeVar("_T")


class _Native(NamedTuple):
    """A handle that is ours to destroy."""

    kind: str
    ptr: int
    destroy: Destroy


# By serial number, as addresses are reused. Whoever pops an entry destroys its handle.
_live: dict[int, _Native] = {}
_serials = itertools.count()
_dropped: collections.deque[int] = collections.deque()
_dropped_synchronizing: collections.deque[int] = collections.deque()
#: An entry for each `call_without_synchronizing` in progress.
_postponements: set[object] = set()

if hasattr(os, "register_at_fork"):  # a child must leave its parent's handles alone
    os.register_at_fork(after_in_child=_live.clear)


class Owner:
    """Holds a native handle until `close`, the end of a ``with`` block, or garbage collection."""

    #: Destructors that synchronise are deferred to `release_deferred`, because garbage collection
    #: may run during stream capture.
    _synchronizes = False
    #: What `live_handles` counts it as, such as ``cudnn.Handle``.
    _kind: str
    _ptr: int | None = None
    _finalizer: Finalizer | None = None

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("dnnbind.bindings."):
            cls._kind = f"{cls.__module__.split('.')[2]}.{cls.__name__}"

    def _own(self, ptr: int, destroy: Destroy | None) -> None:
        """Take `ptr`, before anything else can fail. Without `destroy` it is borrowed."""
        self._ptr = ptr
        if destroy is not None:
            queue = _dropped
            if self._synchronizes:
                queue, destroy = _dropped_synchronizing, functools.partial(wait_for_device, destroy)
            self._finalizer = Finalizer(queue.append, serial := next(_serials))
            _live[serial] = _Native(self._kind, ptr, destroy)
        if _dropped:
            release_dropped()

    @property
    def ptr(self) -> int:
        """The native handle. A `ValueError` once closed."""
        if self._ptr is None:
            raise ValueError(f"this {type(self).__name__} is closed")
        return self._ptr

    def _require_open(self) -> Self:
        """For a call in which another native object uses this handle."""
        _ = self.ptr
        return self

    def close(self) -> None:
        """Release the handle now. Closing twice does nothing."""
        self._ptr = None
        if self._finalizer:
            _release(self._finalizer.argument)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} holds a native handle and cannot be copied")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {'closed' if self._ptr is None else hex(self._ptr)}>"


def own(kind: str, ptr: int, destroy: Destroy) -> Owner:
    """Return an owner for a handle that needs no class."""
    owner = Owner()
    owner._kind = kind
    owner._own(ptr, destroy)
    return owner


def live_handles() -> dict[str, int]:
    """Count the handles that are not yet destroyed, by their kind."""
    release_dropped()
    return dict(sorted(collections.Counter(each.kind for each in _live.copy().values()).items()))


def call_without_synchronizing(function: Callable[..., _T], *args: Any) -> _T:
    """Call `function` with `release_deferred` turned off on all threads: a capture may be open."""
    token = object()
    try:
        _postponements.add(token)
        return function(*args)
    finally:
        _postponements.discard(token)


def release_dropped() -> None:
    """Destroy the handles that garbage collection queued, if that does not wait for the GPU."""
    while _release_next(_dropped):
        pass


def release_deferred() -> None:
    """Destroy all handles that garbage collection queued. It waits for the GPU."""
    release_dropped()
    while not _postponements and _release_next(_dropped_synchronizing):
        pass


def _release_next(queue: collections.deque[int]) -> bool:
    try:
        serial = queue.popleft()
    except IndexError:
        return False
    try:
        _release(serial)
    except DnnbindError as error:
        warnings.warn(f"could not release a handle: {error}", ResourceWarning, stacklevel=1)
    return True


def _release(serial: int) -> None:
    if native := _live.pop(serial, None):
        native.destroy(native.ptr)
