"""`Plan.launch`: a plan on addresses that belong to no `Buffer`."""

from __future__ import annotations

from typing import Any

from dnnbind._core.buffer import Buffer
from dnnbind._core.capture import refuse_in_capture
from dnnbind._core.dtypes import UINT8
from dnnbind._core.options import Allocator, peek_options
from dnnbind._core.problems.base import Scalars
from dnnbind._core.spec import packed_spec
from dnnbind._core.view import View
from dnnbind._dispatch.bound import BoundCall
from dnnbind._runtime.launch import as_device_stream, launch


class BareLauncher:
    """With no buffers there is nothing to order, so it usually runs the executable itself."""

    def __init__(
        self, bound: BoundCall, scalars: Scalars, stream: Any, allocator: Allocator | None
    ) -> None:
        operation, backend, executable = bound.parts.operation, bound.backend, bound.executable
        if bound.is_staged or operation.check or operation.finish:
            raise ValueError(
                f"this plan for {operation.name} copies to or from the host, or waits; call it"
            )
        self._bound, self._scalars, self._allocator = bound, scalars, allocator
        self._stream = (
            backend.default_stream if stream is None else as_device_stream(backend, stream)
        )
        self._specs = list(bound.problem.operands.values())
        if nbytes := executable.workspace_bytes - executable.excess_bytes:
            self._specs.append(packed_spec((nbytes,), UINT8, bound.device))

    def launch(self, pointers: tuple[int, ...]) -> None:
        if len(pointers) != len(self._specs):
            raise TypeError(f"this plan takes {len(self._specs)} addresses, not {len(pointers)}")
        if peek_options().capturing:
            refuse_in_capture("a launch on bare addresses")
        stream, bound = self._stream, self._bound
        if not (bound.executable.excess_bytes or (stream.capturable and stream.capture())):
            bound.executable.run(pointers, stream.handle, self._scalars)
            return
        # The workspace has to be larger, or another library's graph has to keep the plan alive. An
        # owner tells that graph's capture that the memory is that library's.
        buffer, scalars, allocator = Buffer(stream, owner=self), self._scalars, self._allocator
        views = [View(buffer, *each) for each in zip(pointers, self._specs, strict=True)]
        workspace = views.pop() if len(views) > len(bound.problem.operands) else None
        inputs, outputs = views[: len(bound.inputs)], views[len(bound.inputs) :]
        launch(
            bound.backend, bound.executable, stream, inputs, outputs, scalars, allocator, workspace
        )
