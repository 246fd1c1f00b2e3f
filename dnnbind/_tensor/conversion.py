"""The view-level work behind `asarray`, `Tensor.to` and assignment."""

from __future__ import annotations

from typing import Any

from dnnbind._backends import backend_for
from dnnbind._core.arguments import flag, integers
from dnnbind._core.device import CPU, Device, DeviceLike
from dnnbind._core.dtypes import DType, as_dtype, convert
from dnnbind._core.layout import is_channels_last
from dnnbind._core.options import current_options
from dnnbind._core.spec import Spec, packed_spec
from dnnbind._core.view import View, check_broadcast
from dnnbind._runtime import transfer
from dnnbind._runtime.devices import allocate_pinned, default_device, resolve_device
from dnnbind._runtime.launch import choose_stream
from dnnbind._tensor.foreign import Imported


def allocate(
    shape: Any, dtype: Any, device: DeviceLike | None, layout: Any, pinned: bool, stream: Any
) -> View:
    """Check the arguments of `empty`, and return its memory."""
    sizes, element = integers("shape", shape, 0), as_dtype(dtype)
    channels_last = is_channels_last(layout, len(sizes))
    if flag("pinned", pinned):
        if device is not None and Device(device) != CPU:
            raise ValueError(f"pinned memory is on the host, not on {device}; leave device out")
        return allocate_pinned(packed_spec(sizes, element, CPU, channels_last))
    backend = backend_for(resolve_device(device))
    spec = packed_spec(sizes, element, backend.device, channels_last)
    return transfer.empty(spec, choose_stream(backend, stream))


def target_spec(spec: Spec, device: DeviceLike | None, dtype: DType | None, layout: Any) -> Spec:
    """Return the spec of a converted copy. What is left out stays; a host array follows."""
    place = (spec.device or default_device()) if device is None else Device(device)
    if layout is None:
        return spec.packed(place, dtype)
    element = spec.dtype if dtype is None else dtype
    return packed_spec(spec.shape, element, place, is_channels_last(layout, len(spec.shape)))


def converted(
    source: Imported,
    device: DeviceLike | None,
    dtype: DType | None,
    layout: Any = None,
    copy: bool | None = None,
    stream: Any = None,
) -> View:
    """Return `source` as asked for: the same memory if that will do, else a copy."""
    view = source.view
    spec = target_spec(view.spec, device, dtype, layout)
    fits = (view.spec.device or CPU) == spec.device and view.spec.dtype == spec.dtype
    fits = fits and (layout is None or view.spec.has_strides(spec.strides))
    if copy is False and (source.copied or not fits):
        raise ValueError(
            f"copy=False, but this {view.spec.dtype} data on {view.spec.device or CPU} must be "
            f"copied to become a {spec.dtype} tensor on {spec.device}"
        )
    # Every replay of a capture must start from a literal's values.
    if copy or not fits or (source.copied and current_options().capturing):
        return transfer.clone(view, spec, stream, source.current_stream)
    if layout is not None and view.spec.channels_last != spec.channels_last:
        return view.restride(spec.shape, spec.strides, 0, spec.channels_last)
    return view if view.spec.device else View(view.buffer, view.ptr, view.spec.on(CPU))


def assign(dst: View, source: Imported, stream: Any) -> None:
    """Broadcast and convert `source` into `dst`. A host array may be on either side."""
    src = source.view
    transfer.check_writable("the target", dst)
    check_broadcast(src.spec.shape, dst.spec.shape)
    device = dst.spec.device or src.spec.device
    if src.spec.device not in (None, device):
        raise ValueError(
            f"cannot write data on {src.spec.device} to a tensor on {device}; move it with .to()"
        )
    resident = dst if dst.spec.device else src
    chosen = choose_stream(
        backend_for(device), stream, source.current_stream or resident.buffer.users[0]
    )
    # A compiled function reads the caller's array again at each call.
    if (
        src.spec.size == 1
        and not src.spec.device
        and (source.copied or not current_options().trace)
    ):
        transfer.fill(dst, convert(src.numpy().reshape(()), dst.spec.dtype), chosen)
    else:
        transfer.copy(dst, src, chosen)
