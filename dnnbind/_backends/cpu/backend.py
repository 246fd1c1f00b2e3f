"""The CPU, behind the back-end interface."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from dnnbind._backends.base import Backend, CapturedGraph, DeviceEvent, Executable, MemoryInfo
from dnnbind._backends.cpu.lowerings import lower
from dnnbind._backends.cpu.streams import CpuCapture, CpuEvent, CpuStream
from dnnbind._core.buffer import Buffer
from dnnbind._core.device import CPU
from dnnbind._core.finalizer import Finalizer
from dnnbind._core.options import Allocator, Policy
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind.bindings import cuda
from dnnbind.bindings._owner import release_deferred
from dnnbind.errors import OutOfMemoryError


class CpuBackend(Backend):
    """NumPy does the work."""

    device = CPU
    default_stream = CpuStream()

    def __init__(self) -> None:
        self._serials = itertools.count()
        #: The size of each live block, by its serial number.
        self._blocks: dict[int, int] = {}

    def new_stream(self) -> DeviceStream:
        return self.default_stream

    def adopt_stream(self, handle: int, owner: Any) -> DeviceStream:
        return self.default_stream

    def new_event(self) -> DeviceEvent:
        return CpuEvent()

    def synchronize(self) -> None:
        pass

    def capture(self, record: Callable[[DeviceStream], object]) -> CapturedGraph:
        stream = CpuStream(capture := CpuCapture(self))
        try:
            record(stream)
        finally:
            stream.open_capture = None
        return CapturedGraph(capture.run, (), ())

    def allocate(
        self, spec: Spec, stream: DeviceStream, allocator: Allocator | None = None
    ) -> View:
        try:
            block = np.empty(spec.nbytes, np.uint8)
        except (MemoryError, ValueError):  # ValueError: the size exceeds the address space
            raise OutOfMemoryError(f"the host has no room for {spec.nbytes:,} bytes") from None
        return self._counted(Buffer(stream, block), block.__array_interface__["data"][0], spec)

    def allocate_pinned(self, spec: Spec) -> View:
        """Like `allocate`, but page-locked if there is a GPU."""
        if not cuda.device_count():
            return self.allocate(spec, self.default_stream)
        block = cuda.malloc_host(spec.nbytes)
        return self._counted(Buffer(self.default_stream, block, pinned=True), block.ptr, spec)

    def _counted(self, buffer: Buffer, ptr: int, spec: Spec) -> View:
        self._blocks[serial := next(self._serials)] = 0
        buffer.lease = Finalizer(self._blocks.pop, serial)
        self._blocks[serial] = spec.nbytes  # only now, so that an interrupt leaves none counted
        return View(buffer, ptr, spec)

    def memory_info(self) -> MemoryInfo:
        used = sum(self._blocks.copy().values())
        return MemoryInfo(used, used)

    def release_memory(self) -> None:
        release_deferred()  # pinned blocks

    def prepare(self, problem: Problem, policy: Policy, allocator: Allocator | None) -> Executable:
        return lower(problem, Buffer(self.default_stream))
