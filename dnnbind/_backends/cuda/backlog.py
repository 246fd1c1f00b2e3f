"""Keeping other libraries' memory alive until a stream has finished with it."""

from __future__ import annotations

import collections
from typing import Any

from dnnbind._core.buffer import Buffer
from dnnbind.bindings import cuda

# A host that runs far ahead of its GPU would keep every temporary array of a loop from being
# reused. Past both figures it waits instead, while the GPU still has that much to do.
MOST_BYTES = 1 << 30
_FEWEST_CALLS = 4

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
        too_much = self._bytes > MOST_BYTES and len(self._calls) > _FEWEST_CALLS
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
