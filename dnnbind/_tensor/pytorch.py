"""Viewing PyTorch's tensors in place.

Its caching allocator can be told which streams use a block, and then keeps that block from reuse
for as long as they need it. So work on PyTorch's own current stream needs no event.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, cast

from dnnbind._backends import HOST, backend_for
from dnnbind._core.buffer import Buffer, borrowed
from dnnbind._core.device import gpu
from dnnbind._core.dtypes import DType, as_dtype
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, make_spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._tensor.frameworks import GPU_IMPORTERS, torch_stream, torch_streams

# Of one storage. `concat` may be given thousands of rows of one tensor at every call.
_MAX_VIEWS = 1 << 14


class _Views(dict[tuple[Any, ...], View]):
    """The views of a storage's tensors, by current stream, address, shape, strides and dtype.

    They are an attribute of the storage, and end with it, as does what ``record_stream`` has told.
    """

    __slots__ = ("device_index", "storage")

    def __init__(self, storage: Any, device_index: int) -> None:
        self.storage, self.device_index = weakref.ref(storage), device_index


class _StorageBuffer(Buffer):
    """A buffer that its storage holds, and which therefore must not hold the storage.

    It serves any number of calls, during each of which the caller's tensor keeps the memory.
    """

    _storage: weakref.ref[Any]

    @classmethod
    def of(cls, storage: Any, stream: DeviceStream, extent: tuple[int, int]) -> Buffer:
        buffer = cast(
            _StorageBuffer, borrowed(None, stream, extent, needs_keepalive=False, kind=cls)
        )
        buffer._storage = weakref.ref(storage)
        return buffer

    def owning(self) -> Buffer:
        return borrowed(self._storage(), self.users[0], self.extent, needs_keepalive=False)


def view_tensor(tensor: Any) -> View:
    """View a tensor whose negation is not pending. A GPU's is shared with the current stream."""
    spec = _checked_spec(tensor)
    if spec.on_gpu:
        return cast(View, _gpu_importer()(tensor, spec)).owning()
    # The storage is the owner, as assigning to `.data` points the tensor at another.
    return View(Buffer(HOST.default_stream, tensor.untyped_storage()), tensor.data_ptr(), spec)


def note_write(out: Any) -> None:
    """Tell autograd that `out` was written to, if that is a tensor or a tuple with some."""
    torch = sys.modules.get("torch")  # not `is_instance`, which would add a call to the warm path
    if isinstance(out, getattr(torch, "Tensor", ())):
        torch.autograd.graph.increment_version(out)  # type: ignore[union-attr]
    elif isinstance(out, tuple):
        for each in out:
            note_write(each)


@functools.cache
def _gpu_importer() -> Callable[..., View | None]:
    torch = sys.modules["torch"]
    current_stream, is_grad_enabled = torch._C._cuda_getCurrentRawStream, torch.is_grad_enabled

    def view_gpu_tensor(tensor: Any, spec: Spec | None = None) -> View | None:
        if tensor.is_neg() or (tensor.requires_grad and is_grad_enabled()):
            return None
        try:
            storage = tensor.untyped_storage()
            views = storage._dnnbind_views
            stream = current_stream(views.device_index)
            view: View = views[
                stream, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            ]
            if views.storage() is storage:
                return view
        except (AttributeError, KeyError, RuntimeError):
            pass
        return _new_view(tensor, spec or _checked_spec(tensor)) if tensor.is_cuda else None

    GPU_IMPORTERS.update(dict.fromkeys((torch.Tensor, torch.nn.Parameter), view_gpu_tensor))
    return view_gpu_tensor


def _new_view(tensor: Any, spec: Spec) -> View:
    """View a GPU tensor, and keep that view for later calls if PyTorch's allocator can be told."""
    storage, ptr = tensor.untyped_storage(), tensor.data_ptr()
    stream, extent = torch_stream(backend_for(spec.device)), (ptr, spec.nbytes)
    # Memory that PyTorch has from elsewhere cannot be resized.
    if not (_has_caching_allocator() and stream in torch_streams and storage.resizable()):
        return View(borrowed(storage, stream, extent), ptr, spec)
    tensor.record_stream(torch_streams[stream])
    views = getattr(storage, "_dnnbind_views", None)
    if views is None or len(views) >= _MAX_VIEWS or views.storage() is not storage:
        storage._dnnbind_views = views = _Views(storage, tensor.get_device())
    key = stream.ptr, ptr, tensor.shape, tensor.stride(), tensor.dtype
    views[key] = view = View(_StorageBuffer.of(storage, stream, extent), ptr, spec)
    return view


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
    return make_spec(shape, strides, numpy_dtype(tensor.dtype), device, ptr % FULL_ALIGNMENT)


@functools.cache
def numpy_dtype(dtype: Any) -> DType:
    """Return the dtype that a ``torch.dtype`` stands for."""
    return as_dtype(str(dtype).removeprefix("torch."))


@functools.cache
def _has_caching_allocator() -> bool:
    return bool(sys.modules["torch"].cuda.get_allocator_backend() == "native")
