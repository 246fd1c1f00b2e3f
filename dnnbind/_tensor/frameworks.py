"""What dnnbind knows about PyTorch and CuPy. Neither is ever imported here."""

from __future__ import annotations

import sys
from typing import Any

from dnnbind._backends.base import Backend
from dnnbind._core.buffer import Queue
from dnnbind._runtime.streams import as_queue

#: PyTorch's own streams, which it never destroys.
torch_streams: dict[Queue, Any] = {}


def torch_queue(backend: Backend) -> Queue:
    """Return PyTorch's current stream on a GPU."""
    torch, index = sys.modules["torch"], backend.device.index
    # Fifty times as fast as torch.cuda.current_stream(), and what Triton calls too.
    queue = backend.adopt_queue(torch._C._cuda_getCurrentRawStream(index), None)
    if queue not in torch_streams:
        stream = torch.cuda.current_stream(index)
        # Someone else's stream has its handle for an id.
        if stream.stream_id != queue.handle or not queue.handle:
            torch_streams[backend.adopt_queue(queue.handle, torch)] = stream
    return queue


def cupy_queue(backend: Backend) -> Queue:
    """Return CuPy's current stream on a GPU."""
    return as_queue(backend, sys.modules["cupy"].cuda.get_current_stream(backend.device.index))


def current_queues(backend: Backend) -> list[Queue]:
    """Return the current stream on a GPU of each framework that is in use."""
    torch = sys.modules.get("torch")
    queues = [torch_queue(backend)] if torch and torch.cuda.is_initialized() else []
    return queues + ([cupy_queue(backend)] if "cupy" in sys.modules else [])


def is_instance(obj: Any, module: str, name: str) -> bool:
    """Tell whether `obj` is a ``module.name``, which it cannot be unless that is imported."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))
