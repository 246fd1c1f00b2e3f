"""Scratch memory that the caller of a plan provides."""

from __future__ import annotations

from typing import Any, NamedTuple

from dnnbind._backends.base import Executable
from dnnbind._core.device import Device
from dnnbind._core.dtypes import UINT8
from dnnbind._core.options import Policy
from dnnbind._core.spec import BLOCK_ALIGNMENT, aligned, packed_spec
from dnnbind._core.view import View
from dnnbind._runtime.transfer import check_writable
from dnnbind._tensor.frameworks import GPU_IMPORTERS
from dnnbind._tensor.tensor import Tensor, as_operand
from dnnbind.bindings import cuda


class Workspace(NamedTuple):
    """The caller's memory."""

    #: For the executable.
    view: View
    #: For a result that cannot go straight to `out`, if the plan has room for one.
    temporary: View | None = None


def room_for_temporary(executable: Executable, policy: Policy) -> int:
    """Return the bytes to add to the workspace for the one result; 0 if they break the limit."""
    total = aligned(executable.workspace_bytes) + executable.results[0].nbytes
    fits = len(executable.results) == 1 and total <= policy.workspace_limit
    return total - executable.workspace_bytes if fits else 0


def borrow_workspace(
    workspace: Any, nbytes: int, temporary_bytes: int, device: Device, operands: list[View]
) -> Workspace | None:
    """Check a workspace for a plan that needs `nbytes`. Returns ``None`` if it is too unaligned."""
    view = _view(workspace, device)
    if view.spec.device is not device and view.spec.device != device:
        raise ValueError(f"workspace must be on {device}, not {view.spec.device or 'cpu'}")
    if view.spec.nbytes < nbytes or not view.spec.is_dense:
        raise ValueError(f"workspace must be {nbytes} bytes or more without gaps, not {view.spec}")
    check_writable("workspace", view)
    if view.ptr % BLOCK_ALIGNMENT:
        return None
    if any(map(view.overlaps, operands)):
        raise ValueError("workspace overlaps an operand or out")
    if not temporary_bytes:
        return Workspace(view)
    start = aligned(nbytes - temporary_bytes)
    front, rest = (packed_spec((n,), UINT8, device) for n in (start, nbytes - start))
    return Workspace(view.seen_as(front), view.seen_as(rest, start))


def _view(workspace: Any, device: Device) -> View:
    if (importer := GPU_IMPORTERS.get(type(workspace))) and (view := importer(workspace)):
        return view
    if isinstance(workspace, cuda.Memory):
        place = device if cuda.is_device_pointer(workspace) else "cpu"
        shape = (workspace.nbytes,)
        workspace = Tensor.from_ptr(workspace.ptr, shape, "uint8", device=place, owner=workspace)
    return as_operand(workspace).view
