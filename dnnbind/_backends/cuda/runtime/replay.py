"""Replaying hot calls as CUDA graphs, which takes the host a fraction of what a launch does.

A loop's calls come back to the same addresses, because the pool hands out the same blocks.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from dnnbind._backends.base import Route, Scalars
from dnnbind._backends.cuda.planning.launch_list import Work
from dnnbind._core.buffer import Queue
from dnnbind._core.view import View
from dnnbind.bindings import cuda
from dnnbind.bindings.cuda._context import Context
from dnnbind.errors import NativeError

#: The addresses, and what stands for the scalars.
_Call = tuple[tuple[int, ...], object]

# A capture costs about what 25 replays save.
CALLS_BEFORE_CAPTURE = 32
# All like layers of a network share one route, each with its own weights.
_MOST_ADDRESS_SETS = 64


class Replayer(Route):
    """Runs some work: directly, or through a graph once a set of addresses keeps recurring."""

    engine = "direct"

    def __init__(self, context: Context, launch: Work, workspace_bytes: int) -> None:
        self.workspace_bytes = workspace_bytes
        self._call = context.call
        self._launch = launch
        self._patience = CALLS_BEFORE_CAPTURE
        self._counts: dict[_Call, int] = {}
        self._graphs: dict[_Call, cuda.Graph] = {}

    def run(self, views: Sequence[View], queue: Queue, workspace: int, scalars: Scalars) -> None:
        addresses, stream = (*[view.ptr for view in views], workspace), queue.handle
        call = addresses, scalars and repr(scalars)  # which tells -0.0 from 0.0
        if graph := self._graphs.get(call):
            graph._launch(stream)
            return
        self._call(self._launch, addresses, stream, scalars)
        if len(self._counts) > _MOST_ADDRESS_SETS:
            self._counts.clear()
        count = self._counts[call] = self._counts.get(call, 0) + 1
        if count == self._patience and _is_only_thread():
            self._call(self._capture, call, scalars)

    def record(self, views: Sequence[View], queue: Queue, workspace: int, scalars: Scalars) -> None:
        self._call(self._launch, (*[view.ptr for view in views], workspace), queue.handle, scalars)

    def _capture(self, call: _Call, scalars: Scalars) -> None:
        try:
            with cuda.Stream() as stream:
                graph = cuda.Graph(lambda: self._launch(call[0], stream.ptr, scalars), stream)
        except NativeError:  # the direct launch goes on, and reports whatever is really wrong
            return
        # Copy and fill nodes are tied to an allocation, which an address may outlive.
        if graph._kernels_only:
            if len(self._graphs) >= _MOST_ADDRESS_SETS:
                del self._graphs[next(iter(self._graphs))]
                self._patience *= 2  # calls that keep changing do not repay their captures
            self._graphs[call] = graph


def _is_only_thread() -> bool:
    """Tell whether a capture is safe: it would make another thread's device-wide wait fail."""
    return len(sys._current_frames()) == 1
