"""Viewing PyTorch's tensors in place.

Its caching allocator can be told which streams use a block, and then keeps that block from reuse
for as long as they need it. So work on PyTorch's own current stream needs no event.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from dnnbind._backends import HOST, backend_for
from dnnbind._core.buffer import Buffer, borrowed
from dnnbind._core.device import gpu
from dnnbind._core.dtypes import DType, as_dtype
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, make_spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._tensor.frameworks import GPU_IMPORTERS, is_instance, torch_stream, torch_streams

# The attribute of a storage that holds the `_Placement`s of its tensors. They end with the storage,
# as does what ``record_stream`` told its allocator.
_PLACEMENTS = "_dnnbind_placements"
_MAX_PLACEMENTS = 1024


class _Placement(NamedTuple):
    """What dnnbind works out about a GPU tensor, on one current stream."""

    spec: Spec
    stream: DeviceStream
    extent: tuple[int, int]
    needs_keepalive: bool


def view_tensor(tensor: Any) -> View:
    """View a tensor whose negation is not pending. A GPU's is shared with the current stream."""
    spec = _checked_spec(tensor)
    if spec.on_gpu:
        return cast(View, _gpu_importer()(tensor))
    # The storage is the owner, as assigning to `.data` points the tensor at another.
    return View(Buffer(HOST.default_stream, tensor.untyped_storage()), tensor.data_ptr(), spec)


def note_write(out: Any) -> None:
    """Tell autograd that `out` was written to, if that is a tensor or a tuple with some."""
    if is_instance(out, "torch", "Tensor"):
        sys.modules["torch"].autograd.graph.increment_version(out)
    elif isinstance(out, tuple):
        for each in out:
            note_write(each)


@functools.cache
def _gpu_importer() -> Callable[[Any], View | None]:
    torch = sys.modules["torch"]
    current_stream, is_grad_enabled = torch._C._cuda_getCurrentRawStream, torch.is_grad_enabled

    def view_gpu_tensor(tensor: Any) -> View | None:
        index = tensor.get_device()
        if index < 0 or tensor.is_neg() or (tensor.requires_grad and is_grad_enabled()):
            return None
        try:
            ptr, storage = tensor.data_ptr(), tensor.untyped_storage()
            key = current_stream(index), ptr, tensor.shape, tensor.stride(), tensor.dtype
        except RuntimeError:
            return None
        known = getattr(storage, _PLACEMENTS, None)
        spec, stream, extent, keep = (known and known.get(key)) or _place(tensor, storage, key)
        return View(borrowed(storage, stream, extent, keep), ptr, spec)

    GPU_IMPORTERS.update(dict.fromkeys((torch.Tensor, torch.nn.Parameter), view_gpu_tensor))
    return view_gpu_tensor


def _place(tensor: Any, storage: Any, key: tuple[Any, ...]) -> _Placement:
    spec = _checked_spec(tensor)
    stream, extent = torch_stream(backend_for(spec.device)), (tensor.data_ptr(), spec.nbytes)
    # Memory that PyTorch has from elsewhere cannot be resized.
    if not (_has_caching_allocator() and stream in torch_streams and storage.resizable()):
        return _Placement(spec, stream, extent, needs_keepalive=True)
    tensor.record_stream(torch_streams[stream])
    known = getattr(storage, _PLACEMENTS, None)
    if known is None or len(known) >= _MAX_PLACEMENTS:
        setattr(storage, _PLACEMENTS, known := {})
    known[key] = placement = _Placement(spec, stream, extent, needs_keepalive=False)
    return placement


def _checked_spec(tensor: Any) -> Spec:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            "this PyTorch tensor requires grad, which dnnbind would not record; pass "
            "tensor.detach(), or use dnnbind.integrations.torch for autograd"
        )
    if tensor.layout is not torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(
            f"a {tensor.layout} tensor on {tensor.device} is not dense memory of the CPU or a "
            "CUDA GPU; convert it first"
        )
    try:
        tensor.untyped_storage()
        ptr, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
        has_memory = 0 in shape or ptr > tensor.storage_offset() * tensor.element_size()
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise TypeError(
            f"this {type(tensor).__name__} has no memory of its own to read: it is fake, nested, "
            "wrapped or freed; pass a plain tensor"
        )
    device = gpu(tensor.get_device()) if tensor.is_cuda else None
    return make_spec(shape, strides, _dtype(tensor.dtype), device, ptr % FULL_ALIGNMENT)


@functools.cache
def _dtype(dtype: Any) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


@functools.cache
def _has_caching_allocator() -> bool:
    return bool(sys.modules["torch"].cuda.get_allocator_backend() == "native")
