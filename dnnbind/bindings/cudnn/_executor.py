"""Running execution plans: the shared handle, and the cache of variant packs."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from dnnbind import errors
from dnnbind._core.arguments import LEGACY_STREAM
from dnnbind._core.bounded_cache import BoundedCache
from dnnbind.bindings._function import direct
from dnnbind.bindings._handle import HELD, LibraryHandle, SharedHandle
from dnnbind.bindings._library import pointer_argument
from dnnbind.bindings._owner import Owner, call_without_synchronizing
from dnnbind.bindings.cuda._context import HandleSlot, current_context
from dnnbind.bindings.cuda._launcher import CaptureProbe
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._engines import ExecutionPlan
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._loading import library

# A variant pack takes 4 KB and cannot be repointed; making one costs more than running it.
MAX_VARIANT_PACKS = 1 << 14
_IDS, _POINTERS = raw.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, raw.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS
_WORKSPACE, _ONE = raw.CUDNN_ATTR_VARIANT_PACK_WORKSPACE, ctypes.c_int64(1)
_probe = functools.lru_cache(CaptureProbe)


class VariantPack(Owner):
    """The addresses of the tensors whose ids are 1 to `count`, then that of any workspace."""

    def __init__(self, count: int, pointers: Sequence[int]) -> None:
        create, set_attribute, finalize, destroy, ids, write = _pack_calls(count)
        created: Any = HandleSlot()
        status = create(raw.CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, created)
        if not status:
            self._own(created[0], destroy)
            self.argument = pack = pointer_argument(created[0])
            tensors, workspace = write(*pointers[:count]), HandleSlot(*pointers[count:])
            status = (
                set_attribute(pack, _IDS, raw.CUDNN_TYPE_INT64, *ids)
                or set_attribute(pack, _POINTERS, raw.CUDNN_TYPE_VOID_PTR, ids[0], tensors)
                or set_attribute(pack, _WORKSPACE, raw.CUDNN_TYPE_VOID_PTR, _ONE, workspace)
                or finalize(pack)
            )
        if status:
            raise errors._CUDNN.failure(status, "making a variant pack")


@functools.cache
def _pack_calls(count: int) -> tuple[Any, ...]:
    """A launch at new addresses makes a pack, so its calls go through bare ctypes."""
    names = "CreateDescriptor", "SetAttribute", "Finalize"
    functions = [library.unchecked(f"cudnnBackend{name}", keep_gil=False) for name in names]
    write = struct.Struct(f"={count}Q").pack
    ids = ctypes.c_int64(count), write(*range(1, count + 1))
    return *functions, direct(raw.cudnnBackendDestroyDescriptor), ids, write


class _Handles(SharedHandle):
    """The shared cuDNN handle, and under its lock, one more for each thread that captures.

    A handle has an event, which `cudnnSetStream` records, and streams that some engines fork to. A
    capture draws both in. Another thread's launch would then spoil it, or crash in the driver.
    """

    def __init__(self, kind: type[LibraryHandle]) -> None:
        super().__init__(kind)
        #: The first is made now, so that a program with one thread makes none during a capture.
        self._for_captures: dict[threading.Thread | None, LibraryHandle] = {None: kind()}

    def for_capture(self, stream: int) -> Any:
        """Return this thread's handle as an argument, set to `stream`."""
        handles, thread = self._for_captures, threading.current_thread()
        if thread not in handles:
            if ended := handles.keys() - threading.enumerate():
                handles[thread] = handles.pop(ended.pop())
            else:
                handles[thread] = call_without_synchronizing(current_context().relaxed, Handle)
        raw.cudnnSetStream(handles[thread], stream)
        return pointer_argument(handles[thread].ptr)


class Executor:
    """What all plans share on the GPU that is current when it is made."""

    def __init__(self) -> None:
        self.context = current_context()
        #: Its lock also guards the plans, which are not thread-safe.
        self.handle = _Handles(Handle)
        #: By launcher and addresses. Plans must not share a pack: in cuDNN 9.19 the second plan to
        #: run a pack can give wrong values.
        self.packs: BoundedCache[VariantPack] = BoundedCache(MAX_VARIANT_PACKS)

    def bind(self, plan: ExecutionPlan) -> Callable[[tuple[int, ...], int, Any], None]:
        """Return the function that queues a plan."""
        return PlanLauncher(self, plan).run


class PlanLauncher:
    """An execution plan, with all that its launch needs but for the addresses and the stream."""

    def __init__(self, executor: Executor, plan: ExecutionPlan) -> None:
        self._context, self._handle, self._packs = executor.context, executor.handle, executor.packs
        self._plan, self._cached_pack = plan, executor.packs.get
        # It stands for the plan among the packs, which must not keep the plan alive.
        self._key = object()
        self._execute = library.unchecked("cudnnBackendExecute", keep_gil=False)

    def run(self, pointers: tuple[int, ...], stream: int, scalars: Any = ()) -> None:
        """Queue the plan. `pointers` are its tensors' addresses, then its workspace's, if any."""
        key = self._key, pointers
        if (pack := self._cached_pack(key)) is None:
            plan = self._plan
            pack = self._packs.add(key, VariantPack(plan.tensors, plan.addresses(pointers)))
        context, handle, status = self._context, self._handle, None
        if handle.claim is not None:
            handle = context.call(handle.wait_for_turn)
        with handle.lock:
            handle.claim = HELD
            context.get_current(handle.context_slot)
            if handle.context[0] == context.handle:
                argument = handle.argument
                if stream > LEGACY_STREAM and _probe(stream).is_capturing():
                    argument = handle.for_capture(stream)
                elif handle.state != stream:
                    handle.set_state(stream, direct(raw.cudnnSetStream), stream)
                status = self._execute(argument, self._plan.argument, pack.argument)
            if handle.claim is HELD:
                handle.claim = None
        if status != 0:  # which is None if another context is current
            if status:
                context.make_room_or_raise(errors._CUDNN.failure(status, "cudnnBackendExecute"))
            context.call(self.run, pointers, stream)
