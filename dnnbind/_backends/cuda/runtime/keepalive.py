"""Keeping other libraries' memory alive until a stream has finished with it."""

from __future__ import annotations

import collections
import dataclasses

from dnnbind._core.buffer import Buffer
from dnnbind.bindings import cuda

# A host that runs far ahead of the GPU would keep every temporary array of a loop from being
# reused. So the host blocks once a queue holds more than this, not counting the newest launches.
MAX_BYTES = 1 << 30
_NEWEST_LAUNCHES = 4


@dataclasses.dataclass(eq=False, slots=True)
class _Launch:
    done: cuda.Event
    buffers: list[Buffer]
    #: The bytes of all earlier launches' buffers.
    start: int


class KeepAliveQueue:
    """One stream's launches that may be unfinished, oldest first. It needs no lock."""

    def __init__(self) -> None:
        self._launches: collections.deque[_Launch] = collections.deque()
        self._end = 0

    def __bool__(self) -> bool:
        return bool(self._launches)

    def append(self, done: cuda.Event, buffers: list[Buffer]) -> None:
        start = self._end
        for buffer in buffers:
            self._end += buffer.extent[1]
        self._launches.append(_Launch(done, buffers, start))

    def drop_finished(self, spare_events: list[cuda.Event]) -> None:
        """Drop the buffers of finished launches, and recycle their events into `spare_events`."""
        while (oldest := self._oldest()) and oldest.done.is_done():
            try:
                self._launches.remove(oldest)
            except ValueError:  # another thread was quicker
                continue
            spare_events.append(oldest.done)

    def overdue(self) -> cuda.Event | None:
        """Return the event to wait for, if the queue holds more than `MAX_BYTES`."""
        oldest = self._oldest()
        if oldest is None or self._end - oldest.start <= MAX_BYTES:
            return None
        # An array counts once, however many launches use it.
        launches = list(self._launches)
        kept, in_use = (
            {buffer.extent for launch in part for buffer in launch.buffers}
            for part in (launches, launches[-_NEWEST_LAUNCHES:])
        )
        return oldest.done if sum(size for _, size in kept - in_use) > MAX_BYTES else None

    def _oldest(self) -> _Launch | None:
        try:
            return self._launches[0]
        except IndexError:
            return None
