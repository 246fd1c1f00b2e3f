"""Host time of one small convolution, with its result allocated and dropped."""

import threading
from typing import Any

import torch

import dnnbind as db
from benchmarks.measure import best_seconds, check, heading, line, verdict

_CALLS = 400


def run() -> None:
    """Time queueing calls, without waiting for the GPU."""
    heading("Host time of a 3x3 call, float16 NHWC (µs)", "dnnbind", "PyTorch", "ratio")
    ratios = _time("64 x 14 x 14", 64, 14), _time("8 x 8 x 8", 8, 8)
    _time("on a stream", 64, 15, stream=db.Stream())
    _time("torch tensors", 64, 16, foreign=True)
    # Calls are not replayed as graphs beside another thread, even an idle one.
    done = threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    _time("beside a thread", 64, 17)
    done.set()
    verdict("small Tensors", min(ratios), 1.4)


def _time(name: str, channels: int, size: int, stream: Any = None, foreign: bool = False) -> float:
    x, w = (
        torch.randn(shape, device="cuda").to(torch.float16, memory_format=torch.channels_last)
        for shape in ((1, channels, size, size), (channels, channels, 3, 3))
    )
    our_x, our_w = (t if foreign else db.asarray(t, copy=True) for t in (x, w))

    def ours() -> None:
        for _ in range(_CALLS):
            db.conv2d(our_x, our_w, padding=1, stream=stream)

    def theirs() -> None:
        for _ in range(_CALLS):
            torch.nn.functional.conv2d(x, w, padding=1)

    seconds = best_seconds([ours, theirs], 40, between=torch.cuda.synchronize)
    result = torch.from_dlpack(db.conv2d(our_x, our_w, padding=1, stream=stream))
    check(result, torch.conv2d(x.double(), w.double(), padding=1))
    line(name, *(each * 1e6 / _CALLS for each in seconds), seconds[1] / seconds[0])
    return seconds[1] / seconds[0]
