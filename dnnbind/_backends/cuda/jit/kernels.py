"""One GPU's loaded kernels, and compiling many at once."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from dnnbind._backends.cuda.jit.compile import cached_machine_code, machine_code, own_architecture
from dnnbind.bindings.cuda import Kernel
from dnnbind.bindings.cuda._context import Context
from dnnbind.bindings.cuda._kernel import require_compiler

_T = TypeVar("_T")
#: The arguments of `machine_code`: file, name, generated source and architecture.
_Source = tuple[str, str, str, str]
#: A cubin and a mangled name.
_Code = tuple[bytes, bytes]

# A compilation takes a few hundred megabytes.
_MAX_THREADS = 16

#: Inside `compiling_in_parallel`, the compilations that it has started.
_started: contextvars.ContextVar[dict[_Source, Future[_Code]] | None]
_started = contextvars.ContextVar("compilations", default=None)


class _NotCompiledError(Exception):
    """Interrupts a planning that needs a kernel which is still to be compiled."""

    def __init__(self, source: _Source) -> None:
        self.source = source


class Kernels:
    """The `Compiler` of a GPU. A kernel stays loaded for good."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._loaded: dict[tuple[str, str, str], Kernel] = {}
        #: The handles of the loaded kernels.
        self.functions: set[int] = set()

    def __call__(self, file: str, name: str, generated: str = "") -> Kernel:
        if kernel := self._loaded.get(key := (file, name, generated)):
            return kernel
        require_compiler(properties := self._context.properties)
        code = _code((*key, own_architecture(file) or properties.architecture))
        kernel = self._loaded.setdefault(key, self._context.call(Kernel._compiled, name, *code))
        self.functions.add(int(kernel._function))
        return kernel


def compiling_in_parallel(
    plannings: Sequence[Callable[[], _T]], advance: Callable[[], None]
) -> list[_T]:
    """Call each function on this thread, while other threads compile the kernels that they need.

    A function that needs a new kernel is abandoned, and called again once that is compiled.
    `advance` is called for each that has returned.
    """
    started: dict[_Source, Future[_Code]] = {}
    context = contextvars.copy_context()
    context.run(_started.set, started)
    results: dict[int, _T] = {}
    waiting: dict[int, Future[_Code]] = {}
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "dnnbind-nvrtc")
    try:
        ready: Sequence[int] = range(len(plannings))
        while ready:
            for i in ready:
                try:
                    results[i] = context.run(plannings[i])
                    waiting.pop(i, None)
                    advance()
                except _NotCompiledError as missing:
                    if missing.source not in started:
                        started[missing.source] = pool.submit(machine_code, *missing.source)
                    waiting[i] = started[missing.source]
            done = wait(waiting.values(), return_when=FIRST_COMPLETED).done
            ready = [i for i, future in waiting.items() if future in done]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [results[i] for i in range(len(plannings))]


def _code(source: _Source) -> _Code:
    if (started := _started.get()) is None:
        return machine_code(*source)
    future = started.get(source)
    if code := (future.done() and future.result()) if future else cached_machine_code(*source):
        return code
    raise _NotCompiledError(source)
