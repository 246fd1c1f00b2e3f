"""Copying and filling views in stream order, within a device and between devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dnnbind._backends import HOST, backend_for
from dnnbind._core.buffer import Queue
from dnnbind._core.capture import submit
from dnnbind._core.device import CPU
from dnnbind._core.dtypes import Array
from dnnbind._core.options import current_options
from dnnbind._core.spec import Spec
from dnnbind._core.view import View
from dnnbind._runtime.streams import choose_queue


def allocate(spec: Spec, queue: Queue) -> View:
    """Return uninitialised memory for a dense `spec`, on its device, for work on `queue`."""
    if spec.on_gpu != queue.on_gpu:
        queue = HOST.default_queue
    source = queue.recording() or backend_for(spec.device)
    return source.allocate(spec, queue, current_options().allocator)


def clone(src: View, spec: Spec, stream: Any = None, implied: Queue | None = None) -> View:
    """Return a copy of `src` in new memory of a dense `spec`, on that spec's device."""
    if src.spec.on_gpu and spec.on_gpu and src.spec.device != spec.device:
        src, implied = clone(src, src.spec.packed(CPU)), None
    backend = backend_for(spec.device if spec.on_gpu else src.spec.device)
    if src.spec.on_gpu and implied is None:
        implied = src.buffer.users[0]
        if not (spec.on_gpu or implied.anchored):  # a download need not trust a bare handle
            implied = None
    return repack(src, spec, choose_queue(backend, stream, implied))


def repack(src: View, spec: Spec, queue: Queue) -> View:
    """Like `clone`, on a chosen queue of the one GPU involved."""
    dst = allocate(spec, queue)
    copy(dst, src, queue)
    return dst


def copy(dst: View, src: View, queue: Queue) -> None:
    """Broadcast and convert `src` into `dst`, which it may overlap. At most one GPU is involved."""
    if not dst.spec.size:
        return
    if dst.spec.on_gpu != src.spec.on_gpu:
        _cross(dst, src, queue)
        return
    if dst.spec.on_gpu != queue.on_gpu:
        queue = HOST.default_queue
    if dst.overlaps(src):
        if dst.coincides(src):  # as at the end of ``t[0] += 1``
            return
        src = repack(src, src.spec.packed(src.spec.device), queue)
    _ordered(backend_for(dst.spec.device).copy, dst, src.broadcast(dst.spec.shape), queue)


def check_writable(name: str, view: View) -> None:
    """Raise unless every element of `view` can be given a value of its own."""
    if view.buffer.readonly:
        raise ValueError(f"{name} is read-only; pass a writable copy")
    if view.spec.overlaps_itself:
        raise ValueError(
            f"{name} has elements that share memory (shape {view.spec.shape}, "
            f"strides {view.spec.strides}); pass a copy"
        )


def fill(dst: View, value: Array, queue: Queue) -> None:
    """Set every element of `dst` to a 0-d array of its dtype."""
    if dst.spec.size:
        _ordered(backend_for(dst.spec.device).fill, dst, value, queue)


def _cross(dst: View, src: View, queue: Queue) -> None:
    """Upload or download. Only dense blocks cross; the GPU does the converting."""
    if dst.spec.shape == src.spec.shape and dst.spec.same_block(src.spec):
        gpu = dst if dst.spec.on_gpu else src
        _ordered(backend_for(gpu.spec.device).transfer, dst, src, queue)
    elif dst.spec.on_gpu:
        block = src if src.spec.is_dense else repack(src, src.spec.packed(None), queue)
        if dst.spec.shape != block.spec.shape or not dst.spec.same_block(block.spec):
            block = repack(block, block.spec.packed(dst.spec.device), queue)
        copy(dst, block, queue)
    elif dst.spec.is_dense:
        copy(dst, repack(src, dst.spec.packed(src.spec.device), queue), queue)
    else:
        copy(dst, repack(src, dst.spec.packed(None), queue), queue)


def _ordered(work: Callable[[View, Any, Queue], None], dst: View, src: Any, queue: Queue) -> None:
    reads = [src.buffer] if isinstance(src, View) and src.spec.on_gpu else []
    writes = [dst.buffer] if dst.spec.on_gpu else []
    submit(queue, reads, writes, work, dst, src, queue)
