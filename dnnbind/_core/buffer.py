"""A block of memory, and the stream order of the work that touches it."""

from __future__ import annotations

import abc
import threading
from collections.abc import Iterable, Sequence
from typing import Any

# Beyond this many readers a buffer stops listing them, so that it keeps few streams alive.
_MAX_USERS = 16

_lock = threading.Lock()


class Queue(abc.ABC):
    """A stream, as the layers below the public `Stream` see it. One object per stream."""

    handle: int
    #: Whether the handle is known to be valid for as long as this object lives.
    anchored: bool

    @abc.abstractmethod
    def wait(self, other: Queue) -> None:
        """Hold later work back until what `other` has queued is done."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Block until the queued work is done."""

    @abc.abstractmethod
    def is_capturing(self) -> bool:
        """Tell whether work is being recorded into a CUDA graph instead of run."""

    @abc.abstractmethod
    def retain(self, owners: list[Any]) -> None:
        """Keep `owners` alive until the queued work is done."""

    @abc.abstractmethod
    def everyone(self) -> Queue:
        """Return the queue that stands for all streams of this device."""


class Buffer:
    """What all views of one allocation share.

    Attributes:
        users: The queue that last wrote it, then those that have read it since.
        shared: Queues on which another library may touch it at any time.
        owner: Whatever keeps borrowed memory alive.
    """

    __slots__ = ("owner", "pinned", "readonly", "shared", "users")

    def __init__(
        self, queue: Queue, owner: Any = None, *, readonly: bool = False, pinned: bool = False
    ) -> None:
        self.users: tuple[Queue, ...] = (queue,)
        self.shared: tuple[Queue, ...] = ()
        self.owner = owner
        self.readonly = readonly
        self.pinned = pinned

    def share(self, queue: Queue) -> None:
        """Let another library read and write this memory on `queue` from now on."""
        with _lock:
            _wait(queue, (*self.users, *self.shared))
            lasting = queue if queue.anchored else queue.everyone()
            if lasting not in self.shared:
                self.shared = _adding(lasting, self.shared)


def order_before(queue: Queue, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> list[Buffer]:
    """Make `queue` wait for the work that must precede these accesses, and note them.

    Returns the buffers to pass to `order_after` once the work is queued; usually none.
    """
    for buffer in reads:
        if buffer.shared or queue not in buffer.users:
            return _cross_streams(queue, reads, writes)
    for buffer in writes:
        if buffer.shared or buffer.users != (queue,):
            return _cross_streams(queue, reads, writes)
    return []


def order_after(queue: Queue, shared: Sequence[Buffer]) -> None:
    """Make the other libraries that hold these buffers wait for the work just queued."""
    for other in {other for buffer in shared for other in buffer.shared} - {queue}:
        other.wait(queue)
    if owners := [buffer.owner for buffer in shared if buffer.owner is not None]:
        queue.retain(owners)


def _cross_streams(queue: Queue, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> list[Buffer]:
    with _lock:
        newly_read = {buffer for buffer in reads if queue not in buffer.users}
        shared = [buffer for buffer in (*reads, *writes) if buffer.shared]
        earlier = [buffer.users[0] for buffer in newly_read]
        earlier += [user for buffer in writes for user in buffer.users]
        earlier += [other for buffer in shared for other in buffer.shared]
        if queue.is_capturing():
            # A graph cannot depend on work outside it: whoever launches it orders it.
            _wait(queue, [other for other in earlier if other.anchored and other.is_capturing()])
            return []
        _wait(queue, earlier)
        for buffer in newly_read:
            buffer.users = buffer.users[:1] + _adding(queue, buffer.users[1:])
        for buffer in writes:
            buffer.users = (queue,)
        return shared


def _wait(queue: Queue, others: Iterable[Queue]) -> None:
    for other in set(others) - {queue}:
        queue.wait(other)


def _adding(queue: Queue, queues: tuple[Queue, ...]) -> tuple[Queue, ...]:
    return (*queues, queue) if len(queues) < _MAX_USERS else (queue.everyone(), queue)
