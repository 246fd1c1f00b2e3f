"""Viewing PyTorch's tensors in place.

Its caching allocator can be told which streams use a block, and then keeps that block from reuse
for as long as they need it. So work on PyTorch's own current stream needs no event, and no
reference to the tensor.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from dnnbind._backends import HOST, backend_for
from dnnbind._core.buffer import Buffer, borrowed
from dnnbind._core.device import gpu
from dnnbind._core.dtypes import DType, as_dtype
from dnnbind._core.spec import FULL_ALIGNMENT, make_spec
from dnnbind._core.view import View
from dnnbind._tensor.frameworks import torch_queue, torch_streams

_VIEWS_PER_STORAGE = 1024

#: By the type of a plain tensor, once one has been on a GPU: a quick way to view it, or `None`.
#: Such a view keeps nothing alive. It serves one call, on the queue that its buffer names.
GLANCES: dict[type, Callable[[Any], View | None]] = {}


def view_tensor(tensor: Any) -> View:
    """View a tensor whose negation is not pending. A GPU's is shared with the current stream."""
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
        storage, shape, strides = tensor.untyped_storage(), tuple(tensor.shape), tensor.stride()
        ptr = tensor.data_ptr()
        has_memory = 0 in shape or ptr > tensor.storage_offset() * tensor.element_size()
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise TypeError(
            f"this {type(tensor).__name__} has no memory of its own to read: it is fake, nested, "
            "wrapped or freed; pass a plain tensor"
        )
    device = gpu(tensor.get_device()) if tensor.is_cuda else None
    spec = make_spec(shape, strides, _dtype(tensor.dtype), device, ptr % FULL_ALIGNMENT)
    # The storage is the owner, as assigning to `.data` points the tensor at another.
    if device is None:
        return View(Buffer(HOST.default_queue, storage), ptr, spec)
    queue = torch_queue(backend_for(device))
    buffer = borrowed(storage, queue, (ptr, spec.nbytes))
    # Memory that PyTorch has from elsewhere cannot be resized.
    if _has_caching_allocator() and queue in torch_streams and storage.resizable():
        tensor.record_stream(torch_streams[queue])
        buffer.fragile = False
    return View(buffer, ptr, spec)


def note_write(tensor: Any) -> None:
    """Let autograd know that a tensor was written to, so that it notices stale values."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


@functools.cache
def _dtype(dtype: Any) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


@functools.cache
def _has_caching_allocator() -> bool:
    torch = sys.modules["torch"]
    if torch.cuda.get_allocator_backend() != "native":
        return False
    GLANCES.update(dict.fromkeys((torch.Tensor, torch.nn.Parameter), _glancer(torch)))
    return True


def _glancer(torch: Any) -> Callable[[Any], View | None]:
    current_stream, is_grad_enabled = torch._C._cuda_getCurrentRawStream, torch.is_grad_enabled

    def glance(tensor: Any) -> View | None:
        if not tensor.is_cuda or tensor.is_neg() or (tensor.requires_grad and is_grad_enabled()):
            return None
        try:
            # The views are kept on the storage, and so end with the block that was recorded.
            known = tensor.untyped_storage().__dict__
            stream = current_stream(tensor.get_device())
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, stream
        except RuntimeError:
            return None
        views: dict[Any, View] = known.get("_dnnbind_views") or {}
        if view := views.get(key):
            return view
        view = view_tensor(tensor)
        if view.buffer.fragile:
            return None
        view.buffer.owner = None
        known["_dnnbind_views"] = views = views if len(views) < _VIEWS_PER_STORAGE else {}
        views[key] = view
        return view

    return glance
