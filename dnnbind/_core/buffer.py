"""A block of memory, and the stream order of the work that touches it."""

from __future__ import annotations

import abc
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dnnbind._core.capture import Recording

# Beyond this many readers a buffer stops listing them, so that it keeps few streams alive.
_MAX_USERS = 16

_lock = threading.Lock()
# Counts the times that buffers changed users, so that a launch can tell that none did meanwhile.
_handovers = 0


class Queue(abc.ABC):
    """A stream, as the layers below the public `Stream` see it. One object per stream."""

    handle: int
    on_gpu: bool

    @property
    @abc.abstractmethod
    def anchored(self) -> bool:
        """Whether the handle is known to be valid still."""

    @abc.abstractmethod
    def wait(self, other: Queue) -> None:
        """Hold later work back until what `other` has queued is done."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Block until the queued work is done."""

    @abc.abstractmethod
    def recording(self) -> Recording | None:
        """Return the capture that takes this queue's work instead of running it, if any does."""

    @abc.abstractmethod
    def retain(self, buffers: list[Buffer]) -> None:
        """Keep borrowed memory alive until the queued work is done."""

    @abc.abstractmethod
    def everyone(self) -> Queue:
        """Return the queue that stands for all streams of this device."""

    def lasting(self) -> Queue:
        """Return a queue that covers this one, and can be made to wait at any later time."""
        return self if self.anchored else self.everyone()


class Buffer:
    """What all views of one allocation share.

    Attributes:
        users: The queue that last wrote it, then those that have read it since.
        shared: Queues on which another library may touch it at any time.
        owner: Whatever keeps borrowed memory alive.
        extent: The address and size of borrowed GPU memory.
        fragile: Whether its library might reuse it, once `owner` is dropped, even under work on
            the queue that it is shared with.
    """

    __slots__ = ("extent", "fragile", "owner", "pinned", "readonly", "shared", "users")

    def __init__(
        self, queue: Queue, owner: Any = None, *, readonly: bool = False, pinned: bool = False
    ) -> None:
        self.users: tuple[Queue, ...] = (queue,)
        self.shared: tuple[Queue, ...] = ()
        self.owner = owner
        self.readonly = readonly
        self.pinned = pinned
        self.extent = (0, 0)
        self.fragile = False

    def share(self, queue: Queue, *, wait: bool = True) -> None:
        """Let another library read and write this memory on `queue` from now on."""
        with _lock:
            if wait:
                _wait(queue, (*self.users, *self.shared))
            if queue.lasting() not in self.shared:
                self.shared = _adding(queue.lasting(), self.shared)

    def expose(self, queue: Queue) -> None:
        """Like `share`, without a wait, and only until `conceal`."""
        with _lock:
            if queue not in self.shared:
                self.shared += (queue,)

    def conceal(self, queue: Queue) -> None:
        """Note that `queue` has finished with this memory."""
        with _lock:
            self.shared = tuple(other for other in self.shared if other is not queue)


def borrowed(owner: Any, queue: Queue, extent: tuple[int, int], readonly: bool = False) -> Buffer:
    """Return a buffer for GPU memory that its library uses on `queue`."""
    buffer = Buffer(queue, owner, readonly=readonly)
    buffer.shared, buffer.extent, buffer.fragile = (queue,), extent, True
    return buffer


def order_before(queue: Queue, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> int | None:
    """Make `queue` wait for the work that must precede these accesses, and note them.

    Returns a ticket for `order_after`, which must follow the launch.
    """
    ticket: int | None = _handovers
    alone = (queue,)
    for buffer in reads:
        if queue not in buffer.users or (
            buffer.shared and (buffer.fragile or buffer.shared != alone)
        ):
            ticket = None
    for buffer in writes:
        if buffer.users != alone or (buffer.shared and (buffer.fragile or buffer.shared != alone)):
            ticket = None
    if ticket is None:
        _hand_over(queue, reads, writes)
    return ticket


def _hand_over(queue: Queue, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
    global _handovers  # noqa: PLW0603
    with _lock:
        newly_read = {buffer for buffer in reads if queue not in buffer.users}
        earlier = [buffer.users[0] for buffer in newly_read]
        earlier += [user for buffer in writes for user in buffer.users]
        earlier += [other for buffer in (*reads, *writes) for other in buffer.shared]
        _wait(queue, earlier)
        for buffer in newly_read:
            buffer.users = buffer.users[:1] + _adding(queue, buffer.users[1:])
        for buffer in writes:
            buffer.users = (queue,)
        _handovers += 1


def order_after(
    queue: Queue, reads: Sequence[Buffer], writes: Sequence[Buffer], ticket: int | None
) -> None:
    """Make those wait for the work just queued who would not know of it.

    They are other libraries, and the streams of threads that took up a buffer, for another part
    of it, between `order_before` and the launch.
    """
    if not _lock.locked() and ticket == _handovers:
        return
    shared = [buffer for buffer in (*reads, *writes) if buffer.shared]
    with _lock:
        later = [buffer.users[0] for buffer in reads if queue not in buffer.users]
        later += [user for buffer in writes for user in buffer.users]
        later += [other for buffer in shared for other in buffer.shared]
        for other in {other.lasting() for other in later if other is not queue}:
            other.wait(queue)
    if borrowed := [buffer for buffer in shared if _needs_keeping(buffer, queue)]:
        queue.retain(borrowed)


def _needs_keeping(buffer: Buffer, queue: Queue) -> bool:
    return buffer.owner is not None and (buffer.fragile or buffer.shared[0] is not queue)


def _wait(queue: Queue, others: Iterable[Queue]) -> None:
    for other in set(others) - {queue}:
        queue.wait(other)


def _adding(queue: Queue, queues: tuple[Queue, ...]) -> tuple[Queue, ...]:
    return (*queues, queue) if len(queues) < _MAX_USERS else (queue.everyone(), queue)
