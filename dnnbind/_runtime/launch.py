"""The one launch path: choose a stream, allocate, order the streams, run.

Operations, copies, fills and graphs all end in `launch`. An interrupt may arrive at any line here,
and must leave nothing half-written.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnbind._backends import HOST
from dnnbind._backends.base import Backend, Executable
from dnnbind._core.arguments import stream_handle
from dnnbind._core.buffer import Buffer, PooledBuffer
from dnnbind._core.capture import Capture, not_capturable
from dnnbind._core.device import naming_devices
from dnnbind._core.options import Allocator, Options, current_options
from dnnbind._core.ordering import epoch, order_after, order_before
from dnnbind._core.problems.base import Scalars
from dnnbind._core.spec import Spec
from dnnbind._core.stream import DeviceStream, OtherGpuError
from dnnbind._core.view import View
from dnnbind.bindings import cuda

_new = object.__new__


class OwnStream:
    """What the launch path needs of the public `Stream`."""

    __slots__ = ("_backend", "_stream")
    _backend: Backend
    _stream: DeviceStream


def choose_stream(
    backend: Backend,
    named: Any,
    implied: DeviceStream | None = None,
    options: Options | None = None,
    join_implied: bool | None = None,
) -> DeviceStream:
    """Return the stream named, else the option's, else the operands' `implied`, else the default.

    The option holds only on its stream's own GPU. Work goes into a capture instead if that would
    miss it: one of `capture`, one that this thread has added to, or with `join_implied` one that
    `implied` is in. That is the default where the handle of `implied` is surely valid.
    """
    if options is None:
        options = current_options()
    wanted = options.stream if named is None or options.capturing else named
    if wanted is None:
        stream = implied or backend.default_stream
        return backend.redirect(stream, None) if backend.foreign_graphs else stream
    try:
        stream = as_device_stream(backend, wanted)
    except OtherGpuError:
        if named is not None:
            raise
        stream = implied or backend.default_stream
    if (
        implied
        and implied is not stream
        and (implied.handle_is_valid if join_implied is None else join_implied)
    ):
        return backend.redirect(stream, implied)
    return backend.redirect(stream, None) if backend.foreign_graphs else stream


def unless_on_other_gpu(backend: Backend, stream: Any) -> Any:
    """Return `stream` as it was given, or ``None`` if it belongs to another GPU."""
    try:
        as_device_stream(backend, stream)
    except OtherGpuError:
        return None
    return stream


def as_device_stream(backend: Backend, stream: Any) -> DeviceStream:
    """Return the back end's stream for anything that stands for one."""
    if not isinstance(stream, OwnStream):
        return backend.adopt_stream(stream_handle(stream), _keeper(stream))
    if stream._backend is backend:
        return stream._stream
    device = stream._backend.device
    if current_options().capturing:
        refusal = not_capturable(f"work on {backend.device}, in a graph for {device},")
        raise naming_devices(refusal, backend.device, device)
    if backend is HOST:
        return HOST.default_stream
    error = OtherGpuError if stream._stream.on_gpu else ValueError
    raise error(f"the stream is on {device}, but the work is on {backend.device}")


def _keeper(stream: Any) -> Any:
    """Return what keeps a foreign stream alive; ``None`` if it can be destroyed regardless."""
    if isinstance(stream, cuda.Stream):
        return stream._keeper
    borrowed = isinstance(stream, int | np.integer) or type(stream).__name__ == "ExternalStream"
    return None if borrowed else stream


def allocate(
    backend: Backend,
    spec: Spec,
    stream: DeviceStream,
    capture: Capture | None,
    allocator: Allocator | None,
) -> View:
    """Return uninitialised memory for a dense spec. `capture` is the one that `stream` is in."""
    if capture is not None:
        return capture.allocate(spec, stream, allocator)
    free = stream.free_lists.get(spec.block_bytes)
    if free is not None and allocator is None:
        view, buffer = _new(View), PooledBuffer()  # constructors would take twice as long
        try:
            # A call of `next` would check for signals, and an interrupt there would lose the block.
            for lease in free.leases:
                buffer.__del__ = lease
                buffer.users, buffer.shared, buffer.on_handover = (stream,), (), free.on_handover
                view.buffer, view.ptr, view.spec = buffer, lease.__self__, spec
                free.requested_bytes[view.ptr] = spec.nbytes
                return view
        except IndexError:
            buffer.__del__ = bool
    return backend.allocate(spec, stream, allocator)


def launch(
    backend: Backend,
    executable: Executable,
    stream: DeviceStream,
    inputs: Sequence[View],
    outputs: Sequence[View] | None,
    scalars: Scalars = (),
    allocator: Allocator | None = None,
    workspace: View | None = None,
) -> Sequence[View]:
    """Queue an executable in order with all other work on its operands, or capture it.

    What it lacks of `outputs` and a large enough `workspace` is allocated. Returns the outputs.
    """
    capture = stream.capture() if stream.capturable else None
    # `token` stays the epoch's if this launch needs no event to order it. New memory needs none.
    token, pointers, at_risk = epoch.token, [], False
    for view in inputs:
        pointers.append(view.ptr)
        buffer = view.buffer
        if stream not in buffer.users:
            token = None
        if buffer.shared:
            token = token if buffer.shared == (stream,) else None
            at_risk |= buffer.needs_keepalive
    if outputs is None:
        outputs = []
        for spec in executable.results:
            outputs.append(view := allocate(backend, spec, stream, capture, allocator))
            pointers.append(view.ptr)
    else:
        for view in outputs:
            pointers.append(view.ptr)
            buffer = view.buffer
            if buffer.users != (stream,):
                token = None
            if buffer.shared:
                token = token if buffer.shared == (stream,) else None
                at_risk |= buffer.needs_keepalive
    written = outputs
    if executable.workspace is not None:
        if workspace is None or workspace.spec.nbytes < executable.workspace_bytes:
            workspace = allocate(backend, executable.workspace, stream, capture, allocator)
        elif not workspace.buffer.is_private_to(stream):
            token = None
        written = [*outputs, workspace]
        pointers.append(workspace.ptr)
    if capture is not None:
        capture.launch(stream, executable, inputs, written, scalars)
        return outputs
    if token is None:
        order_before(stream, _buffers(inputs), _buffers(written))
    try:
        executable.run(tuple(pointers), stream.handle, scalars)
        if token is None or token is not epoch.token:
            order_after(stream, _buffers(inputs), _buffers(written))
        elif at_risk:
            stream.keep_alive([v.buffer for v in (*inputs, *written) if v.buffer.needs_keepalive])
    except BaseException:  # the work may be queued, and other streams must still wait for it
        order_after(stream, _buffers(inputs), _buffers(written))
        raise
    return outputs


def _buffers(views: Sequence[View]) -> list[Buffer]:
    return [view.buffer.owning() for view in views]
