"""The peer: `torch.compile` with Inductor and frozen weights, replayed as a CUDA graph."""

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable
from multiprocessing.synchronize import Lock
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.measure import capture, queued_microseconds
from benchmarks.networks.modules import check_result, images, reference, seeded_module
from benchmarks.networks.plain import NETWORKS
from benchmarks.networks.workers import CALLS, CASES, Case, in_turns

# Inductor compiles kernels for only a part of its time, so the cores can be oversubscribed.
_THREADS_PER_CORE = 2


class Peer(NamedTuple):
    """What was measured for Inductor."""

    microseconds: float
    #: From weights on the GPU to the first result, with empty caches.
    compile_seconds: float


@functools.cache
def time_peers() -> dict[Case, Peer]:
    """Compile the cases in parallel processes, and time one at a time. The suites share this."""
    threads = max(_THREADS_PER_CORE * len(os.sched_getaffinity(0)) // len(CASES), 1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return in_turns(functools.partial(_prepare, Path(folder), threads), CASES)


def _prepare(folder: Path, threads: int, name: str, batch: int, gpu: Lock) -> Callable[[], Peer]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / f"{name}-{batch}")
    os.environ["TRITON_CACHE_DIR"] = str(folder / f"{name}-{batch}" / "triton")
    from torch._inductor import config  # noqa: PLC0415 - the other suites start sooner without it

    config.freezing, config.compile_threads = True, threads
    size = NETWORKS[name].size
    module, x = seeded_module(name, "cuda", "float16", size), images(batch, size, "cuda", "float16")
    expected = reference(module, x)
    torch.cuda.empty_cache()
    torch.backends.cudnn.benchmark = True
    compiled, seconds = _compile(module, x, gpu)

    def measure() -> Peer:
        results = []
        graph = capture(lambda: results.append(compiled(x)), calls=1)
        (microseconds,) = queued_microseconds([graph.replay], CALLS)
        check_result(results[-1], expected)
        return Peer(microseconds, seconds)

    return measure


def _compile(module: torch.nn.Module, x: torch.Tensor, gpu: Lock) -> tuple[Any, float]:
    """Return the compiled module, and the seconds to its first result, less the wait for `gpu`.

    The first run holds the lock, because Triton and cuDNN then choose their kernels by timing.
    """
    waits = []

    def inductor_then_lock(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        function = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        if not waits:  # Dynamo may restart, and the lock is not reentrant
            asked = time.perf_counter()
            first_run.enter_context(gpu)
            waits.append(time.perf_counter() - asked)
        return function

    torch.cuda.synchronize()
    with contextlib.ExitStack() as first_run:
        start = time.perf_counter()
        compiled = torch.compile(module, backend=inductor_then_lock, dynamic=False, fullgraph=True)
        compiled(x)
        torch.cuda.synchronize()
        return compiled, time.perf_counter() - start - sum(waits)
