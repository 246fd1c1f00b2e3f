"""Work that is captured for later, instead of run."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dnnbind._core.buffer import Buffer, Queue, order_after, order_before
from dnnbind._core.options import Allocator, current_options
from dnnbind._core.spec import Spec
from dnnbind._core.view import View
from dnnbind.errors import NotSupportedError

Buffers = Sequence[Buffer]


class Recording(abc.ABC):
    """A capture in progress. It depends on no work outside it: whoever replays it orders it."""

    @abc.abstractmethod
    def allocate(self, spec: Spec, queue: Queue, allocator: Allocator | None) -> View:
        """Return memory that lasts as long as the captured work can be replayed."""

    @abc.abstractmethod
    def add(
        self, queue: Queue, reads: Buffers, writes: Buffers, work: Callable[..., None], *args: Any
    ) -> None:
        """Capture ``work(*args)``, and keep what it needs."""

    def share(self, buffer: Buffer, queue: Queue) -> None:
        """Let another library use `buffer` on `queue`, which is part of this capture."""
        self.add(queue, [], [buffer], lambda: None)
        buffer.share(queue, wait=False)


class Replay(NamedTuple):
    """A finished capture. It keeps alive all that its work uses."""

    launch: Callable[[Queue], None]
    reads: Buffers
    writes: Buffers


def submit(
    queue: Queue, reads: Buffers, writes: Buffers, work: Callable[..., None], *args: Any
) -> None:
    """Queue ``work(*args)`` in order with all other work on these buffers, or capture it."""
    if recording := queue.recording():
        recording.add(queue, reads, writes, work, *args)
        return
    ticket = order_before(queue, reads, writes)
    try:
        work(*args)
    finally:
        order_after(queue, reads, writes, ticket)


def not_capturable(what: str) -> NotSupportedError:
    """Return the error for something that a replay could not repeat."""
    return NotSupportedError(f"{what} cannot be captured; do it before or after the capture")


def refuse_in_capture(what: str) -> None:
    """Raise if the caller is inside a function that `capture` is recording."""
    if current_options().capturing:
        raise not_capturable(what)
