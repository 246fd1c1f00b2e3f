"""Stream capture: dnnbind's own captures, and *foreign* ones that another library has begun.

A graph gets ordinary memory, allocated on a side stream, so it has no allocation nodes. Memory that
is freed during the capture is reused by later calls in it. That is safe because the calls form one
dependency chain, even where they are on several streams.

Another library launches its graph on streams that dnnbind never learns of. So all buffers of a
foreign graph are shared with the *graph launcher*, a pseudo-stream that orders every other use of
those buffers against all streams.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from dnnbind._backends.base import CapturedGraph
from dnnbind._backends.cuda.runtime.streams import StreamRegistry
from dnnbind._core import ordering
from dnnbind._core.buffer import Buffer, Streams
from dnnbind._core.capture import Buffers, Capture
from dnnbind._core.finalizer import Finalizer
from dnnbind._core.options import Allocator
from dnnbind._core.problems.base import Scalars
from dnnbind._core.spec import Spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind.bindings import cuda
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._watch import GraphWatch
from dnnbind.errors import NotSupportedError

#: Returns memory that is ready for use on any stream, without disturbing a capture.
Source = Callable[[Spec, Allocator | None], View]

_ACTIVE = 1
# A free block is reused for a request of at least this fraction of its size.
_MIN_FILL = 1 / 4


class _GraphBuffer(Buffer):
    """One use of a graph's block. Its streams are copied to the block, which outlives it."""

    def __init__(self, stream: DeviceStream, capture: _CudaCapture, number: int) -> None:
        super().__init__(stream)
        self.block = capture.blocks[number].buffer
        # Not the capture itself: a result that outlives its graph must not keep the other blocks.
        self.spare, self._launcher = capture.spare, capture.launcher
        self._earlier = self.block.users
        self.lease = Finalizer(self.spare.append, number)
        self.set_streams((stream,), (self._launcher,) if self._launcher else ())

    def _record(self, users: Streams, shared: Streams) -> None:
        exported = tuple(stream for stream in shared if stream is not self._launcher)
        later = exported if self._launcher else users + exported
        self.block.set_streams(tuple(dict.fromkeys(self._earlier + later)), self.block.shared)
        in_the_chain = set(exported) <= set(users)
        self.lease.redirect(self.spare.append if in_the_chain else bool)
        self.users, self.shared = users, shared

    def can_unshare(self, stream: DeviceStream) -> bool:
        return stream is not self._launcher  # which may still launch this buffer's own graph


class _Thread(threading.local):
    #: The foreign capture that this thread last added to, and on which stream.
    joined: tuple[DeviceStream, weakref.ref[_CudaCapture]] | None = None


class _CudaCapture(Capture):
    """The memory and work of one graph. Only a foreign graph has a `launcher`."""

    def __init__(self, source: Source, thread: _Thread, launcher: DeviceStream | None) -> None:
        self.launcher = launcher
        self.blocks: list[View] = []
        #: The indices of the blocks that no buffer uses.
        self.spare: list[int] = []
        self._source = source
        self._thread = thread
        self._buffers: list[weakref.ref[_GraphBuffer]] = []
        self._reads: set[Buffer] = set()
        self._writes: set[Buffer] = set()
        self._works: list[Callable[[], None]] = []
        self._last: DeviceStream | None = None

    @property
    def kept(self) -> set[Buffer]:
        """The buffers from outside the graph that the graph keeps alive."""
        return self._reads | self._writes

    def allocate(self, spec: Spec, stream: DeviceStream, allocator: Allocator | None) -> View:
        if not spec.size:
            return View(Buffer(stream), 0, spec)
        sizes = {number: self.blocks[number].spec.nbytes for number in self.spare.copy()}
        if fitting := [n for n, size in sizes.items() if _MIN_FILL <= spec.nbytes / size <= 1]:
            self.spare.remove(number := min(fitting, key=sizes.__getitem__))
        else:
            self.blocks.append(block := self._source(spec, allocator))
            number = self.blocks.index(block)
        self._buffers.append(weakref.ref(buffer := _GraphBuffer(stream, self, number)))
        return View(buffer, self.blocks[number].ptr, spec)

    def add(
        self, stream: DeviceStream, reads: Buffers, writes: Buffers, work: Callable[[], None]
    ) -> None:
        # Take the references before launching. `work` holds the code and data of any cuDNN plan.
        self._works.append(work)
        self._reads.update(filter(self._must_keep, reads))
        self._writes.update(filter(self._must_keep, writes))
        if self.launcher:
            for buffer in filter(self._must_keep, (*reads, *writes)):
                ordering.share_until_unshared(buffer, self.launcher)
            if stream.handle_is_valid:
                self._thread.joined = stream, weakref.ref(self)
        sharing = {other for buffer in (*reads, *writes) for other in buffer.shared} - {stream}
        theirs = [other for other in sharing if other.handle_is_valid and other.capture() is self]
        for other in {*theirs, self._last or stream} - {stream}:
            stream.wait(other)
        self._last = stream
        work()
        for other in theirs:
            other.wait(stream)

    def _must_keep(self, buffer: Buffer) -> bool:
        is_own = isinstance(buffer, _GraphBuffer) and buffer.spare is self.spare
        # A capturing framework keeps its own arrays alive, and reuses them within its graph.
        return not (is_own or (self.launcher and buffer.owner is not None))

    def finished(self, graph: cuda.Graph) -> CapturedGraph:
        """Return the graph. A block that a tensor still holds is ordered through that tensor."""
        held = [buffer for reference in self._buffers if (buffer := reference())]
        hidden = {block.buffer for block in self.blocks} - {buffer.block for buffer in held}
        run = functools.partial(self._launch, graph)
        return CapturedGraph(run, list(self._reads - self._writes), [*self._writes, *held, *hidden])

    def _launch(self, graph: cuda.Graph, pointers: object, stream: int, scalars: Scalars) -> None:
        graph.launch(stream)


