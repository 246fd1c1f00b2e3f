"""A block of memory, and the streams that use it."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from dnnbind._core.finalizer import Finalizer
from dnnbind._core.stream import DeviceStream

Streams = tuple[DeviceStream, ...]
#: Takes a buffer's `lease` and all the streams that may use its memory, the writer first.
ReleaseHook = Callable[[Finalizer, Streams], None]


#: Its `token` is replaced whenever the streams of any watched buffer change.
watched = types.SimpleNamespace(token=object())


class Buffer:
    """What all views of one allocation share. `ordering` changes its streams."""

    #: The stream that last wrote it, then those that have read it since.
    users: Streams
    #: The streams on which another library may touch it at any time.
    shared: Streams
    #: Keeps another library's memory alive.
    owner: Any = None
    #: The address and size of another library's GPU memory.
    extent = (0, 0)
    #: Whether that library may reuse the memory as soon as `owner` is dropped, even under work on
    #: the library's own stream.
    needs_keepalive = False
    readonly = False
    pinned = False
    #: Returns the memory to its allocator when the buffer is dropped.
    lease: Finalizer
    #: Lets the allocator change what `lease` does, before another stream uses the memory.
    on_handover: ReleaseHook | None = None
    #: Whether a change of its streams replaces `watched.token`. See `ordering.SteadyReads`.
    is_watched = False

    def __init__(
        self,
        stream: DeviceStream,
        owner: Any = None,
        *,
        readonly: bool = False,
        pinned: bool = False,
    ) -> None:
        self.users, self.shared = (stream,), ()
        self.owner = owner
        self.readonly = readonly
        self.pinned = pinned

    def set_streams(self, users: Streams, shared: Streams) -> None:
        """Change `users` and `shared`. Every stream that is dropped has been waited for."""
        if not self.is_watched:
            self._record(users, shared)
            return
        watched.token = None  # which stays if an interrupt falls here
        self._record(users, shared)
        watched.token = object()

    def _record(self, users: Streams, shared: Streams) -> None:
        if self.on_handover is None:
            self.users, self.shared = users, shared
            return
        # Wherever an interrupt falls, the allocator knows of all streams that the buffer names.
        self.on_handover(self.lease, users + shared + self.users + self.shared)
        self.users, self.shared = users, shared
        self.on_handover(self.lease, users + shared)

    def is_private_to(self, stream: DeviceStream) -> bool:
        """Tell whether `stream` may write the buffer with no event before or after."""
        alone = (stream,)
        return self.users == alone and self.shared in ((), alone) and not self.needs_keepalive

    def can_unshare(self, stream: DeviceStream) -> bool:
        """Tell whether `stream` may be taken off `shared`."""
        return True

    def require_memory(self) -> None:
        """Raise if the buffer's addresses only stand for memory, as those of a trace do."""

    def owning(self) -> Buffer:
        """Return a buffer that may be changed, or kept after the call. It is usually this one."""
        return self


class PooledBuffer(Finalizer, Buffer):
    """A block of a GPU's pool. It is its own `lease`, whose argument is the address.

    It has no constructor, which would slow a small call down. Whoever makes it sets all its slots.
    """

    __slots__ = ("on_handover", "shared", "users")
    __init__ = object.__init__

    @property
    def lease(self) -> Finalizer:  # type: ignore[override]
        return self


def borrowed(
    owner: Any,
    stream: DeviceStream,
    extent: tuple[int, int],
    needs_keepalive: bool = True,
    kind: type[Buffer] = Buffer,
) -> Buffer:
    """Return a buffer for GPU memory that another library uses on `stream`."""
    buffer = object.__new__(kind)
    buffer.users = buffer.shared = (stream,)
    buffer.owner, buffer.extent, buffer.needs_keepalive = owner, extent, needs_keepalive
    return buffer
