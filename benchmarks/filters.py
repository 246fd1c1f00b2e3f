"""`dnnbind.ndimage` beside CuPy's, and `filter2d` with large kernels."""

import functools
import statistics
from typing import Any

import numpy as np
import torch

import dnnbind as db
from benchmarks.measure import heading, line, queued_microseconds, verdict

IMAGE, VOLUME, PHOTO = (4096, 4096), (256, 256, 256), (2160, 3840, 3)
SLICES = {"axes": (1, 2)}
#: A label, a function's name, the array's shape and dtype, and the arguments.
Case = tuple[str, str, tuple[int, ...], str, dict[str, Any]]

TARGETED: list[Case] = [
    *(
        (f"sigma {sigma}, {label}", "gaussian_filter", shape, "float32", {"sigma": sigma} | axes)
        for label, shape, axes in (
            ("image", IMAGE, {}),
            ("volume", VOLUME, {}),
            ("slices", VOLUME, SLICES),
        )
        for sigma in (2, 5)
    ),
    ("sobel, image", "sobel", IMAGE, "float32", {}),
    ("sobel, volume", "sobel", VOLUME, "float32", {}),
]
OTHERS: list[Case] = [
    ("sigma 1, volume", "gaussian_filter", VOLUME, "float32", {"sigma": 1}),
    ("sigma 20, image", "gaussian_filter", IMAGE, "float32", {"sigma": 20}),
    ("sigma 2, 4001x4099", "gaussian_filter", (4001, 4099), "float32", {"sigma": 2}),
    ("sigma 2, 512x512", "gaussian_filter", (512, 512), "float32", {"sigma": 2}),
    ("sigma 2, signal", "gaussian_filter", (1 << 24,), "float32", {"sigma": 2}),
    ("sigma 2, image, float64", "gaussian_filter", IMAGE, "float64", {"sigma": 2}),
    ("sigma 2, image, uint16", "gaussian_filter", IMAGE, "uint16", {"sigma": 2}),
    ("sigma 2, 4K RGB, uint8", "gaussian_filter", PHOTO, "uint8", {"sigma": (2, 2, 0)}),
    ("gaussian_laplace 2, image", "gaussian_laplace", IMAGE, "float32", {"sigma": 2}),
    ("laplace, image", "laplace", IMAGE, "float32", {}),
    ("laplace, volume", "laplace", VOLUME, "float32", {}),
    ("uniform 15, image", "uniform_filter", IMAGE, "float32", {"size": 15}),
    ("correlate1d 9, image", "correlate1d", IMAGE, "float32", {"weights": (9,), "axis": 0}),
    ("correlate 5x5, image", "correlate", IMAGE, "float32", {"weights": (5, 5)}),
    ("correlate 3x3x3, volume", "correlate", VOLUME, "float32", {"weights": (3, 3, 3)}),
]
_CALLS, _REPEATS = 10, 5


def run() -> None:
    """Time plain calls on CuPy's arrays, which allocate their results."""
    heading("ndimage (µs)", "dnnbind", "cupyx", "a copy", "ratio")
    ratios = [_compare(*case) for case in TARGETED]
    verdict("mean", statistics.geometric_mean(ratios), 8)
    verdict("worst", min(ratios), 2)
    for case in OTHERS:
        _compare(*case)
    _large_kernels()


def _compare(
    label: str, name: str, shape: tuple[int, ...], dtype: str, keywords: dict[str, Any]
) -> float:
    import cupy  # noqa: PLC0415
    from cupyx.scipy import ndimage  # noqa: PLC0415

    x = cupy.from_dlpack((torch.rand(shape, device="cuda") * 255).to(getattr(torch, dtype)))
    if "weights" in keywords:
        weights = torch.rand(keywords["weights"], device="cuda")
        keywords = keywords | {"weights": cupy.from_dlpack(weights)}
    works = [functools.partial(getattr(m, name), x, **keywords) for m in (db.ndimage, ndimage)]
    ours, theirs = (torch.from_dlpack(work()).double() for work in works)
    # CuPy cuts off an integer's fraction after each pass.
    slack = x.ndim if "int" in dtype else 2e-6 * max(float(theirs.abs().max()), 255)
    if not (ours - theirs).abs().max() <= slack:
        raise SystemExit(f"wrong result: {label}")
    own, peer, copy = queued_microseconds([*works, torch.from_dlpack(x).clone], _CALLS, _REPEATS)
    line(label, own, peer, copy, peer / own)
    return peer / own


def _large_kernels() -> None:
    heading("filter2d on the image (µs)", "separable", "any other")
    rng = np.random.default_rng(0)
    image = db.asarray(rng.random(IMAGE, "float32"))
    for taps in 9, 15, 31:
        kernels = np.outer(*rng.random((2, taps))), rng.random((taps, taps))
        works = [functools.partial(db.filter2d, image, db.asarray(kernel)) for kernel in kernels]
        for work, kernel in zip(works, kernels, strict=True):
            exact = (image[:taps, :taps].numpy() * kernel).sum()
            np.testing.assert_allclose(work()[taps // 2, taps // 2].item(), exact, rtol=2e-6)
        line(f"{taps}x{taps}", *queued_microseconds(works, _CALLS, _REPEATS))
