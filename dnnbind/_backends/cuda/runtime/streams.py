"""Streams and events of one GPU."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from dnnbind._backends.base import Marker
from dnnbind._backends.cuda.runtime.keepalive import Backlog
from dnnbind._core.buffer import Buffer, Queue
from dnnbind._core.capture import Recording, not_capturable
from dnnbind.bindings import cuda
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._context import Context
from dnnbind.bindings.cuda._driver import driver_version, require_gpu

# Null, legacy and per-thread. The last names a different stream on each thread, and the legacy
# stream is ordered against all of them.
_DEFAULT_HANDLES = (0, 1, 2)
# The first driver that can record, and wait for, a whole context.
_CONTEXT_EVENTS = 12050


class Queues:
    """The streams that a GPU's work has gone to, and what must outlive that work.

    `recording_of` takes the handle of a stream that is being captured. `after_wait` is called when
    the host has waited for a stream.
    """

    def __init__(
        self,
        context: Context,
        recording_of: Callable[[int], Recording],
        after_wait: Callable[[], None],
    ) -> None:
        self.after_wait = after_wait
        self.context = context
        self.recording_of = recording_of
        self.default = CudaQueue(self, 0, owner=context)
        self.everyone = CudaQueue(self, 0, owner=None)
        #: Stands for the unknown streams on which someone else launches a graph.
        self.launcher = CudaQueue(self, 0, owner=None)
        self._known: weakref.WeakValueDictionary[int, CudaQueue] = weakref.WeakValueDictionary()
        self._spare_events: list[cuda.Event] = []
        self._backlogs: dict[int, Backlog] = {}
        self._lock = threading.RLock()

    def create(self) -> CudaQueue:
        stream = self.context.call(cuda.Stream)
        queue = self._known[stream.ptr] = CudaQueue(self, stream.ptr, stream)
        return queue

    def adopt(self, handle: int, owner: Any) -> CudaQueue:
        if handle in _DEFAULT_HANDLES:
            return self.default
        queue = self._known.get(handle)
        if queue is None:
            if int(self.context.call(cu.cuStreamGetCtx, handle)) != self.context.handle:
                raise ValueError(f"the stream is not on cuda:{self.context.index}, as the data is")
            with self._lock:
                queue = self._known.setdefault(handle, CudaQueue(self, handle, None))
        if owner is not None and queue.owner is None:
            queue.owner = owner
        return queue

    def order(self, later: CudaQueue, earlier: Queue) -> None:
        """Make `later` wait for `earlier`, whose handle is used only if it is surely valid."""
        whole_context = later is self.everyone or not earlier.anchored
        if whole_context and driver_version() < _CONTEXT_EVENTS:
            cu.cuCtxSynchronize()
            return
        event = self._event()
        if earlier.anchored:
            cu.cuEventRecord(event.ptr, earlier.handle)
        else:
            cu.cuCtxRecordEvent(self.context.native, event.ptr)
        if later is self.everyone:
            cu.cuCtxWaitEvent(self.context.native, event.ptr)
        else:
            cu.cuStreamWaitEvent(later.handle, event.ptr, 0)
        self._spare_events.append(event)

    def retain(self, queue: CudaQueue, buffers: list[Buffer]) -> None:
        self.let_go()
        event = self._event()
        cu.cuEventRecord(event.ptr, queue.handle)
        with self._lock:
            backlog = self._backlogs.get(queue.handle) or Backlog()
            self._backlogs[queue.handle] = backlog
            backlog.append(event, buffers)
        while overdue := self._overdue(backlog):
            overdue.synchronize()
            self.let_go()

    def _overdue(self, backlog: Backlog) -> cuda.Event | None:
        with self._lock:
            return backlog.overdue()

    def let_go(self) -> None:
        """Drop the borrowed memory whose work has finished."""
        finished = []  # dropped after the lock, since that runs other people's code
        with self._lock:
            for handle, backlog in list(self._backlogs.items()):
                finished += backlog.take_finished()
                if not backlog:
                    self._backlogs.pop(handle, None)
        self._spare_events += [event for event, _ in finished]

    def _event(self) -> cuda.Event:
        try:
            return self._spare_events.pop()
        except IndexError:
            return cuda.Event(timing=False)


class CudaQueue(Queue):
    """A CUDA stream. One that came as a bare handle may be destroyed without our knowing."""

    on_gpu = True

    def __init__(self, queues: Queues, handle: int, owner: Any) -> None:
        self._queues = queues
        self._call = queues.context.call
        self.handle = handle
        self.owner = owner
        # The collector clears this before it destroys a stream that is garbage along with its
        # queue. A tensor's finaliser in the same cycle can still revive the queue.
        self._uncollected = weakref.ref(self, lambda _: None)

    @property
    def anchored(self) -> bool:
        # Holding a cuda.core stream does not stop its user from closing it.
        held = self.owner is not None and not hasattr(self.owner, "is_nonblocking")
        return held and self._uncollected() is not None

    def wait(self, other: Queue) -> None:
        self._call(self._queues.order, self, other)

    def synchronize(self) -> None:
        if self.recording():
            raise not_capturable("waiting for a stream")
        self._call(cu.cuStreamSynchronize, self.handle)
        self._queues.let_go()
        self._queues.after_wait()

    def recording(self) -> Recording | None:
        if not self.handle:
            return None
        require_gpu()
        # Unlike the default stream, this one knows its context: none need be current.
        return (
            self._queues.recording_of(self.handle) if cu.cuStreamIsCapturing(self.handle) else None
        )

    def retain(self, buffers: list[Buffer]) -> None:
        self._call(self._queues.retain, self, buffers)

    def everyone(self) -> Queue:
        return self._queues.everyone


def is_being_captured(queue: Queue) -> bool:
    """Tell whether waiting for `queue`, or freeing on it, would become part of a capture."""
    return bool(queue.anchored and queue.handle and cu.cuStreamIsCapturing(queue.handle))


class CudaMarker(Marker):
    """A CUDA event that can be timed."""

    def __init__(self, context: Context) -> None:
        self._call = context.call
        self._event: cuda.Event = context.call(cuda.Event)

    def record(self, queue: Queue) -> None:
        self._event.record(queue.handle)

    def hold_back(self, queue: Queue) -> None:
        self._call(cu.cuStreamWaitEvent, queue.handle, self._event.ptr, 0)

    def synchronize(self) -> None:
        self._event.synchronize()

    def elapsed_ms(self, end: CudaMarker) -> float:
        return self._event.elapsed_ms(end._event)
