"""The CPU's streams and events, which have nothing to wait for, and its captures."""

from __future__ import annotations

import time
from collections.abc import Callable

from dnnbind._backends.base import Backend, DeviceEvent
from dnnbind._core.buffer import Buffer
from dnnbind._core.capture import Buffers, Capture
from dnnbind._core.options import Allocator
from dnnbind._core.problems.base import Scalars
from dnnbind._core.spec import Spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View


class CpuCapture(Capture):
    """A graph as a list of calls."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._calls: list[Callable[[], None]] = []
        self._buffers: set[Buffer] = set()

    def allocate(self, spec: Spec, stream: DeviceStream, allocator: Allocator | None) -> View:
        return self._backend.allocate(spec, self._backend.default_stream, allocator)

    def add(
        self, stream: DeviceStream, reads: Buffers, writes: Buffers, work: Callable[[], None]
    ) -> None:
        self._buffers.update(reads, writes)
        self._calls.append(work)

    def run(self, pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
        for call in self._calls:
            call()


class CpuStream(DeviceStream):
    """Work is done when its call returns, unless it is captured."""

    handle = 0
    on_gpu = False

    def __init__(self, capture: CpuCapture | None = None) -> None:
        self.open_capture = capture
        self.capturable = capture is not None
        self.free_lists = {}

    @property
    def handle_is_valid(self) -> bool:
        return True

    def wait(self, other: DeviceStream) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def capture(self) -> CpuCapture | None:
        return self.open_capture

    def keep_alive(self, buffers: list[Buffer]) -> None:
        pass

    def all_streams(self) -> DeviceStream:
        return self


class CpuEvent(DeviceEvent):
    """A reading of the clock."""

    def record(self, stream: DeviceStream) -> None:
        self.seconds = time.perf_counter()

    def make_wait(self, stream: DeviceStream) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def elapsed_ms(self, end: CpuEvent) -> float:
        return (end.seconds - self.seconds) * 1e3