class Captures:
    """One GPU's captures by id: dnnbind's while open, and foreign ones until their graph dies."""

    def __init__(self, streams: StreamRegistry, source: Source) -> None:
        self._thread = _Thread()
        self._streams = streams
        self._source = source
        self._own: dict[int, _CudaCapture] = {}
        self.foreign: dict[int, tuple[_CudaCapture, GraphWatch]] = {}

    def make(self, stream: DeviceStream, record: Callable[[DeviceStream], object]) -> CapturedGraph:
        """Capture what `record` sends to `stream`."""
        capture = _CudaCapture(self._source, self._thread, None)

        def registered() -> None:
            key, _ = _identify(stream.handle)
            try:
                self._own[key] = capture
                record(stream)
            finally:
                self._own.pop(key, None)

        return capture.finished(self._streams.context.call(cuda.Graph, registered, stream.handle))

    def of(self, stream: int) -> Capture:
        """Return the capture that a stream is in."""
        key, graph = _identify(stream)
        if own := self._own.get(key):
            return own
        if key not in self.foreign:
            context = self._streams.context
            context.relaxed(self.drop_gone)
            capture = _CudaCapture(self._source, self._thread, self._streams.graph_launcher)
            self.foreign[key] = capture, context.call(GraphWatch, graph)
        return self.foreign[key][0]

    def joined(self) -> DeviceStream | None:
        """Return the stream of the open foreign capture that this thread has added to."""
        if self._thread.joined:
            stream, joined = self._thread.joined
            if stream.handle_is_valid and (capture := stream.capture()) and capture is joined():
                return stream
            self._thread.joined = None
        return None

    def any_open(self) -> bool:
        """Tell whether a capture is open: dnnbind's, or a foreign one that this thread added to."""
        return bool(self._own) or self.joined() is not None

    def drop_gone(self) -> None:
        """Release the buffers and plans of foreign graphs that have been destroyed."""
        self._pop_gone()  # whose result is freed outside the lock, as that runs others' code

    @ordering.locked
    def _pop_gone(self) -> list[_CudaCapture]:
        gone = []
        for key, (capture, watch) in self.foreign.copy().items():
            if watch.is_gone() and self.foreign.pop(key, None) is not None:
                gone.append(capture)
        if gone:
            live = [capture.kept for capture, _ in self.foreign.copy().values()]
            for buffer in set().union(*(each.kept for each in gone)).difference(*live):
                ordering.unshare(buffer, self._streams.graph_launcher)
        return gone


def _identify(stream: int) -> tuple[int, Any]:
    """Return the id of a stream's capture, and its graph."""
    status, key, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
    if status != _ACTIVE:
        raise NotSupportedError("an earlier call has spoilt this stream's capture; start it again")
    return int(key), graph
