"""Copying and filling views in stream order, within a device and between devices."""

from __future__ import annotations

import contextlib
from typing import Any

from dnnbind._backends import HOST, backend_for
from dnnbind._backends.base import Backend, Executable, Unprepared
from dnnbind._core.bounded_cache import BoundedCache
from dnnbind._core.buffer import Buffer
from dnnbind._core.capture import not_capturable
from dnnbind._core.device import CPU
from dnnbind._core.dtypes import Array, bits_dtype
from dnnbind._core.options import DEFAULT_POLICY, current_options
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import Spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._runtime.launch import allocate, choose_stream, launch, unless_on_other_gpu
from dnnbind.errors import NativeError

#: By the specs of the target and of the source, which a fill lacks.
executables: BoundedCache[Executable] = BoundedCache(4096)


def empty(spec: Spec, stream: DeviceStream) -> View:
    """Return uninitialised memory for a dense `spec`, on its device, for work on `stream`."""
    options = current_options()
    if spec.on_gpu != stream.on_gpu:
        if options.trace:
            raise not_capturable("a download to a new array")
        stream = HOST.default_stream
    return allocate(backend_for(spec.device), spec, stream, stream.capture(), options.allocator)


def clone(src: View, spec: Spec, named: Any = None, implied: DeviceStream | None = None) -> View:
    """Return a copy of `src` in new memory of a dense `spec`, on that spec's device."""
    if src.spec.on_gpu and spec.on_gpu and src.spec.device != spec.device:
        (src, named), implied = download_for_peer(src, spec, named), None
    backend = backend_for(spec.device if spec.on_gpu else src.spec.device)
    if src.spec.on_gpu and implied is None:
        implied = src.buffer.users[0]
        if not (spec.on_gpu or implied.handle_is_valid):  # a download need not trust a bare handle
            implied = None
    return repack(src, spec, choose_stream(backend, named, implied))


def download_for_peer(src: View, dst: Spec, named: Any) -> tuple[View, Any]:
    """Start a copy between two GPUs. Returns the data on the host, and the upload's stream.

    The stream `named` may be on either GPU, and takes that half of the copy.
    """
    here, there = (unless_on_other_gpu(backend_for(s.device), named) for s in (src.spec, dst))
    return clone(src, src.spec.packed(CPU), here), named if here is None else there


def repack(src: View, spec: Spec, stream: DeviceStream) -> View:
    """Like `clone`, on a chosen stream of the one GPU involved."""
    dst = empty(spec, stream)
    copy(dst, src, stream)
    return dst


def copy(dst: View, src: View, stream: DeviceStream) -> None:
    """Broadcast and convert `src` into `dst`, which it may overlap. At most one GPU is involved."""
    if not dst.spec.size:
        return
    if trace := current_options().trace:
        dst, src = trace.resident(dst), trace.resident(src)
    if dst.spec.on_gpu != src.spec.on_gpu:
        _cross(dst, src, stream)
        return
    if dst.spec.on_gpu != stream.on_gpu:
        stream = HOST.default_stream
    if dst.overlaps(src):
        # As at the end of ``t[0] += 1``. But a traced argument may lie elsewhere in the next call.
        if dst.coincides(src) and (not trace or dst.buffer is src.buffer):
            return
        src = repack(src, src.spec.packed(src.spec.device), stream)
    backend = backend_for(dst.spec.device)
    launch(backend, _executable(backend, dst.spec, src.spec), stream, [src], [dst])


def fill(dst: View, value: Array, stream: DeviceStream) -> None:
    """Set every element of `dst` to a 0-d array of its dtype."""
    if dst.spec.size:
        backend, bits = backend_for(dst.spec.device), value.view(bits_dtype(value.dtype)).item()
        launch(backend, _executable(backend, dst.spec, None), stream, [], [dst], (bits,))


def check_writable(name: str, view: View) -> None:
    """Raise unless every element of `view` can be given a value of its own."""
    if view.buffer.readonly:
        raise ValueError(f"{name} is read-only; pass a writable copy")
    if view.spec.overlaps_itself:
        raise ValueError(
            f"{name} has elements that share memory (shape {view.spec.shape}, "
            f"strides {view.spec.strides}); pass a copy"
        )


def _executable(backend: Backend, dst: Spec, src: Spec | None) -> Executable:
    trace = current_options().trace
    if not trace and (known := executables.get((dst, src))):
        return known
    problem = ElementwiseProblem.copy(src, dst) if src else ElementwiseProblem.fill(dst)
    if trace:
        return Unprepared("copy" if src else "fill", problem, DEFAULT_POLICY)
    return executables.add((dst, src), backend.prepare(problem, DEFAULT_POLICY, None))


def _cross(dst: View, src: View, stream: DeviceStream) -> None:
    """Upload or download. Only dense blocks cross; the GPU does the converting."""
    if dst.spec.shape == src.spec.shape and dst.spec.same_block(src.spec):
        _cross_block(dst, src, stream)
    elif dst.spec.on_gpu:
        block = src if src.spec.is_dense else repack(src, src.spec.packed(None), stream)
        if dst.spec.shape != block.spec.shape or not dst.spec.same_block(block.spec):
            block = repack(block, block.spec.packed(dst.spec.device), stream)
        copy(dst, block, stream)
    elif dst.spec.is_dense:
        copy(dst, repack(src, dst.spec.packed(src.spec.device), stream), stream)
    else:
        copy(dst, repack(src, dst.spec.packed(None), stream), stream)


def _cross_block(dst: View, src: View, stream: DeviceStream) -> None:
    if stream.capture():
        raise not_capturable("an upload or a download, which waits,")
    backend = backend_for((dst if dst.spec.on_gpu else src).spec.device)
    # The host's memory needs no ordering, since this call waits.
    read, written = (
        v if v.spec.on_gpu else View(Buffer(stream), v.ptr, v.spec) for v in (src, dst)
    )
    executable = _executable(backend, dst.spec, src.spec)
    try:
        launch(backend, executable, stream, [read], [written])
        stream.synchronize()
    except BaseException:  # the caller may free the host's memory next
        with contextlib.suppress(NativeError):
            stream.synchronize()
        raise
