"""The stream-ordered memory pool of one GPU.

The driver's pool does the work. In front of it, blocks that only one stream has used wait
in bins for that stream's next allocation, which saves two driver calls per operation. A bin hands
out its lowest address, so that each round of a loop gets the blocks that the last one had.
"""

from __future__ import annotations

import collections
import functools
import heapq
import threading

from dnnbind._backends.base import MemoryInfo
from dnnbind._backends.cuda.runtime.streams import is_being_captured
from dnnbind._core.buffer import Buffer, Queue
from dnnbind._core.spec import Spec
from dnnbind._core.view import View
from dnnbind.bindings._owner import Owner, own
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._context import Context
from dnnbind.bindings.cuda._driver import require_gpu
from dnnbind.errors import OutOfMemoryError

_GRANULE = 512
# The GPU takes longer to fill a larger block than the driver takes to find one.
_LARGEST_BINNED = 64 << 20
# Past either figure the bins go back to the driver, which can merge and split their blocks.
_MOST_BINS = 256
_MOST_BINNED_BYTES = 512 << 20

#: A block's address, its size, and the queues that may still be using it: the writer first.
_Release = tuple[int, int, tuple[Queue, ...]]


class _Bin:
    """The free blocks of one size that only one stream has used. It needs no lock."""

    __slots__ = ("addresses", "closed", "put", "released", "size", "take", "users")

    def __init__(self, queue: Queue, size: int, released: collections.deque[_Release]) -> None:
        self.users = (queue,)
        self.size = size
        self.released = released
        #: A closed bin passes its blocks on to `released`.
        self.closed = size > _LARGEST_BINNED
        self.addresses: list[int] = []
        self.put = functools.partial(heapq.heappush, self.addresses)
        self.take = functools.partial(heapq.heappop, self.addresses)

    def close(self) -> None:
        self.closed = True
        while True:
            try:
                self.released.append((self.take(), self.size, self.users))
            except IndexError:
                return


class _Block(Buffer):
    """Pool memory. Its finaliser takes no lock and calls no driver: it only reports the block."""

    __slots__ = ("_bin", "_ptr")

    def __init__(self, ptr: int, home: _Bin) -> None:
        self.users = home.users
        self.shared = ()
        self.owner, self.extent = None, (0, 0)
        self.readonly = self.pinned = self.fragile = False
        self._ptr = ptr
        self._bin = home

    def __del__(self) -> None:
        home = self._bin
        if self.shared or self.users != home.users:
            home.released.append((self._ptr, home.size, self.users + self.shared))
            return
        home.put(self._ptr)
        if home.closed:  # asked last, as another thread may close it at any time
            home.close()


class Pool:
    """dnnbind's own pool: the default one would give its memory back at every synchronisation."""

    def __init__(self, context: Context, default_queue: Queue) -> None:
        self._context = context
        self._default_queue = default_queue
        self._pool = context.call(_create_pool, context)
        self._lock = threading.Lock()
        self._released: collections.deque[_Release] = collections.deque()
        self._bins: dict[tuple[Queue, int], _Bin] = {}
        #: The bytes that the driver has not got back.
        self._taken = 0

    def allocate(self, spec: Spec, queue: Queue, aside: bool = False) -> View:
        """Return memory for a spec that is not empty.

        With `aside` no other stream is touched, any of which might spoil a capture.
        """
        require_gpu()  # a forked child has inherited the bins, and perhaps a closed lock
        size = -(-spec.nbytes // _GRANULE) * _GRANULE
        ptr = self._settle(size, queue, aside) if self._released else 0
        home = self._bins.get((queue, size)) or self._new_bin(queue, size)
        try:
            ptr = ptr or home.take()
        except IndexError:
            ptr = 0
        ptr = ptr or self._fresh(size, queue, aside)
        return View(_Block(ptr, home), ptr, spec)

    def _settle(self, size: int, queue: Queue, aside: bool) -> int:
        """Free what finalisers reported; but return the oldest block, if it suits this request."""
        with self._lock:
            suits = self._released and self._released[0][1:] == (size, (queue,))
            ptr = self._released.popleft()[0] if suits else 0
            self._drain(queue, aside)
            return ptr

    def _new_bin(self, queue: Queue, size: int) -> _Bin:
        home = _Bin(queue, size, self._released)
        with self._lock:
            return home if home.closed else self._bins.setdefault((queue, size), home)

    def _fresh(self, size: int, queue: Queue, aside: bool) -> int:
        with self._lock:
            ptr: int = self._context.call(self._take if aside else self._take_or_trim, size, queue)
            self._taken += size
            return ptr

    def info(self) -> MemoryInfo:
        with self._lock:
            return MemoryInfo(self._used(), self._context.call(self._reserved))

    def _used(self) -> int:
        pending = sum(size for _, size, _ in self._released.copy())
        return self._taken - self._binned_bytes() - pending

    def _binned_bytes(self) -> int:
        return sum(len(each.addresses) * each.size for each in self._bins.values())

    def trim(self) -> None:
        """Wait for the GPU, and hand back all memory that no tensor holds."""
        with self._lock:
            self._context.call(self._trim)

    def _drain(self, here: Queue, only_here: bool = False) -> None:
        """Give the driver what finalisers reported. `here` is alive, and not being captured."""
        for _ in range(len(self._released)):
            ptr, size, users = self._released[0]  # which stays listed if a wait fails
            # Waiting for a stream that is being captured would become part of the capture.
            if (only_here and users != (here,)) or any(map(is_being_captured, users)):
                self._released.append(self._released.popleft())
                continue
            last = users[0] if users[0].anchored else here
            for user in set(users) - {last}:
                last.wait(user)
            self._released.popleft()
            self._taken -= size
            self._context.call(cu.cuMemFreeAsync, ptr, last.handle)

    def _close_bins(self) -> None:
        while self._bins:
            self._bins.popitem()[1].close()

    def _take(self, size: int, queue: Queue) -> int:
        return int(cu.cuMemAllocFromPoolAsync(min(size, 2**63), self._pool.ptr, queue.handle))

    def _take_or_trim(self, size: int, queue: Queue) -> int:
        # The first test spares small programs the sum.
        full = self._taken > _MOST_BINNED_BYTES and self._binned_bytes() > _MOST_BINNED_BYTES
        if full or len(self._bins) > _MOST_BINS:
            self._close_bins()
            self._drain(queue)
        try:
            return self._take(size, queue)
        except OutOfMemoryError:
            self._trim()
        try:
            return self._take(size, queue)
        except OutOfMemoryError as error:
            free, total = cu.cuMemGetInfo()
            error.args = (
                f"cuda:{self._context.index} has no room for {size:,} bytes: {free:,} of {total:,} "
                f"are free, and dnnbind's tensors hold {self._used():,}. {error}",
            )
            raise

    def _trim(self) -> None:
        self._close_bins()
        self._drain(self._default_queue)
        cu.cuCtxSynchronize()
        cu.cuMemPoolTrimTo(self._pool.ptr, 0)

    def _reserved(self) -> int:
        attribute = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(cu.cuMemPoolGetAttribute(self._pool.ptr, attribute))


def _create_pool(context: Context) -> Owner:
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = context.index
    pool = own("cuda.Pool", int(cu.cuMemPoolCreate(properties)), context.bound(cu.cuMemPoolDestroy))
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    cu.cuMemPoolSetAttribute(pool.ptr, threshold, cu.cuuint64_t(2**64 - 1))
    return pool
