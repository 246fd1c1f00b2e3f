"""`resize`, `adaptive_avg_pool` and the gradient, on float16, beside PyTorch."""

import functools
import statistics
from collections.abc import Iterator

import torch
from torch.nn import functional

import dnnbind as db
from benchmarks.cases import Case, normal, table
from benchmarks.measure import FORMATS, verdict

aten = torch.ops.aten
#: The shape, the new side and the mode. The first two have targets.
_PROBLEMS = (
    ((2, 128, 256, 256), 512, "linear"),
    ((2, 128, 256, 256), 512, "nearest"),
    ((8, 256, 20, 20), 40, "nearest"),
    ((8, 21, 65, 65), 513, "linear"),
    ((16, 64, 224, 224), 100, "linear"),
    ((4, 32, 200, 200), 300, "cubic"),
    ((32, 512, 28, 28), 6, "area"),
)
_THEIR_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def run() -> None:
    """Time the forward passes, then the gradients."""
    cases = list(forward_cases())
    times = table("Resizing", cases)
    for case, each in zip(cases[:4], times, strict=False):
        verdict(f"{case.label}, against a copy", each.share_of_copy, 0.75)
    for case, each in zip(cases[-2:], times[-2:], strict=True):
        verdict(case.label, each.speedup, 15)
    speedups = [each.speedup for each in table("Its gradient", gradient_cases())]
    verdict("geometric mean", statistics.geometric_mean(speedups), 1.2)
    verdict("the worst", min(speedups), 0.9)


def forward_cases() -> Iterator[Case]:
    """Yield each problem in both layouts, and last the photos, which PyTorch must convert."""
    for shape, side, mode in _PROBLEMS:
        for layout in FORMATS:
            yield Case(
                _label(shape, side, mode, layout),
                lambda shape=shape, layout=layout: [normal(shape, layout)],
                functools.partial(db.resize, size=side, mode=mode),
                functools.partial(
                    functional.interpolate, size=side, mode=_THEIR_MODES.get(mode, mode)
                ),
            )
    for layout, memory_format in FORMATS.items():
        photos = functools.partial(torch.randint, 256, (8, 3, 2160, 3840), dtype=torch.uint8)
        yield Case(
            f"8 4K photos, antialiased {layout}",
            lambda f=memory_format, p=photos: [p(device="cuda").contiguous(memory_format=f)],
            lambda x: db.resize(x, 224, antialias=True, dtype="float16"),
            lambda x: functional.interpolate(
                x.half() if x.dtype == torch.uint8 else x, 224, mode="bilinear", antialias=True
            ),
        )


def gradient_cases() -> Iterator[Case]:
    """Yield each problem's gradient in both layouts."""
    for shape, side, mode in _PROBLEMS:
        for layout in FORMATS:
            yield Case(
                _label(shape, side, mode, layout),
                lambda dy=(*shape[:2], side, side), layout=layout: [normal(dy, layout)],
                functools.partial(db.resize_backward, x_shape=shape, mode=mode),
                functools.partial(_their_gradient, mode),
                lambda dy, shape=shape, layout=layout: [normal(shape, layout, dy.dtype)],
            )


def _their_gradient(mode: str, dy: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if mode == "area":
        return aten._adaptive_avg_pool2d_backward(dy, x)
    backward = getattr(aten, f"upsample_{_THEIR_MODES.get(mode, mode)}2d_backward")
    return backward(dy, dy.shape[2:], x.shape, *[False] * (mode != "nearest"))


def _label(shape: tuple[int, ...], side: int, mode: str, layout: str) -> str:
    return f"{mode} {'x'.join(map(str, shape[:3]))}² to {side}² {layout}"
