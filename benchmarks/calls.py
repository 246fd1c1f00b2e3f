"""Host time of small calls."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import dnnbind as db
from benchmarks.measure import Work, check, heading, line, median_seconds, verdict
from dnnbind.integrations.torch import conv2d as differentiable

_CALLS, _RUNS, _THREADS = 400, 15, 8


class _Case(NamedTuple):
    """One call of dnnbind, the peer's, and the result in float64."""

    ours: Work
    theirs: Work
    exact: torch.Tensor


def run() -> None:
    """Time queueing calls, without waiting for the GPU. Each row has a shape of its own."""
    heading("Host time of a 3x3 conv2d, float16 NHWC (µs)", "dnnbind", "PyTorch", "ratio")
    small = _time("64 x 14 x 14", _conv(14)), _time("8 x 8 x 8", _conv(8, channels=8))
    _time("on a stream", _conv(15, stream=db.Stream()))
    _time("torch tensors", _conv(16, foreign=True))
    with ThreadPoolExecutor(_THREADS) as threads:
        threaded = _time(f"from {_THREADS} threads at once", _conv(17), threads)
    layer = _time("integrations.torch.conv2d", _conv(18, foreign=True, function=differentiable))
    recorded = _time("the same, with autograd", _recorded(19))
    verdict("Tensors", min(small), 1.3)
    verdict(f"{_THREADS} threads", threaded, 0.8)
    verdict("integrations.torch.conv2d", layer, 0.5)
    verdict("the same, with autograd", recorded, 0.5)

    heading("Host time of its plan, with out (µs)", "dnnbind", "PyTorch", "ratio")
    own = _time("64 x 13 x 13", _plan(13)), _time("8 x 9 x 9", _plan(9, channels=8))
    foreign = _time("torch tensors", _plan(12, foreign=True))
    with torch.cuda.stream(torch.cuda.Stream()):
        _time("torch tensors on a stream", _plan(11, foreign=True))
    _time("as a captured graph", _graph(10))
    verdict("Tensors", min(own), 1.4)
    verdict("PyTorch's tensors", foreign, 1.1)

    heading("Host time of other calls (µs)", "dnnbind", "peer", "ratio")
    ratios = {
        "add": (_time("add", _add(14)), 1.1),
        "max_pool": (_time("max_pool", _max_pool(14)), 1.1),
        "add on CuPy's arrays": (_time("add on CuPy's arrays, beside CuPy", _cupy_add(15)), 0.4),
    }
    _time("matmul", _matmul(64))
    for name, (ratio, target) in ratios.items():
        verdict(name, ratio, target)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda").to(torch.float16, memory_format=torch.channels_last)


def _operands(foreign: bool, *tensors: torch.Tensor) -> list[Any]:
    return [each if foreign else db.asarray(each, copy=True) for each in tensors]


def _layer(size: int, channels: int, bind: Callable[[torch.Tensor, torch.Tensor], Work]) -> _Case:
    x, w = _random(1, channels, size, size), _random(channels, channels, 3, 3)
    exact = functional.conv2d(x.double(), w.double(), padding=1)
    return _Case(bind(x, w), lambda: functional.conv2d(x, w, padding=1), exact)


def _conv(
    size: int,
    channels: int = 64,
    foreign: bool = False,
    stream: Any = None,
    function: Callable[..., Any] = db.conv2d,
) -> _Case:
    """Plain calls, whose results are allocated and dropped."""

    def bind(x: Any, w: Any) -> Work:
        x, w = _operands(foreign, x, w)
        if stream:
            return lambda: function(x, w, padding=1, stream=stream)
        return lambda: function(x, w, padding=1)

    return _layer(size, channels, bind)


def _recorded(size: int) -> _Case:
    def bind(x: torch.Tensor, w: torch.Tensor) -> Work:
        w.requires_grad_()
        return lambda: differentiable(x, w, padding=1)

    return _layer(size, 64, bind)


def _plan(size: int, channels: int = 64, foreign: bool = False) -> _Case:
    def bind(x: Any, w: Any) -> Work:
        x, w, out = _operands(foreign, x, w, torch.empty_like(x))
        plan = db.plan(db.conv2d, x, w, padding=1)
        return lambda: plan(x, w, out=out)

    return _layer(size, channels, bind)


def _graph(size: int) -> _Case:
    return _layer(size, 64, lambda x, w: db.capture(lambda x, w: db.conv2d(x, w, padding=1), x, w))


def _add(size: int) -> _Case:
    a, b = _random(1, 64, size, size), _random(1, 64, size, size)
    x, y = _operands(False, a, b)
    return _Case(lambda: db.add(x, y), lambda: torch.add(a, b), a.double() + b)


def _cupy_add(size: int) -> _Case:
    import cupy  # noqa: PLC0415 - only this row needs it

    a, b = _random(1, 64, size, size).contiguous(), _random(1, 64, size, size).contiguous()
    x, y = cupy.from_dlpack(a).copy(), cupy.from_dlpack(b).copy()
    return _Case(lambda: db.add(x, y), lambda: cupy.add(x, y), a.double() + b)


def _max_pool(size: int) -> _Case:
    (x,) = _operands(False, a := _random(1, 64, size, size))
    exact = functional.max_pool2d(a.double(), 2)
    return _Case(lambda: db.max_pool(x, 2), lambda: functional.max_pool2d(a, 2), exact)


def _matmul(size: int) -> _Case:
    a, b = torch.randn(2, size, size, device="cuda").half()
    x, y = _operands(False, a, b)
    return _Case(lambda: db.matmul(x, y), lambda: torch.matmul(a, b), a.double() @ b.double())


def _time(name: str, case: _Case, threads: ThreadPoolExecutor | None = None) -> float:
    for _ in range(3):
        case.ours()
        case.theirs()
    works = [_repeated(call, threads) for call in (case.ours, case.theirs)]
    seconds = median_seconds(works, _RUNS, between=torch.cuda.synchronize)
    result = case.ours()
    check(result.detach() if torch.is_tensor(result) else torch.from_dlpack(result), case.exact)
    calls = _CALLS * (_THREADS if threads else 1)
    line(name, *(each * 1e6 / calls for each in seconds), seconds[1] / seconds[0])
    return seconds[1] / seconds[0]


def _repeated(work: Work, threads: ThreadPoolExecutor | None) -> Work:
    def calls(_: int = 0) -> None:
        for _ in range(_CALLS):
            work()

    return (lambda: list(threads.map(calls, range(_THREADS)))) if threads else calls
