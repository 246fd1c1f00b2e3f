"""Handing a view to another library."""

from __future__ import annotations

from typing import Any

from dnnbind._backends import backend_for
from dnnbind._core import ordering
from dnnbind._core.arguments import LEGACY_STREAM, integer
from dnnbind._core.capture import refuse_in_capture
from dnnbind._core.device import CPU
from dnnbind._core.dtypes import is_float8
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._runtime.transfer import clone
from dnnbind._tensor.frameworks import current_streams
from dnnbind.bindings import _dlpack

_NO_ORDERING = -1
_EXPORTING = "handing a tensor to a library that works on another stream"


def dlpack_device(view: View) -> tuple[int, int]:
    """Return DLPack's (type, index) for the view's device."""
    index = view.spec.device.index if view.spec.device else None
    return (_dlpack.CPU, 0) if index is None else (_dlpack.CUDA, index)


def to_dlpack(
    view: View,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """Return a capsule, with the consumer's stream ordered after the work on `view`."""
    spec, device = view.spec, view.spec.device
    if dl_device is not None and tuple(dl_device) != dlpack_device(view):
        if tuple(dl_device) != (_dlpack.CPU, 0) or copy is False:
            raise BufferError(f"cannot export from {device} to DLPack device {dl_device} in place")
        device, copy = CPU, True
    if copy:
        view = clone(view, spec.packed(device))
    elif any(stride < 0 for stride in spec.strides):
        if not spec.has_strides(upwards := tuple(map(abs, spec.strides))):
            raise BufferError(
                f"strides {spec.strides} would abort PyTorch, which takes no negative one; "
                "export t.clone(), or pass copy=True"
            )
        view = view.restride(spec.shape, upwards)
    capsule = _dlpack.export(view, max_version, copied=bool(copy))
    if not view.spec.on_gpu:
        refuse_in_capture(_EXPORTING)
        return capsule
    backend = backend_for(device)
    backend.allow_peer_access()
    if stream != _NO_ORDERING:
        # If the consumer's stream is a framework's current one, this makes its handle trusted.
        known = current_streams(backend)
        _share(view, [backend.adopt_stream(integer("stream", stream or 0, 0), None)])
        del known
    return capsule


def cuda_array_interface(view: View) -> dict[str, Any]:
    """Return version 3 of the interface, for a view on a GPU."""
    spec, backend = view.spec, backend_for(view.spec.device)
    backend.allow_peer_access()
    # The consumer names no stream, and PyTorch ignores ours: order every likely one.
    _share(view, [backend.default_stream, *current_streams(backend)])
    writer, width = view.buffer.users[0], spec.dtype.itemsize
    return {
        "version": 3,
        "shape": spec.shape,
        "strides": None if spec.is_packed(False) else tuple(s * width for s in spec.strides),
        # Opaque bytes, as for bfloat16. NumPy cannot read float8_e5m2's own "<f1".
        "typestr": "<V1" if is_float8(spec.dtype) else spec.dtype.str,
        "data": (view.ptr if spec.size else 0, view.buffer.readonly),
        "stream": writer.handle if writer.handle_is_valid else LEGACY_STREAM,
    }


def _share(view: View, streams: list[DeviceStream]) -> None:
    """Order the consumer's likely streams after the work on `view`; only captured ones, if any."""
    captured = [(stream, capture) for stream in streams if (capture := stream.capture())]
    for stream, capture in captured:
        capture.share(view.buffer, stream)
    if not captured:
        refuse_in_capture(_EXPORTING)
        for stream in streams:
            ordering.share(view.buffer, stream)
