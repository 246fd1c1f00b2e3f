"""Timing, checking and printing."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import dnnbind as db

Work = Callable[[], object]

FORMATS = {"NHWC": torch.channels_last, "NCHW": torch.contiguous_format}
_CALLS_PER_GRAPH = 20
_TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5}
# Both libraries may use Winograd or FFT engines for a float32 gradient.
_GRADIENT_TOLERANCE = 1e-4


def check(actual: torch.Tensor, exact: torch.Tensor, at_least: float = 0) -> None:
    """Stop unless a result is as close to a float64 one as its dtype, or `at_least`, allows."""
    error = float((actual.double() - exact).abs().max() / exact.abs().max())
    if not error <= max(_TOLERANCE.get(actual.dtype, 0), at_least):
        raise SystemExit(f"wrong result: off by {error:.1e} of the largest value")


def capture(work: Work, calls: int = _CALLS_PER_GRAPH) -> torch.cuda.CUDAGraph:
    """Return a graph of repeated calls, which takes the host out of the timing."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            work()
    return graph


def planned(
    operation: Callable[..., Any], arrays: dict[str, Any], exact: torch.Tensor, **keywords: Any
) -> torch.cuda.CUDAGraph:
    """Return a graph of an operation's plan, having checked what a replay writes."""
    plan = db.plan(operation, **arrays, **keywords)
    out = torch.from_dlpack(plan(**arrays))
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    graph = capture(lambda: plan(**arrays, out=out, workspace=workspace))
    graph.memory = plan, arrays, out, workspace
    out.fill_(torch.nan if out.is_floating_point() else 7)
    graph.replay()
    check(out, exact, _GRADIENT_TOLERANCE if "backward" in operation.__name__ else 0)
    return graph


def pytorch(work: Work, calls: int = _CALLS_PER_GRAPH) -> list[torch.cuda.CUDAGraph]:
    """Return PyTorch's graphs in its default and its benchmark mode, with TF32 off."""
    graphs = []
    for benchmark in (False, True):
        # A thread has its own plan cache, which would otherwise keep the first mode's choice.
        flags = torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=False)
        thread = ThreadPoolExecutor(1)
        with flags:
            graphs.append(thread.submit(capture, work, calls).result())
        graphs[-1].thread = thread
    return graphs


def gpu_microseconds(graphs: Sequence[torch.cuda.CUDAGraph], repeats: int = 7) -> list[float]:
    """Return each graph's median time per call. They take turns, so that drift hits all alike."""
    spans = []
    for _ in range(repeats):
        for graph in graphs:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the GPU busy while the timed launch is queued
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            spans.append(start.elapsed_time(end) * 1e3 / _CALLS_PER_GRAPH)
    return [statistics.median(spans[i :: len(graphs)]) for i in range(len(graphs))]


def queued_microseconds(works: Sequence[Work], calls: int, repeats: int = 9) -> list[float]:
    """Return each one's median time per plain call, between events. A slow host counts too."""
    spans = []
    for _ in range(repeats):
        for work in works:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            work()  # keeps the GPU busy while the first timed call is queued
            start.record()
            for _ in range(calls):
                work()
            end.record()
            end.synchronize()
            spans.append(start.elapsed_time(end) * 1e3 / calls)
    return [statistics.median(spans[i :: len(works)]) for i in range(len(works))]


def best_seconds(works: Sequence[Work], repeats: int, between: Work = lambda: None) -> list[float]:
    """Return each one's best wall time. They take turns; `between` is not timed."""
    return [min(spans) for spans in _wall_times(works, repeats, between)]


def median_seconds(works: Sequence[Work], repeats: int, between: Work) -> list[float]:
    """Like `best_seconds`, for the median."""
    return [statistics.median(spans) for spans in _wall_times(works, repeats, between)]


def _wall_times(works: Sequence[Work], repeats: int, between: Work) -> list[list[float]]:
    spans: list[list[float]] = [[] for _ in works]
    for _ in range(repeats):
        for work, own in zip(works, spans, strict=True):
            between()
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
    return spans


@contextlib.contextmanager
def second_thread() -> Iterator[None]:
    """Keep another Python thread alive, as notebooks and servers do."""
    done = threading.Event()
    thread = threading.Thread(target=done.wait, daemon=True)
    thread.start()
    yield
    done.set()
    thread.join()


def heading(title: str, *columns: str) -> None:
    """Start a table."""
    print(f"\n{title}")
    line("", *columns)


def line(label: str, *cells: float | str) -> None:
    """Print one row of a table."""
    texts = (cell if isinstance(cell, str) else f"{cell:.2f}" for cell in cells)
    print(f"  {label:<34}", *(f"{text:>10}" for text in texts))


def verdict(what: str, ratio: float, target: float) -> None:
    """Print a ratio beside its target."""
    print(f"  {what}: {ratio:.2f}x, target {target}x: {'met' if ratio >= target else 'MISSED'}")
