"""One GPU, behind the back-end interface."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

from dnnbind._backends.base import Backend, Marker, MemoryInfo, Route
from dnnbind._backends.cuda.cudnn.engines import Cudnn, Executor
from dnnbind._backends.cuda.jit.elementwise import copy_kernel, fill_kernel
from dnnbind._backends.cuda.jit.launch import machine_code
from dnnbind._backends.cuda.ops import matmul as blas
from dnnbind._backends.cuda.ops.lowerings import solve
from dnnbind._backends.cuda.planning.autotune import Tuner
from dnnbind._backends.cuda.planning.candidate import CudaConv
from dnnbind._backends.cuda.planning.harness import Trials
from dnnbind._backends.cuda.planning.launch_list import Steps
from dnnbind._backends.cuda.planning.select import Planner
from dnnbind._backends.cuda.runtime.allocator import Pool
from dnnbind._backends.cuda.runtime.capture import Captures
from dnnbind._backends.cuda.runtime.external_allocator import Loans
from dnnbind._backends.cuda.runtime.replay import Replayer
from dnnbind._backends.cuda.runtime.streams import CudaMarker, Queues
from dnnbind._core.buffer import Buffer, Queue
from dnnbind._core.capture import Recording, Replay, not_capturable
from dnnbind._core.device import gpu
from dnnbind._core.dtypes import Array
from dnnbind._core.options import Allocator, Policy
from dnnbind._core.problems.base import Problem
from dnnbind._core.problems.conv import ConvProblem
from dnnbind._core.spec import Spec
from dnnbind._core.view import View
from dnnbind.bindings import cuda, cudnn
from dnnbind.bindings._owner import release_deferred, releases_postponed
from dnnbind.bindings.cuda._api import cu
from dnnbind.bindings.cuda._context import primary_context
from dnnbind.bindings.cuda._driver import driver_version, require_gpu
from dnnbind.errors import CudaError, OutOfMemoryError

_CACHED_LAUNCHES = 1024
_MEMSETS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}


class CudaBackend(Backend):
    """cuDNN, cuBLAS and NVRTC are loaded when something first needs them."""

    def __init__(self, index: int) -> None:
        self.device = gpu(index)
        self._context = primary_context(index)
        self._call = self._context.call
        self._loans = Loans(index)
        self._queues = Queues(self._context, self._recording_of, self._loans.settle)
        self._captures = Captures(self._queues, self._allocate_aside)
        self.foreign_graphs = self._captures.watches
        self.default_queue = self._queues.default
        self._pool = Pool(self._context, self.default_queue)
        self._compile = functools.cache(self._context.bound(self._load_kernel))
        cached = functools.lru_cache(_CACHED_LAUNCHES)
        self._copy_kernel = cached(functools.partial(copy_kernel, self._compile))
        self._fill_kernel = cached(functools.partial(fill_kernel, self._compile))
        self._new_steps = functools.partial(Steps, self._compile)
        self._blas = functools.cache(self._context.bound(blas.Library))
        self._card = card = self._context.card
        self._planner = Planner(card, functools.cache(self._open_cudnn), self._new_steps)
        self._planning = threading.Lock()
        self._routes: weakref.WeakValueDictionary[Any, Route] = weakref.WeakValueDictionary()

    def new_queue(self) -> Queue:
        return self._queues.create()

    def adopt_queue(self, handle: int, owner: Any) -> Queue:
        return self._queues.adopt(handle, owner)

    def new_marker(self) -> Marker:
        return CudaMarker(self._context)

    def synchronize(self) -> None:
        self._call(cu.cuCtxSynchronize)
        self._let_go()
        release_deferred()

    def _let_go(self) -> None:
        self._queues.let_go()
        self._captures.let_go()
        self._loans.settle()

    def capture(self, record: Callable[[Queue], object]) -> Replay:
        return self._captures.make(self.new_queue(), record)

    def divert(self, queue: Queue, current: Queue | None) -> Queue:
        if current and current is not queue and current.recording():
            return queue if queue.recording() else current
        joined = self._captures.joined()
        return joined if joined and not queue.recording() else queue

    def _recording_of(self, stream: int) -> Recording:
        return self._captures.of(stream)

    def allocate(self, spec: Spec, queue: Queue, allocator: Allocator | None) -> View:
        if not spec.size:
            return View(Buffer(queue), 0, spec)
        if allocator is None:
            return self._pool.allocate(spec, queue)
        require_gpu()
        self._loans.settle()
        return self._loans.allocate(spec, queue, allocator)

    def _allocate_aside(self, spec: Spec, allocator: Allocator | None) -> View:
        """Return memory for a graph or for tuning, although a capture may be open."""

        def allocate() -> View:
            if allocator is None:
                view = self._pool.allocate(spec, self._side, aside=True)
            else:
                view = self._loans.allocate(spec, self._side, allocator)
            cu.cuStreamSynchronize(self._side.handle)
            return view

        return cast(View, self._context.relaxed(allocate))

    @functools.cached_property
    def _side(self) -> Queue:
        return self.new_queue()

    def memory_info(self) -> MemoryInfo:
        self._let_go()
        return self._pool.info()

    def release_memory(self) -> None:
        self.synchronize()
        self._pool.trim()

    def copy(self, dst: View, src: View, queue: Queue) -> None:
        if dst.spec.same_block(src.spec):
            self._call(cu.cuMemcpyDtoDAsync, dst.ptr, src.ptr, dst.spec.nbytes, queue.handle)
        else:
            kernel = self._copy_kernel(dst.spec, src.spec)
            self._call(kernel, (dst.ptr, src.ptr), queue.handle)

    def fill(self, dst: View, value: Array, queue: Queue) -> None:
        spec = dst.spec
        bits = value.view(f"u{value.itemsize}").item()
        if spec.is_dense and value.itemsize in _MEMSETS:
            memset = getattr(cu, _MEMSETS[value.itemsize])
            self._call(memset, dst.ptr, bits, spec.size, queue.handle)
        else:
            self._call(self._fill_kernel(spec), (dst.ptr,), queue.handle, (bits,))

    def transfer(self, dst: View, src: View, queue: Queue) -> None:
        if queue.recording():
            raise not_capturable("an upload or a download, which waits,")
        self._call(cu.cuMemcpyAsync, dst.ptr, src.ptr, dst.spec.nbytes, queue.handle)
        queue.synchronize()

    def prepare(self, problem: Problem, policy: Policy, allocator: Allocator | None) -> Route:
        # Handles and kernels take memory from the driver, which the pool may be sitting on.
        try:
            return self._prepare(problem, policy, allocator)
        except OutOfMemoryError as error:
            if self._captures.any_open():  # trimming waits
                raise
            try:
                self._pool.trim()
            except CudaError as failure:  # as in a capture that no call has joined yet
                raise error from failure
        return self._prepare(problem, policy, allocator)

    @releases_postponed()
    def _prepare(self, problem: Problem, policy: Policy, allocator: Allocator | None) -> Route:
        if not isinstance(problem, ConvProblem):
            steps = solve(self._new_steps(), problem, policy, self._blas)
            return Replayer(self._context, steps.launch, steps.workspace_bytes)
        with self._planning:
            # Threads that miss the plan cache together, or spell one problem in two ways, share.
            route = self._routes.get((problem, policy))
            if route is None:
                tunes = policy.autotune and not policy.deterministic
                tuner = self._tuner(allocator) if tunes else None
                # Tuning waits for a stream of its own, which does a capture no harm.
                program = self._context.relaxed(self._planner.plan, problem, policy, tuner)
                route = CudaConv(program, policy, self._context)
                self._routes[problem, policy] = route
            return route

    def _tuner(self, allocator: Allocator | None) -> Tuner:
        def trials(problem: ConvProblem, workspace_bytes: int) -> Trials:
            allocate = functools.partial(self._allocate_aside, allocator=allocator)
            return Trials(problem, workspace_bytes, allocate, self._side, self._compile)

        return Tuner(self._platform, trials)

    def _open_cudnn(self) -> Cudnn:
        platform = f"{self._platform}, cuDNN {cudnn.version()}"
        return Cudnn(cudnn.Handle(), Executor().execute, platform)

    @functools.cached_property
    def _platform(self) -> str:
        return f"{self._card}, CUDA {driver_version()}"

    def _load_kernel(self, file: str, name: str) -> cuda.Kernel:
        return cuda.Kernel._compiled(name, *machine_code(file, name, self._card.architecture))
