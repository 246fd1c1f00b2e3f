"""Viewing PyTorch's tensors in place.

Its caching allocator can be told which streams use a block, and then keeps that block from reuse
for as long as they need it. So work on PyTorch's own current stream needs no event, and no
reference to the tensor.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from dnnbind._backends import HOST, backend_for
from dnnbind._core.buffer import Buffer, Queue, borrowed
from dnnbind._core.device import gpu
from dnnbind._core.dtypes import DType, as_dtype
from dnnbind._core.spec import FULL_ALIGNMENT, make_spec
from dnnbind._core.view import View
from dnnbind._tensor.frameworks import is_instance, torch_queue, torch_streams

_VIEWS = "_dnnbind_views"
_VIEWS_PER_STORAGE = 1024

#: A quick way to view a tensor, or `None`. It is told the current stream, if an earlier operand has
#: shown that. Such a view keeps nothing alive. It serves one call, on the queue that it names.
Glance = Callable[[Any, Queue | None], View | None]
#: By the type of a plain tensor, once one has been on a GPU.
GLANCES: dict[type, Glance] = {}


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


def glance_at(arrays: Iterable[Any]) -> tuple[View, ...] | None:
    """Return the quick views of these arrays, if all have one.

    Tensors that have not changed, on the same current stream, give the very same views again.
    """
    views, queue = [], None
    for array in arrays:
        if not ((glance := GLANCES.get(type(array))) and (view := glance(array, queue))):
            return None
        queue = view.buffer.users[0]
        views.append(view)
    return tuple(views)


def note_write(out: Any) -> None:
    """Tell autograd that `out` was written to, if that is a tensor or a tuple with some."""
    if type(out) in GLANCES or is_instance(out, "torch", "Tensor"):
        sys.modules["torch"].autograd.graph.increment_version(out)
    elif isinstance(out, tuple):
        for each in out:
            note_write(each)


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


def _glancer(torch: Any) -> Glance:
    current_stream, is_grad_enabled = torch._C._cuda_getCurrentRawStream, torch.is_grad_enabled

    def glance(tensor: Any, queue: Queue | None) -> View | None:
        if tensor.is_neg() or (tensor.requires_grad and is_grad_enabled()):
            return None
        if queue is None and not tensor.is_cuda:
            return None
        try:
            stream = queue.handle if queue else current_stream(tensor.get_device())
            key = stream, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            # The views are kept on the storage, and so end with the block that was recorded.
            views: dict[Any, View] | None = getattr(tensor.untyped_storage(), _VIEWS, None)
        except RuntimeError:
            return None
        return (views and views.get(key)) or _remember(tensor, key, views)

    return glance


def _remember(tensor: Any, key: tuple[Any, ...], views: dict[Any, View] | None) -> View | None:
    view = view_tensor(tensor)
    if view.buffer.fragile or not view.spec.on_gpu or view.buffer.users[0].handle != key[0]:
        return None
    if views is None or len(views) >= _VIEWS_PER_STORAGE:
        setattr(view.buffer.owner, _VIEWS, views := {})
    views[key], view.buffer.owner = view, None
    return view
