"""Where the memory pool gets its blocks: a pool of the driver's, or else ``cuMemAlloc``.

The GPU's context must be current for every call.
"""

from __future__ import annotations

import abc
import contextlib
import logging
from typing import NamedTuple

from dnnbind.bindings import cuda
from dnnbind.bindings._device_waits import wait_for_device
from dnnbind.bindings._owner import own
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._context import Context
from dnnbind.errors import CudaError

# A plain allocation cannot be split, so it is reused only for a request that fills this much of it.
_MIN_FILL = 3 / 4


class DriverMemory(abc.ABC):
    """Allocation in stream order. Freed memory is kept for reuse until `trim`."""

    #: Whether `trim` may wait for the whole GPU, which would spoil an open capture.
    trim_synchronizes: bool

    @abc.abstractmethod
    def allocate(self, size: int, stream: int) -> int:
        """Return the address of a block that is valid from here on in `stream`."""

    @abc.abstractmethod
    def free(self, ptr: int, stream: int) -> None:
        """Free a block after the work queued on `stream`, without waiting for that work."""

    @abc.abstractmethod
    def trim(self) -> None:
        """Let other libraries have the freed memory whose work is done."""

    @abc.abstractmethod
    def reserved_bytes(self) -> int:
        """Count the memory that is taken from the GPU, in use or not."""

    @abc.abstractmethod
    def allow_peer_access(self) -> None:
        """Let the other GPUs use all blocks, present and future, as they may ``cuMemAlloc``'s."""


def driver_memory(context: Context) -> DriverMemory:
    """Return the best kind of memory that a GPU has."""
    return context.call(DriverPool, context) if context.has_memory_pools else PlainMemory(context)


class DriverPool(DriverMemory):
    """dnnbind's own pool: the default one would give its memory back at every synchronisation."""

    trim_synchronizes = False

    def __init__(self, context: Context) -> None:
        self._index = context.index
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = context.index
        destroy = context.bound(cu.cuMemPoolDestroy)
        self._pool = own("cuda.Pool", int(cu.cuMemPoolCreate(properties)), destroy)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        cu.cuMemPoolSetAttribute(self._pool.ptr, threshold, cu.cuuint64_t(2**64 - 1))

    def allocate(self, size: int, stream: int) -> int:
        return int(cu.cuMemAllocFromPoolAsync(min(size, 2**63), self._pool.ptr, stream))

    def free(self, ptr: int, stream: int) -> None:
        cu.cuMemFreeAsync(ptr, stream)

    def trim(self) -> None:
        cu.cuMemPoolTrimTo(self._pool.ptr, 0)

    def reserved_bytes(self) -> int:
        attribute = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(cu.cuMemPoolGetAttribute(self._pool.ptr, attribute))

    def allow_peer_access(self) -> None:
        # One call for each peer, since the driver refuses a whole list over one entry.
        for peer in range(cuda.device_count()):
            try:
                if peer != self._index and _can_access(peer, self._index):
                    cu.cuMemPoolSetAccess(self._pool.ptr, [_read_and_write(peer)], 1)
            except CudaError as error:  # such as too many peers; the export itself is sound
                message = "cuda:%d gets no access to dnnbind's memory on cuda:%d: %s"
                logging.getLogger("dnnbind").warning(message, peer, self._index, error)


def _can_access(peer: int, owner: int) -> bool:
    return bool(cu.cuDeviceCanAccessPeer(cu.cuDeviceGet(peer), cu.cuDeviceGet(owner)))


def _read_and_write(index: int) -> object:
    access = cu.CUmemAccessDesc()
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = index
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


class _FreedBlock(NamedTuple):
    ptr: int
    #: Follows the block's last use.
    unused: cuda.Event


class PlainMemory(DriverMemory):
    """For a GPU without memory pools, such as a vGPU.

    ``cuMemFree`` waits for the whole GPU, and is illegal during a capture, so only `trim` calls it.
    Until then a freed block waits, with an event, for the next request of about its size. There is
    no lock: a block belongs to whoever pops it.
    """

    trim_synchronizes = True

    def __init__(self, context: Context) -> None:
        self._context = context
        #: Of all blocks, by address.
        self._sizes: dict[int, int] = {}
        #: By size.
        self._freed: dict[int, list[_FreedBlock]] = {}

    def allocate(self, size: int, stream: int) -> int:
        for fitting in sorted(n for n in self._freed.copy() if _MIN_FILL * n <= size <= n):
            with contextlib.suppress(IndexError):  # none is left of this size
                return self._reuse(self._freed[fitting], stream)
        ptr = int(self._context.relaxed(cu.cuMemAlloc, min(size, 2**63)))
        self._sizes[ptr] = size
        return ptr

    @staticmethod
    def _reuse(blocks: list[_FreedBlock], stream: int) -> int:
        block = blocks.pop()
        try:
            cu.cuStreamWaitEvent(stream, block.unused.ptr, 0)
        except BaseException:
            blocks.append(block)
            raise
        return block.ptr

    def free(self, ptr: int, stream: int) -> None:
        block = _FreedBlock(ptr, cuda.Event(timing=False).record(stream))
        self._freed.setdefault(self._sizes[ptr], []).append(block)

    def trim(self) -> None:
        for blocks in self._freed.copy().values():
            for block in blocks.copy():
                if block.unused.is_done():
                    with contextlib.suppress(ValueError):  # another thread was quicker
                        blocks.remove(block)
                        del self._sizes[block.ptr]
                        wait_for_device(cu.cuMemFree, block.ptr)

    def reserved_bytes(self) -> int:
        return sum(self._sizes.copy().values())

    def allow_peer_access(self) -> None:
        """The consumer's own ``cuCtxEnablePeerAccess`` covers plain allocations."""
