"""One GPU, behind the back-end interface."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

from dnnbind._backends.base import Backend, CapturedGraph, DeviceEvent, Executable, MemoryInfo, Run
from dnnbind._backends.cuda.cudnn.engines import Cudnn
from dnnbind._backends.cuda.jit.kernels import Kernels, compiling_in_parallel
from dnnbind._backends.cuda.ops import lowerings
from dnnbind._backends.cuda.planning.autotune import Tuner
from dnnbind._backends.cuda.planning.harness import Harness
from dnnbind._backends.cuda.planning.launch_list import Gpu
from dnnbind._backends.cuda.planning.select import select
from dnnbind._backends.cuda.runtime.allocator import MemoryPool
from dnnbind._backends.cuda.runtime.capture import Captures
from dnnbind._backends.cuda.runtime.driver_memory import driver_memory
from dnnbind._backends.cuda.runtime.external_allocator import ExternalAllocations
from dnnbind._backends.cuda.runtime.streams import CudaEvent, StreamHooks, StreamRegistry
from dnnbind._core.bounded_cache import BoundedCache
from dnnbind._core.buffer import Buffer
from dnnbind._core.capture import Capture
from dnnbind._core.device import gpu
from dnnbind._core.options import Allocator, Policy
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind.bindings import cublas, cudnn
from dnnbind.bindings._device_waits import capture_between_waits, wait_for_device
from dnnbind.bindings._handle import SharedHandle
from dnnbind.bindings._owner import call_without_synchronizing, release_deferred, release_dropped
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._context import primary_context
from dnnbind.bindings.cuda._dependent_launch import DependentLaunchGraph
from dnnbind.bindings.cuda._driver import driver_version, require_gpu
from dnnbind.bindings.cudnn._executor import Executor
from dnnbind.errors import CudaError, NativeError, OutOfMemoryError

_SEARCHES_KEPT = 1024


class CudaBackend(Backend):
    """cuDNN, cuBLAS and NVRTC are loaded when something first needs them."""

    def __init__(self, index: int) -> None:
        self.device = gpu(index)
        self._context = context = primary_context(index)
        self._streams = StreamRegistry(context, StreamHooks(self._capture_of, self._wait))
        self.default_stream = self._streams.default
        self._captures = Captures(self._streams, self._allocate_beside_capture)
        self.foreign_graphs = self._captures.foreign
        self._memory, self._peers_have_access = driver_memory(context), False
        self._pool = MemoryPool(context, self._memory, self.default_stream)
        self._external = ExternalAllocations(index)
        context.reclaim = self._reclaim
        self._kernels = Kernels(context)
        self._gpu = Gpu(
            context.properties,
            context,
            compiler=self._kernels,
            cudnn=functools.cache(self._open_cudnn),
            cublas=functools.cache(functools.partial(context.call, SharedHandle, cublas.Handle)),
        )
        # The searches share one cuDNN handle, and tuning needs the GPU to itself.
        self._searching = threading.RLock()
        # A WeakValueDictionary would hash its keys in a finalizer, which swallows Ctrl-C.
        self._searched: BoundedCache[weakref.ref[Executable]] = BoundedCache(_SEARCHES_KEPT)

    def new_stream(self) -> DeviceStream:
        return self._streams.create()

    def adopt_stream(self, handle: int, owner: Any) -> DeviceStream:
        return self._streams.adopt(handle, owner)

    def new_event(self) -> DeviceEvent:
        return CudaEvent(self._context)

    def synchronize(self) -> None:
        self._wait(wait_for_device, cu.cuCtxSynchronize)
        release_deferred()

    def _wait(self, wait: Callable[..., Any], *args: Any) -> None:
        self._pool.before_wait()
        self._context.call(wait, *args)
        self._drop_finished()
        self._pool.after_wait(self._captures.any_open)

    def _drop_finished(self) -> None:
        release_dropped()
        self._streams.drop_finished()
        if self.foreign_graphs:
            self._captures.drop_gone()
        self._external.return_released()

    def capture(self, record: Callable[[DeviceStream], object]) -> CapturedGraph:
        self._pool.before_wait()  # the blocks of closed graphs cannot be freed during a capture
        return self._captures.make(self.new_stream(), record)

    def graph_of(self, record: Callable[[int], None]) -> Run | None:
        def capture() -> DependentLaunchGraph:
            stream = self.new_stream()
            queue = functools.partial(record, stream.handle)
            return DependentLaunchGraph(queue, stream.handle, self._kernels.functions)

        try:
            graph = self._context.relaxed(capture_between_waits, capture)
        except (NativeError, OutOfMemoryError) as error:
            logging.getLogger("dnnbind").info("a capture failed, so its launches stay: %s", error)
            return None
        return None if graph is None else lambda pointers, stream, scalars: graph.launch(stream)

    def _capture_of(self, stream: int) -> Capture:
        return self._captures.of(stream)

    def redirect(self, stream: DeviceStream, current: DeviceStream | None) -> DeviceStream:
        if current and current is not stream and current.capture():
            return stream if stream.capture() else current
        joined = self._captures.joined()
        return joined if joined and not stream.capture() else stream

    def allocate(self, spec: Spec, stream: DeviceStream, allocator: Allocator | None) -> View:
        if not spec.size:
            return View(Buffer(stream), 0, spec)
        if allocator is None:
            return self._pool.allocate(spec, stream)
        require_gpu()
        self._external.return_released()
        return self._external.allocate(spec, stream, allocator)

    def _allocate_beside_capture(self, spec: Spec, allocator: Allocator | None) -> View:
        """Return memory for a graph or for tuning, although a capture may be open."""

        def allocate() -> View:
            if allocator is None:
                view = self._pool.allocate(spec, self._side_stream, beside_capture=True)
            else:
                view = self._external.allocate(spec, self._side_stream, allocator)
            cu.cuStreamSynchronize(self._side_stream.handle)
            return view

        return cast(View, self._context.relaxed(allocate))

    @functools.cached_property
    def _side_stream(self) -> DeviceStream:
        return self.new_stream()

    def allow_peer_access(self) -> None:
        if not self._peers_have_access:
            self._context.relaxed(self._memory.allow_peer_access)
            self._peers_have_access = True

    def memory_info(self) -> MemoryInfo:
        self._drop_finished()
        return self._pool.info()

    def release_memory(self) -> None:
        self.synchronize()
        self._pool.trim()

    def _reclaim(self) -> bool:
        """Handles, kernels and launches take memory from the driver, which the pool may hold."""
        # Trimming waits, which fails in a capture that no call has joined yet.
        with contextlib.suppress(CudaError):
            return not self._captures.any_open() and self._pool.trim()
        return False

    def prepare(self, problem: Problem, policy: Policy, allocator: Allocator | None) -> Executable:
        while True:
            try:
                # Planning loads modules, and tuning waits for a stream: neither harms a capture.
                relaxed = functools.partial(self._context.relaxed, self._prepare)
                return cast(
                    Executable, call_without_synchronizing(relaxed, problem, policy, allocator)
                )
            except OutOfMemoryError as error:
                self._context.make_room_or_raise(error)

    def prepare_all(
        self,
        problems: Sequence[tuple[Problem, Policy]],
        allocator: Allocator | None,
        advance: Callable[[], None],
    ) -> list[Executable]:
        if any(policy.tunes for _, policy in problems):  # tuning would restart at each new kernel
            return super().prepare_all(problems, allocator, advance)
        plannings = [functools.partial(self.prepare, *each, allocator) for each in problems]
        return compiling_in_parallel(plannings, advance)

    def _prepare(self, problem: Problem, policy: Policy, allocator: Allocator | None) -> Executable:
        if not lowerings.has_choice(problem):
            return select(self._gpu, problem, policy, lowerings.candidates)
        with self._searching:
            # Threads that miss the plan cache together, or spell one problem in two ways, share.
            searched = self._searched.get((problem, policy))
            if searched is None or (executable := searched()) is None:
                tuner = self._tuner(allocator) if policy.tunes else None
                executable = select(
                    self._gpu, problem, policy, lowerings.candidates, tuner, self._replan
                )
                logging.getLogger("dnnbind").debug("planned %s: %s", problem, executable.engine)
                self._searched.pop((problem, policy), None)
                self._searched.add((problem, policy), weakref.ref(executable))
            return executable

    def _replan(self, function: Callable[..., None], *args: Any) -> None:
        """Resume a search from within a launch, which tries again if memory had to be freed."""
        try:
            with self._searching:
                call_without_synchronizing(self._context.relaxed, function, *args)
        except OutOfMemoryError as error:
            self._context.make_room_or_raise(error)

    def _tuner(self, allocator: Allocator | None) -> Tuner:
        def harness(problem: Problem, workspace_bytes: int) -> Harness:
            allocate = functools.partial(self._allocate_beside_capture, allocator=allocator)
            stream = self._side_stream.handle
            return Harness(problem, workspace_bytes, allocate, stream, self._gpu.compiler)

        return Tuner(self._platform, harness)

    def _open_cudnn(self) -> Cudnn:
        return Cudnn.on(self._context.properties, cudnn.Handle(), Executor().bind, self._platform)

    @functools.cached_property
    def _platform(self) -> str:
        return f"{self._context.properties}, CUDA {driver_version()}"
