"""Scratch memory that the caller of a plan provides."""

from __future__ import annotations

from typing import Any

from dnnbind._core.buffer import Queue
from dnnbind._core.device import Device
from dnnbind._core.spec import BLOCK_ALIGNMENT
from dnnbind._core.view import View
from dnnbind._runtime.transfer import check_writable
from dnnbind._tensor.pytorch import GLANCES
from dnnbind._tensor.tensor import Tensor, as_operand
from dnnbind.bindings import cuda


def borrow_workspace(workspace: Any, nbytes: int, device: Device, queue: Queue) -> View | None:
    """Check a workspace for a call on `queue`, and return it; ``None`` if it is too unaligned."""
    view = _view(workspace, device, queue)
    if view.spec.device is not device and view.spec.device != device:
        raise ValueError(f"workspace must be on {device}, not {view.spec.device or 'cpu'}")
    if view.spec.nbytes < nbytes or not view.spec.is_dense:
        raise ValueError(f"workspace must be {nbytes} bytes or more without gaps, not {view.spec}")
    check_writable("workspace", view)
    return None if view.ptr % BLOCK_ALIGNMENT else view


def _view(workspace: Any, device: Device, queue: Queue) -> View:
    if type(workspace) is Tensor:
        return workspace._open()
    glance = GLANCES.get(type(workspace))
    if glance and (view := glance(workspace, None)) and view.buffer.users[0] is queue:
        return view
    if isinstance(workspace, cuda.Memory):
        place = device if cuda.is_device_pointer(workspace) else "cpu"
        shape = (workspace.nbytes,)
        workspace = Tensor.from_ptr(workspace.ptr, shape, "uint8", device=place, owner=workspace)
    return as_operand(workspace).view
