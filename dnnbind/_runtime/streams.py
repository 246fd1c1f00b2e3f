"""Streams and events, on any device."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from dnnbind._backends import HOST, backend_for
from dnnbind._backends.base import Backend, Marker
from dnnbind._core.arguments import stream_handle
from dnnbind._core.buffer import Queue
from dnnbind._core.capture import not_capturable, refuse_in_capture
from dnnbind._core.device import Device, DeviceLike
from dnnbind._core.options import current_options
from dnnbind._runtime.devices import resolve_device
from dnnbind.bindings import cuda


class Stream:
    """A new queue of work on a device. On the CPU it does nothing.

    Operations order streams against each other as their operands require, so `wait` is needed only
    around work that dnnbind does not see.
    """

    __slots__ = ("__weakref__", "_backend", "_queue")

    def __init__(self, device: DeviceLike | None = None) -> None:
        self._backend = backend_for(resolve_device(device))
        self._queue = self._backend.new_queue()

    @classmethod
    def _of(cls, backend: Backend, queue: Queue) -> Self:
        stream = cls.__new__(cls)
        stream._backend, stream._queue = backend, queue
        return stream

    @property
    def device(self) -> Device:
        """The device whose work it queues."""
        return self._backend.device

    @property
    def ptr(self) -> int:
        """The CUDA handle; 0 for the default stream, and on the CPU."""
        return self._queue.handle

    def synchronize(self) -> None:
        """Block until the queued work is done."""
        refuse_in_capture("waiting for a stream")
        self._queue.synchronize()

    def wait(self, stream_or_event: Any) -> None:
        """Hold later work back until an `Event` has happened, or a stream's queued work is done."""
        if not isinstance(stream_or_event, Event):
            if getattr(stream_or_event, "_backend", None) is not HOST:
                self._queue.wait(as_queue(self._backend, stream_or_event))
        elif stream_or_event._marker and self._backend is not HOST:
            stream_or_event._marker.hold_back(self._queue)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._queue.handle

    def __eq__(self, other: object) -> bool:
        return self._queue is other._queue if isinstance(other, Stream) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._queue)

    def __repr__(self) -> str:
        return f"<Stream {self.ptr:#x} on {self.device}>"


class Event:
    """A point in a stream's work. On the CPU it reads the clock.

    >>> start, end = db.Event().record(), db.Event().record()
    >>> start.elapsed_ms(end) >= 0
    True
    """

    def __init__(self) -> None:
        self._backend: Backend | None = None
        self._marker: Marker | None = None

    def record(self, stream: Any = None) -> Self:
        """Mark the end of the work queued on `stream` so far, and return this event.

        The default is the ``stream`` option, else the default device's default stream.
        """
        if stream is None:
            stream = current_options().stream
        own = isinstance(stream, Stream)
        backend = stream._backend if own else backend_for(resolve_device(None))
        queue = choose_queue(backend, stream)
        if self._marker is None or backend is not self._backend:
            self._backend, self._marker = backend, backend.new_marker()
        self._marker.record(queue)
        return self

    def synchronize(self) -> None:
        """Block until the recorded work is done."""
        refuse_in_capture("waiting for an event")
        if self._marker:
            self._marker.synchronize()

    def elapsed_ms(self, end: Event) -> float:
        """Wait for both events, and return the milliseconds from this one to `end`."""
        if not isinstance(end, Event):
            raise TypeError(f"end must be an Event, not {type(end).__name__}")
        if self._marker is None or end._backend is not self._backend:
            raise ValueError("both events must have been recorded, and on the same device")
        refuse_in_capture("waiting for an event")
        return self._marker.elapsed_ms(end._marker)


def as_queue(backend: Backend, stream: Any) -> Queue:
    """Return the queue for anything that stands for a stream."""
    if not isinstance(stream, Stream):
        return backend.adopt_queue(stream_handle(stream), _keeper(stream))
    if stream._backend is backend:
        return stream._queue
    if current_options().capturing:
        raise not_capturable(f"work on {backend.device}, in a graph for {stream.device},")
    if backend is HOST:
        return HOST.default_queue
    raise ValueError(f"the stream is on {stream.device}, but the work is on {backend.device}")


def _keeper(stream: Any) -> Any:
    """Return what keeps a foreign stream alive; ``None`` if it can be destroyed regardless."""
    if isinstance(stream, cuda.Stream):
        return stream._keeper
    borrowed = isinstance(stream, int | np.integer) or type(stream).__name__ == "ExternalStream"
    return None if borrowed else stream


def choose_queue(backend: Backend, stream: Any, implied: Queue | None = None) -> Queue:
    """Return `stream`, else the option, else the one that the operands imply, else the default."""
    options = current_options()
    if stream is None or options.capturing:
        stream = options.stream
    queue = (implied or backend.default_queue) if stream is None else as_queue(backend, stream)
    return backend.divert(queue, implied if implied and implied.anchored else None)
