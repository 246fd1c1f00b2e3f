"""Scratch memory that the caller of a plan provides."""

from __future__ import annotations

from typing import Any

from dnnbind._core.device import Device
from dnnbind._core.view import View
from dnnbind._runtime.transfer import check_writable
from dnnbind._tensor.tensor import Tensor, as_operand
from dnnbind.bindings import cuda

_ALIGNMENT = 256


def borrow_workspace(workspace: Any, nbytes: int, device: Device) -> View | None:
    """Check a workspace, and return it; ``None`` if it is not needed, or too unaligned to use."""
    if not nbytes:
        return None
    if isinstance(workspace, cuda.Memory):
        place = device if cuda.is_device_pointer(workspace) else "cpu"
        workspace = Tensor.from_ptr(workspace.ptr, (workspace.nbytes,), "uint8", device=place)
    view = as_operand(workspace).view
    if view.spec.device != device:
        raise ValueError(f"workspace must be on {device}, not {view.spec.device or 'cpu'}")
    if view.spec.nbytes < nbytes or not view.spec.is_dense:
        raise ValueError(f"workspace must be {nbytes} bytes or more without gaps, not {view.spec}")
    check_writable("workspace", view)
    return None if view.ptr % _ALIGNMENT else view
