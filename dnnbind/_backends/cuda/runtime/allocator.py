"""The stream-ordered memory pool of one GPU.

`DriverMemory` does the work. In front of it, blocks that only one stream has used wait in that
stream's free lists, which saves two driver calls per operation.

There is no lock, so a signal handler may allocate at any point. Each block is in one place at a
time, and is taken from there atomically: an interrupt may lose a block, but never frees one twice.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType

from dnnbind._backends.base import MemoryInfo
from dnnbind._backends.cuda.runtime.driver_memory import DriverMemory
from dnnbind._backends.cuda.runtime.streams import is_being_captured
from dnnbind._core.buffer import PooledBuffer, Streams
from dnnbind._core.finalizer import Finalizer
from dnnbind._core.spec import GRANULE, LARGEST_SIZE_CLASS, Spec
from dnnbind._core.stream import DeviceStream, FreeList
from dnnbind._core.view import View
from dnnbind.bindings._device_waits import wait_for_device
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._context import Context
from dnnbind.errors import OutOfMemoryError

# Past either figure the free lists go back to the driver, which can merge and split their blocks.
_MAX_LISTED_BYTES = 512 << 20
_MAX_STREAMS = 64
# Counting the listed bytes takes time, so it is done only when the pool has grown by this much.
_COUNT_EVERY_BYTES = _MAX_LISTED_BYTES // 16
# A wait hands unused memory back if there is more than this. The figure then grows, up to a share
# of the GPU, since a loop that waits in each round would otherwise map its memory anew each time.
_FIRST_MAX_SPARE_BYTES, _MAX_SPARE_SHARE = 1 << 30, 1 / 8


@dataclass(slots=True)
class _Block:
    """Memory that the driver has not got back."""

    size: int
    #: The stream that it was allocated on.
    home: DeviceStream
    #: Where it goes if it is dropped with no other user.
    free_list: FreeList | None
    #: The streams that may still be using it, the writer first.
    streams: Streams


class MemoryPool:
    """Knows which streams use each block, and decides when unused memory goes back."""

    def __init__(
        self, context: Context, memory: DriverMemory, default_stream: DeviceStream
    ) -> None:
        self._context = context
        self._default_stream = default_stream
        self._memory = memory
        self._blocks: dict[int, _Block] = {}
        self._requested_bytes: dict[int, int] = {}
        #: The addresses of dropped blocks that go back to the driver.
        self._released: collections.deque[int] = collections.deque()
        #: The streams whose free lists may hold blocks.
        self._streams: set[DeviceStream] = set()
        # These steer when memory goes back, so a race or an interrupt may leave them a little off.
        self._taken_bytes = self._uncounted_bytes = self._freed_bytes = 0
        self._max_spare_bytes, self._max_streams = _FIRST_MAX_SPARE_BYTES, _MAX_STREAMS

    def allocate(self, spec: Spec, stream: DeviceStream, beside_capture: bool = False) -> View:
        """Return a new block from the driver, for a spec that is not empty.

        With `beside_capture` no other stream is touched, any of which might spoil a capture.
        """
        size, free_list = spec.block_bytes, None
        if size <= LARGEST_SIZE_CLASS and not beside_capture:
            free_list = stream.free_lists.get(size) or stream.free_lists.setdefault(
                size, FreeList(self._on_handover, self._requested_bytes)
            )
        ptr = self._context.call(self._take, size, stream, beside_capture)
        self._requested_bytes[ptr] = spec.nbytes
        self._blocks[ptr] = _Block(size, stream, free_list, (stream,))
        buffer = PooledBuffer()
        buffer.__del__ = MethodType(free_list.put if free_list else self._released.append, ptr)
        buffer.users, buffer.shared, buffer.on_handover = (stream,), (), self._on_handover
        if free_list:
            self._streams.add(stream)
        self._taken_bytes += size
        self._uncounted_bytes += size
        return View(buffer, ptr, spec)

    def info(self) -> MemoryInfo:
        return MemoryInfo(self._used_bytes(), self._context.call(self._memory.reserved_bytes))

    def trim(self) -> bool:
        """Wait for the GPU, and hand back all unused memory. Tells whether there was any."""
        return bool(self._context.call(self._trim))

    def before_wait(self) -> None:
        """Give the driver the dropped blocks, so that `after_wait` finds them free."""
        if self._taken_bytes > _MAX_LISTED_BYTES and self._listed_bytes() > _MAX_LISTED_BYTES:
            self._empty_free_lists()
        if self._released:
            self._context.call(self._free_released, self._default_stream)

    def after_wait(self, capture_is_open: Callable[[], bool]) -> None:
        """Let other libraries have the unused memory, if there is much of it."""
        if self._freed_bytes <= self._max_spare_bytes:
            return
        if not (self._memory.trim_synchronizes and capture_is_open()):
            self._context.call(self._hand_back_spare)

    def _on_handover(self, lease: Finalizer, streams: Streams) -> None:
        block = self._blocks[lease.argument]
        block.streams = streams
        stays = block.free_list is not None and set(streams) == {block.home}
        lease.redirect(block.free_list.put if block.free_list and stays else self._released.append)

    def _take(self, size: int, stream: DeviceStream, beside_capture: bool) -> int:
        if not beside_capture and self._lists_are_too_full():
            self._empty_free_lists()
        self._free_released(stream, only_here=beside_capture)
        try:
            return self._memory.allocate(size, stream.handle)
        except OutOfMemoryError:
            if beside_capture:  # trimming waits
                raise
        self._trim()
        try:
            return self._memory.allocate(size, stream.handle)
        except OutOfMemoryError as error:
            self._trim()  # a failed request leaves the driver's pool with all that it could get
            free, total = cu.cuMemGetInfo()
            error.args = (
                f"cuda:{self._context.index} has no room for {size:,} bytes: {free:,} of {total:,} "
                f"are free, and dnnbind's tensors hold {self._used_bytes():,}. {error}",
            )
            raise

    def _lists_are_too_full(self) -> bool:
        if self._uncounted_bytes > _COUNT_EVERY_BYTES:
            self._uncounted_bytes = 0
            if self._listed_bytes() > _MAX_LISTED_BYTES:
                return True
        return len(self._streams) > self._max_streams

    def _listed_bytes(self) -> int:
        lists = (
            each for stream in self._streams.copy() for each in stream.free_lists.copy().items()
        )
        return sum(size * len(free_list.addresses) for size, free_list in lists)

    def _live_blocks(self) -> dict[int, _Block]:
        blocks = self._blocks.copy()
        lists = {block.free_list for block in blocks.values() if block.free_list}
        dropped = set(self._released).union(*(each.addresses for each in lists))
        return {ptr: block for ptr, block in blocks.items() if ptr not in dropped}

    def _used_bytes(self) -> int:
        requests = (self._requested_bytes.get(ptr, 0) for ptr in self._live_blocks())
        return sum(-(-nbytes // GRANULE) * GRANULE for nbytes in requests)

    def _empty_free_lists(self) -> None:
        for free_list in {block.free_list for block in self._blocks.copy().values()}:
            if free_list:
                with contextlib.suppress(IndexError):  # which ends the list
                    self._released.extend(iter(free_list.take, None))
        self._streams = {each.home for each in self._live_blocks().values() if each.free_list}
        # Streams with live tensors stay, and must not empty the lists at every call.
        self._max_streams = max(_MAX_STREAMS, 2 * len(self._streams))

    def _free_released(self, here: DeviceStream, only_here: bool = False) -> None:
        """Give the driver the released blocks. `here` is alive, and not being captured."""
        for _ in range(len(self._released)):
            try:
                ptr = self._released.popleft()
            except IndexError:  # another thread was quicker
                return
            try:
                last = self._joined(self._blocks[ptr].streams, here, only_here)
            except BaseException:
                self._released.append(ptr)
                raise
            if last is None:
                self._released.append(ptr)
                continue
            size = self._blocks.pop(ptr).size
            del self._requested_bytes[ptr]
            self._memory.free(ptr, last.handle)
            self._taken_bytes -= size
            self._freed_bytes += size

    @staticmethod
    def _joined(streams: Streams, here: DeviceStream, only_here: bool) -> DeviceStream | None:
        """Return a stream that has waited for all of `streams`; ``None`` if none can yet."""
        # Waiting for a stream that is being captured would become part of the capture.
        if (only_here and streams != (here,)) or any(map(is_being_captured, streams)):
            return None
        last = streams[0] if streams[0].handle_is_valid else here
        for other in set(streams) - {last}:
            last.wait(other)
        return last

    def _hand_back_spare(self) -> None:
        self._freed_bytes = 0
        if self._memory.reserved_bytes() - self._taken_bytes <= self._max_spare_bytes:
            return
        before = self._memory.reserved_bytes()
        self._memory.trim()
        after, most = self._memory.reserved_bytes(), int(cu.cuMemGetInfo()[1] * _MAX_SPARE_SHARE)
        self._max_spare_bytes = max(self._max_spare_bytes, min(2 * (before - after), most))
        # What other streams have yet to free is for a later wait.
        self._freed_bytes = after - self._taken_bytes

    def _trim(self) -> bool:
        before = self._memory.reserved_bytes()
        self._empty_free_lists()
        self._free_released(self._default_stream)
        wait_for_device(cu.cuCtxSynchronize)
        self._memory.trim()
        self._freed_bytes = 0
        return self._memory.reserved_bytes() < before
