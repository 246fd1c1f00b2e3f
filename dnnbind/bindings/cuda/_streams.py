"""Streams, events and graphs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

from dnnbind._core.arguments import stream_handle
from dnnbind.bindings._owner import Owner, call_without_synchronizing, own, release_dropped
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._capture import check_captured, is_capturing
from dnnbind.bindings.cuda._context import current_context
from dnnbind.errors import CudaError, check_cuda

_NON_BLOCKING = 1
_DISABLE_TIMING = 2
_AUTO_FREE_ON_LAUNCH = 1
_SET_DEPENDENCIES = 1
_NOT_READY = 600


@check_cuda
def _event_is_done(event: int) -> tuple[Any, bool]:
    (status,) = cu.cuEventQuery.__wrapped__(event)
    return (0, False) if status == _NOT_READY else (status, True)


class Stream(Owner):
    """A stream on the current GPU. It does not wait for the legacy default stream."""

    def __init__(self) -> None:
        self._context = current_context()
        handle = int(cu.cuStreamCreate(_NON_BLOCKING))
        destroy = self._context.bound(cu.cuStreamDestroy)
        self._keeper: Owner | None = own(self._kind, handle, destroy)
        self._own(handle, None)

    def close(self) -> None:
        """Let go of the stream. It is destroyed once no tensor is ordered against it."""
        super().close()
        self._keeper = None
        release_dropped()

    def synchronize(self) -> None:
        """Block until the queued work is done."""
        self._context.call(cu.cuStreamSynchronize, self.ptr)

    def wait(self, event: Event) -> None:
        """Hold later work back until `event` has happened."""
        self._context.call(cu.cuStreamWaitEvent, self.ptr, event.ptr, 0)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


class Event(Owner):
    """A point in a stream's work, on the current GPU."""

    def __init__(self, *, timing: bool = True) -> None:
        self._context = current_context()
        event = cu.cuEventCreate(0 if timing else _DISABLE_TIMING)
        self._own(int(event), self._context.bound(cu.cuEventDestroy))

    def record(self, stream: Any = None) -> Self:
        """Mark the end of the work queued on `stream` so far, and return this event."""
        self._context.call(cu.cuEventRecord, self.ptr, stream_handle(stream))
        return self

    def is_done(self) -> bool:
        """Tell, without waiting, whether the recorded work has finished."""
        return bool(self._context.call(_event_is_done, self.ptr))

    def synchronize(self) -> None:
        """Block until the recorded work has finished."""
        self._context.call(cu.cuEventSynchronize, self.ptr)

    def elapsed_ms(self, end: Event) -> float:
        """Wait for both events, and return the milliseconds from this one to `end`."""
        self.synchronize()
        end.synchronize()
        return float(self._context.call(cu.cuEventElapsedTime, self.ptr, end.ptr))


class Graph(Owner):
    """The work that ``record()`` queues on `stream`, captured instead of run.

    Keep alive all memory and plans that the work uses. The default stream cannot be captured.
    """

    def __init__(self, record: Callable[[], object], stream: Any) -> None:
        handle = stream_handle(stream)
        self._context = current_context()
        self._graph = graph = call_without_synchronizing(_capture, record, handle)
        try:
            self._native = self._instantiate(graph)
        except CudaError:
            cu.cuGraphDestroy(graph)
            raise
        self._own(int(self._native), functools.partial(self._context.relaxed, _destroy, graph))

    def _instantiate(self, graph: Any) -> Any:
        return cu.cuGraphInstantiate(graph, _AUTO_FREE_ON_LAUNCH)

    def launch(self, stream: Any = None) -> None:
        """Queue the captured work on `stream`, or add it to the capture that `stream` is in."""
        self.ptr  # noqa: B018 - raises once closed
        self._context.call(self._launch, check_captured("this graph", stream_handle(stream)))

    def _launch(self, stream: int) -> None:
        if is_capturing(stream):
            self._embed(stream)
        else:
            cu.cuGraphLaunch(self._native, stream)

    def _embed(self, stream: int) -> None:
        """A launch cannot be captured, so the graph becomes a node of the other."""
        _, _, parent, last, *_ = cu.cuStreamGetCaptureInfo(stream)
        node = cu.cuGraphAddChildGraphNode(parent, last, len(last), self._graph)
        # CUDA 13 gave this name to what was the second version, which also takes edge data.
        edges = () if hasattr(cu, "cuStreamUpdateCaptureDependencies_v2") else (None,)
        cu.cuStreamUpdateCaptureDependencies(stream, [node], *edges, 1, _SET_DEPENDENCIES)


def _capture(record: Callable[[], object], stream: int) -> Any:
    was_capturing = cu.cuStreamIsCapturing(stream)
    try:
        cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        record()
        return cu.cuStreamEndCapture(stream)
    except BaseException:
        if not was_capturing:
            with contextlib.suppress(CudaError):  # the capture may be spoilt, or not open
                cu.cuGraphDestroy(cu.cuStreamEndCapture(stream))
        raise


def _destroy(graph: Any, instance: int) -> None:
    try:
        cu.cuGraphExecDestroy(instance)
    finally:
        cu.cuGraphDestroy(graph)
