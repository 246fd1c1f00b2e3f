"""Streams and events, on any device."""

from __future__ import annotations

from typing import Any, Self

from dnnbind._backends import HOST, backend_for
from dnnbind._backends.base import Backend, DeviceEvent
from dnnbind._core.capture import refuse_in_capture
from dnnbind._core.device import Device, DeviceLike
from dnnbind._core.options import current_options
from dnnbind._core.stream import DeviceStream
from dnnbind._runtime.devices import resolve_device
from dnnbind._runtime.launch import OwnStream, as_device_stream, choose_stream


class Stream(OwnStream):
    """A new stream on a device. On the CPU it does nothing.

    Operations order streams against each other as their operands require, so `wait` is needed only
    around work that dnnbind does not see.
    """

    __slots__ = ("__weakref__",)

    def __init__(self, device: DeviceLike | None = None) -> None:
        self._backend = backend_for(resolve_device(device))
        self._stream = self._backend.new_stream()

    @classmethod
    def _of(cls, backend: Backend, stream: DeviceStream) -> Self:
        public = cls.__new__(cls)
        public._backend, public._stream = backend, stream
        return public

    @property
    def device(self) -> Device:
        """The device whose work it queues."""
        return self._backend.device

    @property
    def ptr(self) -> int:
        """The CUDA handle; 0 for the default stream, and on the CPU."""
        return self._stream.ptr

    def synchronize(self) -> None:
        """Block until the queued work is done."""
        refuse_in_capture("waiting for a stream")
        self._stream.synchronize()

    def wait(self, stream_or_event: Any) -> None:
        """Hold later work back until an `Event` has happened, or a stream's queued work is done."""
        if not isinstance(stream_or_event, Event):
            if getattr(stream_or_event, "_backend", None) is not HOST:
                self._stream.wait(as_device_stream(self._backend, stream_or_event))
        elif stream_or_event._event and self._backend is not HOST:
            stream_or_event._event.make_wait(self._stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream.ptr

    def __eq__(self, other: object) -> bool:
        return self._stream is other._stream if isinstance(other, Stream) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._stream)

    def __repr__(self) -> str:
        return f"<Stream {self.ptr:#x} on {self.device}>"


class Event:
    """A point in a stream's work. On the CPU it reads the clock.

    >>> start, end = db.Event().record(), db.Event().record()
    >>> start.elapsed_ms(end) >= 0
    True
    """

    _backend: Backend | None = None
    _event: DeviceEvent | None = None

    def record(self, stream: Any = None) -> Self:
        """Mark the end of the work queued on `stream` so far, and return this event.

        The default is the ``stream`` option, else the default device's default stream.
        """
        if stream is None:
            stream = current_options().stream
        own = isinstance(stream, Stream)
        backend = stream._backend if own else backend_for(resolve_device(None))
        chosen = choose_stream(backend, stream)
        if self._event is None or backend is not self._backend:
            self._backend, self._event = backend, backend.new_event()
        self._event.record(chosen)
        return self

    def synchronize(self) -> None:
        """Block until the recorded work is done."""
        refuse_in_capture("waiting for an event")
        if self._event:
            self._event.synchronize()

    def elapsed_ms(self, end: Event) -> float:
        """Wait for both events, and return the milliseconds from this one to `end`."""
        if not isinstance(end, Event):
            raise TypeError(f"end must be an Event, not {type(end).__name__}")
        if self._event is None or end._backend is not self._backend:
            raise ValueError("both events must have been recorded, and on the same device")
        refuse_in_capture("waiting for an event")
        return self._event.elapsed_ms(end._event)
