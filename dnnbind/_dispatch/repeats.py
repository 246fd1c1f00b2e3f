"""A plan's recurring calls on PyTorch's tensors alone.

Reading those takes the host so long that such a call skips all else. It has passed the checks
before, and PyTorch's current stream orders it.
"""

from __future__ import annotations

from typing import Any

from dnnbind._backends.base import Backend, Route, Scalars
from dnnbind._core.arguments import stream_handle
from dnnbind._core.options import Allocator
from dnnbind._core.spec import BLOCK_ALIGNMENT, Spec
from dnnbind._core.view import View

_MOST_CALLS = 64

#: What `glance_at` gives for the operands, `out` and perhaps a workspace. It keeps no memory alive.
Seen = tuple[View, ...]


class Repeats:
    """For a route that takes `count` views, and scratch memory of the spec `workspace`."""

    def __init__(self, backend: Backend, route: Route, workspace: Spec | None, count: int) -> None:
        self._backend = backend
        self._route = route
        self._workspace = workspace
        self._count = count
        self._calls: set[Seen] = set()

    def add(self, seen: Seen) -> None:
        """Remember a call whose operands and `out` the route took as they are."""
        for scratch in seen[self._count :]:
            if scratch.ptr % BLOCK_ALIGNMENT or scratch.spec.nbytes < self._route.workspace_bytes:
                return
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        self._calls.add(seen)

    def run(self, seen: Seen, stream: Any, allocator: Allocator | None, scalars: Scalars) -> bool:
        """Run a call if it is known, and goes neither to another stream nor into a capture."""
        backend, queue = self._backend, seen[0].buffer.users[0]
        if seen not in self._calls or queue.recording():
            return False
        if stream is not None and stream_handle(stream) != queue.handle:
            return False
        if backend.foreign_graphs and backend.divert(queue, None) is not queue:
            return False
        if self._workspace is None:
            self._route.run(seen, queue, 0, scalars)
        else:
            lent = len(seen) > self._count
            scratch = seen[-1] if lent else backend.allocate(self._workspace, queue, allocator)
            self._route.run(seen[: self._count], queue, scratch.ptr, scalars)
        return True
