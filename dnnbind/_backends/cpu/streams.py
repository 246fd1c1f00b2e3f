"""The host's streams and events, which have nothing to wait for, and its captures."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from dnnbind._backends.base import Backend, Marker
from dnnbind._core.buffer import Buffer, Queue
from dnnbind._core.capture import Buffers, Recording
from dnnbind._core.options import Allocator
from dnnbind._core.spec import Spec
from dnnbind._core.view import View


class Tape(Recording):
    """A capture as a list of calls. Their arguments keep the memory alive."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._calls: list[Callable[[], None]] = []

    def allocate(self, spec: Spec, queue: Queue, allocator: Allocator | None) -> View:
        return self._backend.allocate(spec, self._backend.default_queue, allocator)

    def add(
        self, queue: Queue, reads: Buffers, writes: Buffers, work: Callable[..., None], *args: Any
    ) -> None:
        self._calls.append(functools.partial(work, *args))

    def play(self, queue: Queue) -> None:
        for call in self._calls:
            call()


class HostQueue(Queue):
    """Work is done when its call returns, unless it goes on a `tape`."""

    handle = 0
    on_gpu = False
    tape: Tape | None = None

    @property
    def anchored(self) -> bool:
        return True

    def wait(self, other: Queue) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def recording(self) -> Tape | None:
        return self.tape

    def retain(self, buffers: list[Buffer]) -> None:
        pass

    def everyone(self) -> Queue:
        return self


class Clock(Marker):
    """A reading of the clock."""

    def record(self, queue: Queue) -> None:
        self.seconds = time.perf_counter()

    def hold_back(self, queue: Queue) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def elapsed_ms(self, end: Clock) -> float:
        return (end.seconds - self.seconds) * 1e3
