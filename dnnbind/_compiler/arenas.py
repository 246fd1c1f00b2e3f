"""The scratch memory that all programs of a function share."""

from __future__ import annotations

import contextlib

from dnnbind._core.device import Device
from dnnbind._core.dtypes import UINT8
from dnnbind._core.spec import BLOCK_ALIGNMENT, aligned, packed_spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._runtime import transfer
from dnnbind._runtime.devices import holders_of_spare_memory

#: So many streams keep an arena of their own. Further ones wait for another stream's.
MAX_IDLE = 8
# A program has to capture again in a new arena, so one that has to grow takes some room to spare.
_GROWTH = 1.25


class Arenas:
    """One device's. A call takes an arena while it queues its work, which needs no lock."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._idle: list[View] = []
        holders_of_spare_memory.add(self)

    def take(self, nbytes: int, stream: DeviceStream) -> View:
        """Return the stream's own arena if it is idle; else a new one, or the longest idle."""
        if arena := self._pop(stream):
            if arena.spec.nbytes >= nbytes:
                return arena
            nbytes = max(nbytes, int(arena.spec.nbytes * _GROWTH))
            del arena  # so that its memory can be part of the new one
        spec = packed_spec((max(aligned(nbytes), BLOCK_ALIGNMENT),), UINT8, self._device)
        return transfer.empty(spec, stream)

    def _pop(self, stream: DeviceStream) -> View | None:
        idle = self._idle.copy()
        own = [arena for arena in reversed(idle) if arena.buffer.users[0] is stream]
        for arena in own or (idle if len(idle) >= MAX_IDLE else ()):
            with contextlib.suppress(ValueError):  # another thread was quicker
                self._idle.remove(arena)
                return arena
        return None

    def clear(self) -> None:
        self._idle.clear()

    def give_back(self, arena: View) -> None:
        self._idle.append(arena)
        del self._idle[:-MAX_IDLE]
