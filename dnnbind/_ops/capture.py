"""`capture`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

from dnnbind._backends import backend_for
from dnnbind._core.buffer import Queue
from dnnbind._core.capture import Replay, refuse_in_capture, submit
from dnnbind._core.dtypes import FLOAT32
from dnnbind._core.options import capturing
from dnnbind._core.view import View
from dnnbind._dispatch.operands import common_device
from dnnbind._runtime import transfer
from dnnbind._runtime.devices import default_device
from dnnbind._runtime.streams import Stream, choose_queue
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


class Graph:
    """Work that `capture` has recorded. It keeps alive all that it uses, until `close`."""

    def __init__(self, fn: Callable[..., Any], arrays: tuple[Any, ...]) -> None:
        sources = [as_operand(array) for array in arrays]
        specs = {f"array {i}": source.view.spec for i, source in enumerate(sources)}
        self._device = device = common_device(specs) or default_device()
        self._backend = backend_for(device)
        self._views = [
            transfer.clone(each.view, each.view.spec.packed(device), None, each.queue)
            for each in sources
        ]
        self._inputs = tuple(map(Tensor, self._views))
        self._lock = threading.Lock()

        def record(queue: Queue) -> None:
            with capturing(Stream._of(self._backend, queue), device):
                self._result = fn(*self._inputs)

        self._replay: Replay | None = self._backend.capture(record)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The private copies that a replay reads. Fill them, and call the graph without arrays."""
        self._open()
        return self._inputs

    def __call__(self, *arrays: Any, stream: Any = None) -> Any:
        """Copy the arrays in, if any are given, and replay. Returns what `fn` did, refilled.

        An array of another shape, dtype or device than it was captured with is a `ValueError`.
        """
        with self._lock:
            replay = self._open()
            sources, implied = self._sources(arrays)
            queue = choose_queue(self._backend, stream, implied)
            for i, source in enumerate(sources):  # such as `inputs` in another order
                if any(map(source.overlaps, self._views[:i])):
                    sources[i] = transfer.repack(source, self._views[i].spec, queue)
            for view, source in zip(self._views, sources, strict=False):
                transfer.copy(view, source, queue)
            submit(queue, replay.reads, replay.writes, replay.launch, queue)
            return self._result

    def _sources(self, arrays: tuple[Any, ...]) -> tuple[list[View], Queue | None]:
        """Check the arrays, and return their views and the queue that they imply."""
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
            current = current or source.queue
        placed = (view.buffer.users[0] for view in (*sources, *self._views) if view.spec.device)
        return sources, current or next(placed, None)

    def _open(self) -> Replay:
        if self._replay is None:
            raise ValueError("this graph is closed")
        return self._replay

    def close(self) -> None:
        """Let go of the graph and its memory. Tensors that the caller still holds stay valid."""
        with self._lock:
            self._replay, self._result, self._views, self._inputs = None, None, [], ()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Graph cannot be copied; capture again in each process")

    def __repr__(self) -> str:
        return f"<Graph on {self._device}>" if self._replay else "<Graph closed>"
