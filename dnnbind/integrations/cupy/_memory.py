"""GPU memory from CuPy's pool."""

from __future__ import annotations

import contextlib
import sys
import types
from typing import Any

import dnnbind as db


def allocator(nbytes: int, device_index: int, stream_ptr: int) -> tuple[int, Any]:
    """Take GPU memory from CuPy's current allocator. For ``options(allocator=allocator)``."""
    import cupy  # noqa: PLC0415 - the other functions also take NumPy's arrays, without a GPU

    with cupy.cuda.Device(device_index):
        if stream_ptr == cupy.cuda.get_current_stream().ptr:
            scope = contextlib.nullcontext()
        elif not stream_ptr:
            scope = cupy.cuda.Stream.null
        elif hasattr(cupy.cuda.Stream, "from_external"):
            stream = types.SimpleNamespace(__cuda_stream__=lambda: (0, stream_ptr))
            scope = cupy.cuda.Stream.from_external(stream)
        else:  # CuPy 13. Version 14 deprecates this class.
            scope = cupy.cuda.ExternalStream(stream_ptr, device_index)
        with scope:
            block = cupy.cuda.alloc(nbytes)
    return block.ptr, block


def cupy_pool() -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Return options that use `allocator`, unless one is set or the program does not use CuPy."""
    with db.options() as current:
        default = allocator if sys.modules.get("cupy") else None
        return db.options(allocator=current["allocator"] or default)
