"""Streams and events of one GPU."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from dnnbind._backends.base import DeviceEvent
from dnnbind._backends.cuda.runtime.keepalive import KeepAliveQueue
from dnnbind._core.arguments import LEGACY_STREAM
from dnnbind._core.buffer import Buffer
from dnnbind._core.capture import Capture, not_capturable
from dnnbind._core.stream import DeviceStream, OtherGpuError
from dnnbind.bindings import cuda
from dnnbind.bindings._device_waits import wait_for_device
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._capture import is_capturing
from dnnbind.bindings.cuda._context import Context, device_of
from dnnbind.bindings.cuda._driver import driver_version
from dnnbind.bindings.cuda._launcher import CaptureProbe

# Null, legacy and per-thread. The last names a different stream on each thread, and the legacy
# stream is ordered against all of them.
_DEFAULT_HANDLES = (0, LEGACY_STREAM, 2)
# The first driver that can record, and wait for, a whole context.
_MIN_DRIVER_FOR_CONTEXT_EVENTS = 12050


class StreamHooks(NamedTuple):
    """What a GPU's streams need of its back end."""

    #: Takes the handle of a stream that is being captured.
    capture_of: Callable[[int], Capture]
    #: Takes a function that blocks the host, with its arguments.
    wait: Callable[..., None]


class StreamRegistry:
    """The streams that a GPU's work has gone to, and what must outlive that work."""

    def __init__(self, context: Context, hooks: StreamHooks) -> None:
        self.context = context
        self.hooks = hooks
        self.default = CudaStream(self, LEGACY_STREAM, owner=context)
        self.all_streams = CudaStream(self, LEGACY_STREAM, owner=None)
        #: Stands for the unknown streams on which another library launches a graph.
        self.graph_launcher = CudaStream(self, LEGACY_STREAM, owner=None)
        self._known: weakref.WeakValueDictionary[int, CudaStream] = weakref.WeakValueDictionary()
        self._spare_events: list[cuda.Event] = []
        self._keepalive: set[KeepAliveQueue] = set()
        self._lock = threading.RLock()

    def create(self) -> CudaStream:
        owner = self.context.call(cuda.Stream)
        stream = self._known[owner.ptr] = CudaStream(self, owner.ptr, owner)
        return stream

    def adopt(self, handle: int, owner: Any) -> CudaStream:
        if handle in _DEFAULT_HANDLES:
            return self.default
        stream = self._known.get(handle)
        if stream is None:
            self.context.call(self._check_context, handle)
            with self._lock:
                stream = self._known.setdefault(handle, CudaStream(self, handle, None))
        if owner is not None and stream.owner is None:
            stream.owner = owner
        return stream

    def _check_context(self, handle: int) -> None:
        theirs, index = cu.cuStreamGetCtx(handle), self.context.index
        if int(theirs) == self.context.handle:
            return
        if (other := device_of(theirs)) != index:
            raise OtherGpuError(f"the stream is on cuda:{other}, but the work is on cuda:{index}")
        raise ValueError(f"the stream is not in cuda:{index}'s primary context, as the data is")

    def order(self, later: CudaStream, earlier: DeviceStream) -> None:
        """Make `later` wait for `earlier`, whose handle is used only if it is surely valid."""
        whole_context = later is self.all_streams or not earlier.handle_is_valid
        if whole_context and driver_version() < _MIN_DRIVER_FOR_CONTEXT_EVENTS:
            wait_for_device(cu.cuCtxSynchronize)
            return
        event = self._event()
        if earlier.handle_is_valid:
            cu.cuEventRecord(event.ptr, earlier.handle)
        else:
            wait_for_device(cu.cuCtxRecordEvent, self.context.native, event.ptr)
        if later is self.all_streams:
            wait_for_device(cu.cuCtxWaitEvent, self.context.native, event.ptr)
        else:
            cu.cuStreamWaitEvent(later.handle, event.ptr, 0)
        self._spare_events.append(event)

    def keep_alive(self, stream: CudaStream, buffers: list[Buffer]) -> None:
        self.drop_finished()
        event, queue = self._event(), stream.keepalive
        cu.cuEventRecord(event.ptr, stream.handle)
        queue.append(event, buffers)
        self._keepalive.add(queue)
        while overdue := queue.overdue():
            overdue.synchronize()
            self.drop_finished()

    def drop_finished(self) -> None:
        """Drop the borrowed memory whose work has finished."""
        for queue in self._keepalive.copy():
            queue.drop_finished(self._spare_events)
            if not queue:
                self._keepalive.discard(queue)
                if queue:  # another thread has just added to it
                    self._keepalive.add(queue)

    def _event(self) -> cuda.Event:
        try:
            return self._spare_events.pop()
        except IndexError:
            return cuda.Event(timing=False)


class CudaStream(DeviceStream):
    """A CUDA stream. If it came as a bare handle, it may be destroyed without our knowing."""

    on_gpu = True

    def __init__(self, registry: StreamRegistry, handle: int, owner: Any) -> None:
        self.handle = handle
        self.capturable = handle != LEGACY_STREAM
        self.free_lists = {}
        self.owner = owner
        self.keepalive = KeepAliveQueue()
        self._registry = registry
        self._call = registry.context.call
        self.is_capturing = CaptureProbe(handle).is_capturing
        # The collector clears this before it destroys the native stream along with this object. A
        # lease in the same garbage cycle can still revive this object.
        self._uncollected = weakref.ref(self)

    @property
    def handle_is_valid(self) -> bool:
        # Holding a cuda.core stream does not stop its user from closing it.
        held = self.owner is not None and not hasattr(self.owner, "is_nonblocking")
        return held and self._uncollected() is not None

    def wait(self, other: DeviceStream) -> None:
        self._call(self._registry.order, self, other)

    def synchronize(self) -> None:
        if self.capture():
            raise not_capturable("waiting for a stream")
        self._registry.hooks.wait(cu.cuStreamSynchronize, self.handle)

    def capture(self) -> Capture | None:
        if self.capturable and self.is_capturing():
            return self._registry.hooks.capture_of(self.handle)
        return None

    def keep_alive(self, buffers: list[Buffer]) -> None:
        self._call(self._registry.keep_alive, self, buffers)

    def all_streams(self) -> DeviceStream:
        return self._registry.all_streams


def is_being_captured(stream: DeviceStream) -> bool:
    """Tell whether waiting for `stream`, or freeing on it, would become part of a capture."""
    return stream.capturable and stream.handle_is_valid and is_capturing(stream.handle)


class CudaEvent(DeviceEvent):
    """A CUDA event that can be timed."""

    def __init__(self, context: Context) -> None:
        self._call = context.call
        self._event: cuda.Event = context.call(cuda.Event)

    def record(self, stream: DeviceStream) -> None:
        self._event.record(stream.handle)

    def make_wait(self, stream: DeviceStream) -> None:
        self._call(cu.cuStreamWaitEvent, stream.handle, self._event.ptr, 0)

    def synchronize(self) -> None:
        self._event.synchronize()

    def elapsed_ms(self, end: CudaEvent) -> float:
        return self._event.elapsed_ms(end._event)
