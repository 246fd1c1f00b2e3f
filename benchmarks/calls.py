"""Host time of one small convolution."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import dnnbind as db
from benchmarks.measure import Work, best_seconds, check, heading, line, second_thread, verdict
from dnnbind.integrations.torch import conv2d as differentiable

_CALLS, _THREADS = 400, 8

#: Takes PyTorch's x and w, and returns a function that makes one call.
Case = Callable[[torch.Tensor, torch.Tensor], Work]


def run() -> None:
    """Time queueing calls, without waiting for the GPU."""
    heading("Host time of a 3x3 call, float16 NHWC (µs)", "dnnbind", "PyTorch", "ratio")
    ratios = _time("64 x 14 x 14", _call(), 14), _time("8 x 8 x 8", _call(), 8, channels=8)
    _time("on a stream", _call(stream=db.Stream()), 15)
    _time("torch tensors", _call(foreign=True), 16)
    with second_thread():
        _time("beside a thread", _call(), 17)
    with ThreadPoolExecutor(_THREADS) as threads:
        _time(f"from {_THREADS} threads at once", _call(), 22, threads=threads)
    _time("integrations.torch.conv2d", _differentiable, 18)
    verdict("small Tensors", min(ratios), 1.4)

    heading("Host time of its plan, with out (µs)", "dnnbind", "PyTorch", "ratio")
    own = _time("64 x 14 x 14", _plan(), 14), _time("8 x 8 x 8", _plan(), 8, channels=8)
    foreign = _time("torch tensors", _plan(foreign=True), 16)
    with torch.cuda.stream(torch.cuda.Stream()):
        _time("torch tensors on a stream", _plan(foreign=True), 19)
    with second_thread():
        _time("beside a thread", _plan(), 20)
        _time("torch tensors beside a thread", _plan(foreign=True), 21)
    _time("as a captured graph", _graph, 14)
    verdict("Tensors", min(own), 1.7)
    verdict("PyTorch's tensors", foreign, 1.2)


def _operands(foreign: bool, *tensors: torch.Tensor) -> list[Any]:
    return [each if foreign else db.asarray(each, copy=True) for each in tensors]


def _call(stream: Any = None, foreign: bool = False) -> Case:
    """Plain calls, whose results are allocated and dropped."""

    def prepare(x: Any, w: Any) -> Work:
        x, w = _operands(foreign, x, w)
        return lambda: db.conv2d(x, w, padding=1, stream=stream)

    return prepare


def _plan(foreign: bool = False) -> Case:
    def prepare(x: Any, w: Any) -> Work:
        x, w, out = _operands(foreign, x, w, torch.empty_like(x))
        plan = db.plan(db.conv2d, x, w, padding=1)
        return lambda: plan(x, w, out=out)

    return prepare


def _graph(x: torch.Tensor, w: torch.Tensor) -> Work:
    return db.capture(lambda x, w: db.conv2d(x, w, padding=1), x, w)


def _differentiable(x: torch.Tensor, w: torch.Tensor) -> Work:
    return lambda: differentiable(x, w, padding=1)


def _time(
    name: str, case: Case, size: int, channels: int = 64, threads: ThreadPoolExecutor | None = None
) -> float:
    x, w = (
        torch.randn(shape, device="cuda").to(torch.float16, memory_format=torch.channels_last)
        for shape in ((1, channels, size, size), (channels, channels, 3, 3))
    )
    ours = case(x, w)
    calls = ours, lambda: torch.nn.functional.conv2d(x, w, padding=1)
    works = [_shared_out(call, threads) if threads else _repeated(call) for call in calls]
    seconds = best_seconds(works, 40, between=torch.cuda.synchronize)
    check(torch.from_dlpack(ours()), torch.conv2d(x.double(), w.double(), padding=1))
    line(name, *(each * 1e6 / _CALLS for each in seconds), seconds[1] / seconds[0])
    return seconds[1] / seconds[0]


def _repeated(work: Work, times: int = _CALLS) -> Work:
    def calls() -> None:
        for _ in range(times):
            work()

    return calls


def _shared_out(work: Work, threads: ThreadPoolExecutor) -> Work:
    share = _repeated(work, _CALLS // _THREADS)
    return lambda: list(threads.map(lambda _: share(), range(_THREADS)))
