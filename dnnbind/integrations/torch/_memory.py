"""PyTorch's memory and streams, as dnnbind takes them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

import dnnbind as db

_INTEGERS = "bool", "uint8", "int8", "int16", "int32", "int64"
_FLOATS = "float16", "bfloat16", "float32", "float64"
#: The names of the dtypes that both libraries compute with.
DTYPES = {getattr(torch, name): name for name in _INTEGERS + _FLOATS}
#: What `Tensor.get_device` gives for the CPU.
CPU = -1

# PyTorch's allocator hands out the same addresses in each step of a program, so views recur.
_MAX_VIEWS = 1 << 14
# Any owner tells a CUDA graph's capture that the memory is the framework's to keep alive.
_OWNER = torch


def allocator(nbytes: int, device_index: int, stream_ptr: int) -> tuple[int, torch.Tensor]:
    """Take GPU memory from PyTorch's allocator. For ``options(allocator=allocator)``."""
    scope: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if stream_ptr != torch._C._cuda_getCurrentRawStream(device_index):
        scope = torch.cuda.stream(
            torch.cuda.ExternalStream(stream_ptr, device_index)  # type: ignore[no-untyped-call]
            if stream_ptr
            else torch.cuda.default_stream(device_index)
        )
    with scope:
        block = torch.empty(nbytes, dtype=torch.uint8, device=device_index)
    return block.data_ptr(), block


class Place:
    """A device and one of PyTorch's streams. Made by `current_place`."""

    def __init__(self, index: int, handle: int) -> None:
        self.device = "cpu" if index == CPU else f"cuda:{index}"
        stream: Any = db.Stream("cpu") if index == CPU else torch.cuda.current_stream(index)
        # An external stream has its handle for an id, and may be destroyed while the object lives.
        is_external = bool(handle) and stream.stream_id == handle
        #: Whether PyTorch's allocator cannot be told of the stream, so that operands must be held.
        self.needs_keepalive = index != CPU and (
            is_external or torch.cuda.get_allocator_backend() != "native"
        )
        #: For `Tensor.record_stream`, where that works.
        self.torch_stream = None if index == CPU or self.needs_keepalive else stream
        stream = handle if is_external else stream
        # As one of dnnbind's, a call need not look it up.
        self.stream = db.Tensor.from_ptr(0, (0,), "uint8", device=self.device, stream=stream).stream


def current_place(index: int) -> Place:
    """Return the current stream of the device with this index."""
    return _place(index, 0 if index == CPU else torch._C._cuda_getCurrentRawStream(index))


_place = functools.lru_cache(256)(Place)


def view(tensor: torch.Tensor, place: Place) -> db.Tensor:
    """Return a dense tensor's memory, for work that is queued at `place` while the tensor lives.

    As for PyTorch's own operators, nothing is kept alive or ordered against other streams. That is
    several times as quick as `dnnbind.asarray` is for a storage that it has not seen.
    """
    return _view(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, place)


@functools.lru_cache(_MAX_VIEWS)
def _view(ptr: int, shape: torch.Size, strides: Any, dtype: torch.dtype, place: Place) -> db.Tensor:
    name = str(dtype).removeprefix("torch.")
    return db.Tensor.from_ptr(
        ptr, shape, name, device=place.device, strides=strides, owner=_OWNER, stream=place.stream
    )


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Tell whether PyTorch takes a tensor for channels last, and gives results that format."""
    return suggest_memory_format(tensor) != torch.contiguous_format


def empty(shape: Sequence[int], like: torch.Tensor, channels_last: bool = False) -> torch.Tensor:
    """Return a new tensor with the dtype and device of another."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    memory_format = formats.get(len(shape), torch.contiguous_format)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)
