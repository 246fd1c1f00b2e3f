"""Stream captures: dnnbind's own, and other people's that its calls find themselves in.

A graph gets ordinary memory, taken on a side stream, so it has no allocation nodes. What dies
during the capture is used again by later calls in it. That is safe because they form one chain,
even where they are on several streams.

Someone else launches their graph on streams that dnnbind never learns of. So all that it uses is
shared with the *launcher*, which orders every other use against all streams.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from dnnbind._backends.cuda.runtime.streams import Queues
from dnnbind._core.buffer import Buffer, Queue
from dnnbind._core.capture import Buffers, Recording, Replay
from dnnbind._core.options import Allocator
from dnnbind._core.spec import Spec
from dnnbind._core.view import View
from dnnbind.bindings import cuda
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._watch import GraphWatch
from dnnbind.errors import NotSupportedError

#: Returns memory that is ready for use on any stream, without disturbing a capture.
Source = Callable[[Spec, Allocator | None], View]

_ACTIVE = 1
# A block is used again for a request of no less than this share of its size.
_LEAST_FILL = 1 / 4


class _Slot(Buffer):
    """One use of a graph's block."""

    __slots__ = ("__weakref__", "_capture", "_launcher", "block")

    def __init__(self, queue: Queue, block: View, capture: _Capture) -> None:
        super().__init__(queue)
        self.block = block
        self.shared = (capture.launcher,) if capture.launcher else ()
        self._launcher = capture.launcher
        # A result that outlives its graph must not keep the graph's other blocks.
        self._capture = weakref.ref(capture)

    def conceal(self, queue: Queue) -> None:
        if queue is not self._launcher:  # which goes on launching its own graph
            super().conceal(queue)

    def __del__(self) -> None:
        exported = [queue for queue in self.shared if queue is not self._launcher]
        later = exported if self._launcher else [*self.users, *exported]
        self.block.buffer.users = tuple(dict.fromkeys([*self.block.buffer.users, *later]))
        if (capture := self._capture()) and set(exported) <= set(self.users):
            capture.spare.append(self.block)


class _Thread(threading.local):
    #: The foreign capture that this thread last added to, and on which stream.
    joined: tuple[Queue, weakref.ref[_Capture]] | None = None


class _Capture(Recording):
    """What one graph uses. `launcher` is given if the graph is someone else's."""

    def __init__(self, source: Source, thread: _Thread, launcher: Queue | None) -> None:
        self.launcher = launcher
        self.spare: list[View] = []
        self._source = source
        self._thread = thread
        self._blocks: list[View] = []
        self._slots: weakref.WeakSet[_Slot] = weakref.WeakSet()
        self._reads: set[Buffer] = set()
        self._writes: set[Buffer] = set()
        self._works: set[Callable[..., None]] = set()
        self._last: Queue | None = None

    @property
    def kept(self) -> set[Buffer]:
        """The memory from outside the graph that it uses."""
        return self._reads | self._writes

    def allocate(self, spec: Spec, queue: Queue, allocator: Allocator | None) -> View:
        if not spec.size:
            return View(Buffer(queue), 0, spec)
        fitting = [b for b in self.spare if _LEAST_FILL <= spec.nbytes / b.spec.nbytes <= 1]
        if fitting:
            self.spare.remove(block := min(fitting, key=lambda each: each.spec.nbytes))
        else:
            self._blocks.append(block := self._source(spec, allocator))
        self._slots.add(slot := _Slot(queue, block, self))
        return View(slot, block.ptr, spec)

    def add(
        self, queue: Queue, reads: Buffers, writes: Buffers, work: Callable[..., None], *args: Any
    ) -> None:
        sharing = {other for buffer in (*reads, *writes) for other in buffer.shared} - {queue}
        theirs = [other for other in sharing if other.anchored and other.recording() is self]
        for other in {*theirs, self._last or queue} - {queue}:
            queue.wait(other)
        self._last = queue
        work(*args)
        for other in theirs:
            other.wait(queue)
        # This keeps a route's cuDNN plan, whose code and data the graph uses.
        self._works.add(work)
        self._reads.update(filter(self._must_keep, reads))
        self._writes.update(filter(self._must_keep, writes))
        if self.launcher:
            for buffer in filter(self._must_keep, (*reads, *writes)):
                buffer.expose(self.launcher)
            if queue.anchored:
                self._thread.joined = queue, weakref.ref(self)

    def _must_keep(self, buffer: Buffer) -> bool:
        # A framework that captures looks after its own arrays, and reuses them within its graph.
        borrowed = buffer.owner is not None or any(buffer.extent)
        return buffer not in self._slots and not (self.launcher and borrowed)

    def replay(self, graph: cuda.Graph) -> Replay:
        """Return the finished graph. A block that a tensor still holds is ordered through that."""
        held = list(self._slots)
        hidden = {block.buffer for block in self._blocks} - {slot.block.buffer for slot in held}
        launch = functools.partial(self._launch, graph)
        return Replay(launch, list(self._reads - self._writes), [*self._writes, *held, *hidden])

    def _launch(self, graph: cuda.Graph, queue: Queue) -> None:
        graph.launch(queue.handle)


class Captures:
    """One GPU's captures by their ids, for as long as they are open or their graphs are foreign."""

    def __init__(self, queues: Queues, source: Source) -> None:
        self._thread = _Thread()
        self._queues = queues
        self._source = source
        self._captures: dict[int, _Capture] = {}
        self.watches: dict[int, GraphWatch] = {}
        self._lock = threading.Lock()

    def make(self, queue: Queue, record: Callable[[Queue], object]) -> Replay:
        """Capture what `record` sends to `queue`."""
        capture = _Capture(self._source, self._thread, None)

        def registered() -> None:
            key, _ = _identify(queue.handle)
            self._captures[key] = capture
            try:
                record(queue)
            finally:
                del self._captures[key]

        return capture.replay(self._queues.context.call(cuda.Graph, registered, queue.handle))

    def of(self, stream: int) -> Recording:
        """Return the capture that a stream is in."""
        key, graph = _identify(stream)
        if key not in self._captures:
            self._queues.context.relaxed(self.let_go)
            self._captures[key] = _Capture(self._source, self._thread, self._queues.launcher)
            self.watches[key] = self._queues.context.call(GraphWatch, graph)
        return self._captures[key]

    def joined(self) -> Queue | None:
        """Return the stream of the open foreign capture that this thread has added to."""
        if self._thread.joined:
            queue, capture = self._thread.joined
            if queue.anchored and (recording := queue.recording()) and recording is capture():
                return queue
            self._thread.joined = None
        return None

    def any_open(self) -> bool:
        """Tell whether one of ours is open, or someone else's that this thread has added to."""
        return len(self._captures) > len(self.watches) or self.joined() is not None

    def let_go(self) -> None:
        """Drop what was kept for foreign graphs that are gone."""
        gone = []  # dropped after the lock, since that runs other people's code
        with self._lock:
            for key, watch in list(self.watches.items()):
                if watch.is_gone():
                    gone.append(self._captures.pop(key))
                    del self.watches[key]
            if gone:
                live = [self._captures[key].kept for key in list(self.watches)]
                for buffer in set().union(*(each.kept for each in gone)).difference(*live):
                    buffer.conceal(self._queues.launcher)


def _identify(stream: int) -> tuple[int, Any]:
    """Return the id of a stream's capture, and its graph."""
    status, key, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
    if status != _ACTIVE:
        raise NotSupportedError("an earlier call has spoilt this stream's capture; start it again")
    return int(key), graph
