"""The NumPy back end."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from dnnbind._backends.base import Backend, Marker, MemoryInfo, Route
from dnnbind._backends.cpu.lowerings import route_for
from dnnbind._backends.cpu.streams import Clock, HostQueue, Tape
from dnnbind._core.buffer import Buffer, Queue
from dnnbind._core.capture import Replay
from dnnbind._core.device import CPU
from dnnbind._core.dtypes import Array, convert
from dnnbind._core.options import Allocator, Policy
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec
from dnnbind._core.view import View
from dnnbind.bindings import cuda
from dnnbind.bindings._owner import release_deferred
from dnnbind.errors import OutOfMemoryError


class HostBackend(Backend):
    """The CPU."""

    device = CPU
    default_queue = HostQueue()

    def __init__(self) -> None:
        self._blocks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def new_queue(self) -> Queue:
        return self.default_queue

    def adopt_queue(self, handle: int, owner: Any) -> Queue:
        return self.default_queue

    def new_marker(self) -> Marker:
        return Clock()

    def synchronize(self) -> None:
        pass

    def capture(self, record: Callable[[Queue], object]) -> Replay:
        queue = HostQueue()
        queue.tape = tape = Tape(self)
        try:
            record(queue)
        finally:
            queue.tape = None
        return Replay(tape.play, (), ())

    def allocate(self, spec: Spec, queue: Queue, allocator: Allocator | None = None) -> View:
        try:
            block = np.empty(spec.nbytes, np.uint8)
        except (MemoryError, ValueError):  # the second: more than an address can count
            raise OutOfMemoryError(f"the host has no room for {spec.nbytes:,} bytes") from None
        self._blocks[id(block)] = block
        return View(Buffer(queue, block), block.__array_interface__["data"][0], spec)

    def allocate_pinned(self, spec: Spec) -> View:
        """Like `allocate`, page-locked. Without a GPU that means nothing, and it is left out."""
        if not cuda.device_count():
            return self.allocate(spec, self.default_queue)
        block = cuda.malloc_host(spec.nbytes)
        self._blocks[id(block)] = block
        return View(Buffer(self.default_queue, block, pinned=True), block.ptr, spec)

    def memory_info(self) -> MemoryInfo:
        blocks = (reference() for reference in self._blocks.valuerefs())
        used = sum(block.nbytes for block in blocks if block is not None)
        return MemoryInfo(used, used)

    def release_memory(self) -> None:
        release_deferred()  # pinned blocks

    def copy(self, dst: View, src: View, queue: Queue) -> None:
        dst.numpy()[...] = convert(src.numpy(), dst.spec.dtype)

    def fill(self, dst: View, value: Array, queue: Queue) -> None:
        dst.numpy()[...] = value

    transfer = copy

    def prepare(self, problem: Problem, policy: Policy, allocator: Allocator | None) -> Route:
        return route_for(problem)
