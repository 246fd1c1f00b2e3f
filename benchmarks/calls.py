"""Host time of one small convolution, with its result allocated and dropped."""

import torch

import dnnbind as db
from benchmarks.measure import best_seconds, check, heading, line, verdict

_CALLS = 400
SHAPES = {
    "64 x 14 x 14": ((1, 64, 14, 14), (64, 64, 3, 3)),
    "8 x 8 x 8": ((1, 8, 8, 8), (8, 8, 3, 3)),
}


def run() -> None:
    """Time queueing calls, without waiting for the GPU."""
    heading("Host time of a call, float16 NHWC (µs)", "dnnbind", "PyTorch", "ratio")
    verdict("worst shape", min(_time(name, *shapes) for name, shapes in SHAPES.items()), 1.4)


def _time(name: str, *shapes: tuple[int, ...]) -> float:
    x, w = (
        torch.randn(shape, device="cuda").to(torch.float16, memory_format=torch.channels_last)
        for shape in shapes
    )
    our_x, our_w = db.asarray(x, copy=True), db.asarray(w, copy=True)
    result = torch.from_dlpack(db.conv2d(our_x, our_w, padding=1))
    check(result, torch.conv2d(x.double(), w.double(), padding=1))

    def ours() -> None:
        for _ in range(_CALLS):
            db.conv2d(our_x, our_w, padding=1)

    def theirs() -> None:
        for _ in range(_CALLS):
            torch.nn.functional.conv2d(x, w, padding=1)

    seconds = best_seconds([ours, theirs], 30, between=torch.cuda.synchronize)
    line(name, *(each * 1e6 / _CALLS for each in seconds), seconds[1] / seconds[0])
    return seconds[1] / seconds[0]
