"""`capture`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

from dnnbind._backends import backend_for
from dnnbind._backends.base import Executable
from dnnbind._core.capture import refuse_in_capture
from dnnbind._core.dtypes import FLOAT32, UINT8
from dnnbind._core.options import call_in_capture
from dnnbind._core.spec import packed_spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._dispatch.operands import common_device
from dnnbind._runtime import transfer
from dnnbind._runtime.devices import default_device
from dnnbind._runtime.launch import choose_stream, launch
from dnnbind._runtime.streams import Stream
from dnnbind._tensor.literals import is_literal, literal_dtype
from dnnbind._tensor.tensor import Tensor, as_operand


def capture(fn: Callable[..., Any], /, *arrays: Any) -> Graph:
    """Record ``fn(*arrays)`` as a CUDA graph, which queues all its work at the cost of one call.

    `fn` is called once, on private copies of the arrays, and nothing that it does runs yet. All its
    operations go to a private stream, whichever they name. Other arrays that it uses are read and
    written in place at each replay; Python's values are frozen. The CPU gives the same results.

    Raises:
        NotSupportedError: `fn` does what a replay could not repeat: it waits, uploads, reads
            values, works on another device, or hands a tensor to a library on another stream.

    >>> g = db.capture(lambda x: db.softmax(2 * x), [0.0, 0.0])
    >>> g([5.0, 5.0]).tolist()
    [0.5, 0.5]
    """
    if not callable(fn):
        raise TypeError(f"capture takes a function first, not {type(fn).__name__}")
    refuse_in_capture("another capture")
    return Graph(fn, arrays)


class _Captured(NamedTuple):
    """A graph as `launch` takes it. The views only stand for their buffers."""

    executable: Executable
    reads: list[View]
    writes: list[View]


class Graph:
    """Work that `capture` has recorded. It keeps alive all that it uses, until `close`."""

    def __init__(self, fn: Callable[..., Any], arrays: tuple[Any, ...]) -> None:
        sources = [as_operand(array) for array in arrays]
        specs = {f"array {i}": source.view.spec for i, source in enumerate(sources)}
        self._device = device = common_device(specs) or default_device()
        self._backend = backend_for(device)
        self._views = [
            transfer.clone(each.view, each.view.spec.packed(device), None, each.current_stream)
            for each in sources
        ]
        self._inputs = tuple(map(Tensor, self._views))
        self._lock = threading.RLock()

        def record(stream: DeviceStream) -> None:
            private = Stream._of(self._backend, stream)
            self._result = call_in_capture(lambda: fn(*self._inputs), private, device)

        graph, empty = self._backend.capture(record), packed_spec((0,), UINT8, device)
        reads, writes = ([View(b, 0, empty) for b in each] for each in (graph.reads, graph.writes))
        executable = Executable(graph.run, "graph", ())
        self._captured: _Captured | None = _Captured(executable, reads, writes)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The private copies that a replay reads. Fill them, and call the graph without arrays."""
        self._open()
        return self._inputs

    def __call__(self, *arrays: Any, stream: Any = None) -> Any:
        """Copy the arrays in, if any are given, and replay. Returns what `fn` did, refilled.

        An array of another shape, dtype or device than it was captured with is a `ValueError`.
        """
        if self._lock._is_owned():  # type: ignore[attr-defined]
            raise RuntimeError("a signal handler cannot call the graph whose call it interrupted")
        with self._lock:
            return self._replay(arrays, stream)

    def _replay(self, arrays: tuple[Any, ...], stream: Any) -> Any:
        executable, reads, writes = self._open()
        sources, implied = self._sources(arrays)
        chosen = choose_stream(self._backend, stream, implied)
        for i, source in enumerate(sources):  # a source may be one of `inputs`, reordered
            if any(map(source.overlaps, self._views[:i])):
                sources[i] = transfer.repack(source, self._views[i].spec, chosen)
        for view, source in zip(self._views, sources, strict=False):
            transfer.copy(view, source, chosen)
        launch(self._backend, executable, chosen, reads, writes)
        return self._result

    def _sources(self, arrays: tuple[Any, ...]) -> tuple[list[View], DeviceStream | None]:
        """Check the arrays, and return their views and the stream that they imply."""
        if arrays and len(arrays) != len(self._views):
            raise ValueError(
                f"this graph takes {len(self._views)} arrays or none, but got {len(arrays)}"
            )
        sources, current = [], None
        for i, (array, own) in enumerate(zip(arrays, self._views, strict=False)):
            dtype = own.spec.dtype
            would_round = (
                dtype.kind in "biu" and is_literal(array) and literal_dtype(array) == FLOAT32
            )
            source = as_operand(array, None if would_round else dtype)
            spec = source.view.spec
            if spec.shape != own.spec.shape or spec.dtype != own.spec.dtype:
                raise ValueError(
                    f"array {i} is {spec}, but was captured as {own.spec}; capture again"
                )
            if spec.device not in (None, self._device):
                raise ValueError(f"array {i} is on {spec.device}, but the graph on {self._device}")
            sources.append(source.view)
            current = current or source.current_stream
        placed = (view.buffer.users[0] for view in (*sources, *self._views) if view.spec.device)
        return sources, current or next(placed, None)

    def _open(self) -> _Captured:
        if self._captured is None:
            raise ValueError("this graph is closed")
        return self._captured

    def close(self) -> None:
        """Let go of the graph and its memory. Tensors that the caller still holds stay valid."""
        with self._lock:
            self._captured, self._result, self._views, self._inputs = None, None, [], ()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Graph cannot be copied; capture again in each process")

    def __repr__(self) -> str:
        return f"<Graph on {self._device}>" if self._captured else "<Graph closed>"
