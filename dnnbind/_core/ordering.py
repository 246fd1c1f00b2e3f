"""Ordering the streams that use one buffer against each other, with events.

A launch whose buffers already belong to its stream needs nothing from here. Each function waits
first and updates a buffer afterwards, so an interrupt can only cause a needless wait later.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec, TypeVar

from dnnbind._core.buffer import Buffer, Streams, watched
from dnnbind._core.stream import DeviceStream

# Beyond this many readers a buffer stops listing them, so that it keeps few streams alive.
_MAX_USERS = 16

# Reentrant, like all of dnnbind's locks, because a signal handler may call dnnbind.
_lock = threading.RLock()
_P = ParamSpec("_P")
_T = TypeVar("_T")


class Epoch:
    """Lets a launch find out, without the lock, that no buffer changed streams while it ran."""

    def __init__(self) -> None:
        #: Replaced by each `order_before`. It is ``None`` during one, or after an interrupted one,
        #: which sends the next launch to `order_before`.
        self.token: object = object()


epoch = Epoch()


class SteadyReads:
    """Buffers that each launch of a program reads, such as its weights.

    Checking hundreds of them takes longer than the launch. So a stream that needs no event for any
    is remembered, until one of them changes its streams.
    """

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self._buffers = list(dict.fromkeys(buffers))
        self._ordered: tuple[object, Streams] = None, ()
        for buffer in self._buffers:
            buffer.is_watched = True

    def token_for(self, stream: DeviceStream) -> object:
        """Return ``None`` unless a launch on `stream` may leave the buffers out."""
        token, (checked, streams) = watched.token, self._ordered
        if token is checked and stream in streams:
            return token
        alone = (stream,)
        for each in self._buffers:
            is_shared = each.shared and (each.shared != alone or each.needs_keepalive)
            if is_shared or stream not in each.users:
                return None
        self._ordered = token, (*streams[-_MAX_USERS:], stream) if token is checked else alone
        return token

    def after_launch(self, stream: DeviceStream, token: object) -> None:
        """Make a stream that has taken up a buffer since `token_for` wait for the launch."""
        if token is not watched.token:
            order_after(stream, self._buffers, ())


def locked(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Run a function under the lock that guards all buffers' streams.

    No loop may stand in a ``with`` block on a lock: CPython 3.12 leaves some backward jumps outside
    the block's handler, so an interrupt there would keep the lock for good.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with _lock:
            return function(*args, **kwargs)

    return call


@locked
def order_before(stream: DeviceStream, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
    """Make `stream` wait for the work that must precede these accesses, and record them."""
    epoch.token = None
    newly_read = [buffer for buffer in reads if stream not in buffer.users]
    newly_written = [buffer for buffer in writes if buffer.users != (stream,)]
    earlier = [buffer.users[0] for buffer in newly_read]
    for buffer in newly_written:
        earlier += buffer.users
    for buffer in (*reads, *writes):
        earlier += buffer.shared
    _wait(stream, earlier)
    for buffer in set(newly_read):
        readers = _adding(stream, buffer.users[1:])
        buffer.set_streams(buffer.users[:1] + readers, buffer.shared)
    for buffer in newly_written:
        buffer.set_streams((stream,), buffer.shared)
    epoch.token = object()


def order_after(stream: DeviceStream, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
    """Make streams that cannot know of a launch wait for it. Calling this twice does no harm.

    Those are other libraries' streams, and the streams of threads that took up a buffer, for
    another part of it, between the order check and the launch.
    """
    shared = [buffer for buffer in (*reads, *writes) if buffer.shared]
    _make_others_wait(stream, reads, writes, shared)
    if at_risk := [buffer for buffer in shared if _may_be_reused(buffer, stream)]:
        stream.keep_alive(at_risk)
    # A signal handler has interrupted an update, which may yet overwrite the record of this launch.
    if _lock._is_owned():  # type: ignore[attr-defined]
        stream.synchronize()


@locked
def _make_others_wait(
    stream: DeviceStream, reads: Sequence[Buffer], writes: Sequence[Buffer], shared: list[Buffer]
) -> None:
    later = {buffer.users[0] for buffer in reads if stream not in buffer.users}
    for buffer in writes:
        later.update(buffer.users)
    for buffer in shared:
        later.update(buffer.shared)
    later.discard(stream)
    for other in {other.or_all_streams() for other in later}:
        other.wait(stream)


@locked
def share(buffer: Buffer, stream: DeviceStream, *, wait: bool = True) -> None:
    """Let another library read and write a buffer on `stream` from now on."""
    if wait:
        _wait(stream, buffer.users + buffer.shared)
    if stream.or_all_streams() not in buffer.shared:
        buffer.set_streams(buffer.users, _adding(stream.or_all_streams(), buffer.shared))


@locked
def share_until_unshared(buffer: Buffer, stream: DeviceStream) -> None:
    """Like `share`, without a wait, and with that very stream."""
    if stream not in buffer.shared:
        buffer.set_streams(buffer.users, (*buffer.shared, stream))


@locked
def unshare(buffer: Buffer, stream: DeviceStream) -> None:
    """Record that `stream` has finished with a buffer."""
    if buffer.can_unshare(stream):
        buffer.set_streams(buffer.users, tuple(s for s in buffer.shared if s is not stream))


def _may_be_reused(buffer: Buffer, stream: DeviceStream) -> bool:
    return buffer.owner is not None and (buffer.needs_keepalive or buffer.shared[0] is not stream)


def _wait(stream: DeviceStream, others: Iterable[DeviceStream]) -> None:
    for other in set(others) - {stream}:
        stream.wait(other)


def _adding(stream: DeviceStream, streams: Streams) -> Streams:
    return (*streams, stream) if len(streams) < _MAX_USERS else (stream.all_streams(), stream)
