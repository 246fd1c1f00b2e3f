"""Running execution plans: the shared handle, and the cache of variant packs."""

from __future__ import annotations

import ctypes
from typing import Any

from dnnbind import errors
from dnnbind._core.bounded_cache import BoundedCache
from dnnbind.bindings._handle import HELD, SharedHandle
from dnnbind.bindings._library import create_handle, pointer_argument
from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cuda._context import HandleSlot, current_context
from dnnbind.bindings.cudnn import _generated as c
from dnnbind.bindings.cudnn._engines import ExecutionPlan
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._library import lib

# A variant pack takes 4 KB and cannot be repointed; making one costs more than running it.
MAX_VARIANT_PACKS = 1 << 14


class VariantPack(Owner):
    """The addresses of the tensors whose ids are 1 to `count`, then that of any workspace."""

    def __init__(self, count: int, pointers: tuple[int, ...]) -> None:
        kind = c.CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR
        ptr = create_handle(lib.cudnnBackendCreateDescriptor, kind)
        self._own(ptr, lib.cudnnBackendDestroyDescriptor)
        ids = (ctypes.c_int64 * count)(*range(1, count + 1))
        tensors = (ctypes.c_void_p * count)(*pointers[:count])
        workspace = HandleSlot(*pointers[count:])
        for attribute, element, array in (
            (c.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, c.CUDNN_TYPE_INT64, ids),
            (c.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, c.CUDNN_TYPE_VOID_PTR, tensors),
            (c.CUDNN_ATTR_VARIANT_PACK_WORKSPACE, c.CUDNN_TYPE_VOID_PTR, workspace),
        ):
            lib.cudnnBackendSetAttribute(ptr, attribute, element, len(array), array)
        lib.cudnnBackendFinalize(ptr)
        self.argument = pointer_argument(ptr)


class Executor:
    """Runs plans on the GPU that is current when it is made. The handle's lock guards the plans."""

    def __init__(self) -> None:
        self._context = current_context()
        self._handle = SharedHandle(Handle)
        # By plan and addresses. Plans must not share a pack: in cuDNN 9.19 the second one to run
        # it can then give wrong values, as if scaled by garbage.
        self._packs: BoundedCache[VariantPack] = BoundedCache(MAX_VARIANT_PACKS)
        self._execute = lib.unchecked("cudnnBackendExecute", keep_gil=False)

    def execute(
        self, plan: ExecutionPlan, pointers: tuple[int, ...], stream: int, scalars: Any = ()
    ) -> None:
        """Queue a plan. `pointers` are its tensors' addresses, then its workspace's, if any."""
        key = plan.serial, pointers
        pack = self._packs.get(key) or self._packs.add(key, VariantPack(plan.tensors, pointers))
        context, handle, status = self._context, self._handle, None
        if handle.claim:
            handle = context.call(handle.wait_for_turn)
        with handle.lock:
            handle.claim = HELD
            context.get_current(handle.context_slot)
            if handle.context[0] == context.handle:
                if handle.state != stream:
                    handle.set_state(stream, lib.cudnnSetStream, stream)
                status = self._execute(handle.argument, plan.argument, pack.argument)
            if handle.claim is HELD:
                handle.claim = None
        if status != 0:  # which is None if another context is current
            if status:
                context.make_room_or_raise(errors._CUDNN.failure(status, "cudnnBackendExecute"))
            context.call(self.execute, plan, pointers, stream)
