"""Keeping other libraries' memory alive until a stream has finished with it."""

from __future__ import annotations

import collections
import itertools
from typing import Any

from dnnbind._core.buffer import Buffer
from dnnbind.bindings import cuda

# A host that runs far ahead of its GPU would keep every temporary array of a loop from being
# reused. It waits instead if it keeps more than this, besides the arrays of the newest calls.
MOST_BYTES = 1 << 30
_NEWEST_CALLS = 4

_Extent = tuple[int, int]


class Backlog:
    """One stream's calls that may be unfinished, oldest first. Its user holds a lock."""

    def __init__(self) -> None:
        self._calls: collections.deque[tuple[cuda.Event, list[Buffer]]] = collections.deque()
        self._extents: dict[_Extent, int] = {}
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._calls)

    def append(self, done: cuda.Event, buffers: list[Buffer]) -> None:
        self._calls.append((done, buffers))
        self._count(buffers, 1)

    def overdue(self) -> cuda.Event | None:
        """Return the event to wait for, if too much is being kept."""
        if self._bytes <= MOST_BYTES:
            return None
        newest = itertools.islice(reversed(self._calls), _NEWEST_CALLS)
        in_use = {buffer.extent for _, buffers in newest for buffer in buffers}
        too_much = self._bytes - sum(size for _, size in in_use) > MOST_BYTES
        return self._calls[0][0] if too_much else None

    def take_finished(self) -> list[tuple[cuda.Event, Any]]:
        """Remove and return the calls that are done."""
        finished = []
        while self._calls and self._calls[0][0].is_done():
            finished.append(self._calls.popleft())
            self._count(finished[-1][1], -1)
        return finished

    def _count(self, buffers: list[Buffer], change: int) -> None:
        """Count each array's bytes once, however many calls use it."""
        for buffer in buffers:
            before = self._extents.pop(buffer.extent, 0)
            if after := before + change:
                self._extents[buffer.extent] = after
            self._bytes += (bool(after) - bool(before)) * buffer.extent[1]
