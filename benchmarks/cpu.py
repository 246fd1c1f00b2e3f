"""The NumPy back end, beside SciPy, PyTorch and OpenCV on the CPU."""

import functools
import tracemalloc

import cv2
import numpy as np
import torch
from scipy import ndimage

import dnnbind as db
from benchmarks.measure import Work, best_seconds, check, heading, line, verdict

_DTYPES = "uint8", "float32", "float64"


def run() -> None:
    """Time an image filter and a layer, and measure their peak memory."""
    heading("On the CPU, float32 (ms)", "dnnbind", "peer", "ratio", "peak MiB", "data MiB")
    with db.options(device="cpu"):
        ratios = _laplacian(), _layer("NHWC"), _layer("NCHW")
        _filter()
        filters = _beside_scipy()
    verdict("Laplacian, against scipy.ndimage", ratios[0], 1)
    verdict("the slowest filter, against scipy.ndimage", min(filters), 0.67)
    verdict("3x3 layer, against PyTorch", min(ratios[1:]), 0.3)


def _laplacian() -> float:
    pixels = np.random.default_rng(0).integers(256, size=(1080, 1920, 3)).astype("float32")
    x, w = db.Tensor.from_nhwc(pixels[None]), db.laplacian_filter()
    taps = w.numpy()[0, 0]

    def theirs() -> np.ndarray:
        # SciPy may use what conv2d cannot know: that the three outputs are equal.
        return sum(ndimage.correlate(pixels[..., c], taps, mode="constant") for c in range(3))

    return _compare("Laplacian 1080p", x, w, theirs, torch.from_numpy(theirs()).double())


def _filter() -> None:
    pixels = np.random.default_rng(0).integers(256, size=(1080, 1920, 3), dtype="uint8")
    taps = np.float32([[0, -1, 0], [-1, 5, -1], [0, -1, 0]])
    works = lambda: db.filter2d(pixels, taps).numpy(), lambda: cv2.filter2D(pixels, -1, taps)
    np.testing.assert_array_equal(*(work() for work in works))
    ours, theirs = best_seconds(works, 15)
    line("filter2d 1080p, uint8", ours * 1e3, theirs * 1e3, theirs / ours)


def _beside_scipy() -> list[float]:
    heading("Filters on the CPU, as fast as SciPy by", *_DTYPES)
    rng, ratios = np.random.default_rng(0), []
    bell = np.exp(-0.5 * np.linspace(-3, 3, 15) ** 2)
    small, large = rng.random((3, 3)) / 4, rng.random((9, 9)) / 40
    image, volume = (1080, 1920), (128, 128, 128)
    cases = [
        ("gaussian_filter", "sigma 2", image, [2]),
        ("gaussian_filter", "sigma 10", image, [10]),
        ("gaussian_filter", "sigma 2", (256, 256), [2]),
        ("gaussian_filter", "sigma 5", volume, [5]),
        ("gaussian_laplace", "sigma 2", volume, [2]),
        ("uniform_filter", "5", image, [5]),
        ("uniform_filter", "63", image, [63]),
        ("sobel", "", image, []),
        ("laplace", "", volume, []),
        ("correlate", "3x3x3", volume, [rng.random((3, 3, 3)) / 14]),
        ("filter2d", "3x3", (*image, 3), [small]),
        ("filter2d", "9x9", image, [large]),
        ("filter2d", "15x15, separable", image, [np.outer(bell, bell) / bell.sum() ** 2]),
    ]
    for name, label, shape, arguments in cases:
        ours, theirs = db.filter2d, functools.partial(ndimage.correlate, mode="mirror", axes=(0, 1))
        if name != "filter2d":
            ours, theirs = getattr(db.ndimage, name), getattr(ndimage, name)
        pixels = rng.integers(256, size=shape)
        exact, row = theirs(pixels.astype("float64"), *arguments), []
        for dtype in _DTYPES:
            works = [functools.partial(f, pixels.astype(dtype), *arguments) for f in (ours, theirs)]
            wanted, atol = (exact.clip(0, 255), 0.501) if dtype == "uint8" else (exact, 1e-3)
            np.testing.assert_allclose(works[0](), wanted, atol=atol)
            own, peer = best_seconds(works, 5)
            row.append(peer / own)
        line(f"{name} {label} {shape}".replace(", ", ","), *row)
        ratios += row
    return ratios


def _layer(layout: str) -> float:
    order = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    x, w = (torch.randn(s).to(memory_format=order) for s in ((8, 64, 56, 56), (64, 64, 3, 3)))
    exact = torch.conv2d(x.double(), w.double(), padding=1)
    operands = db.asarray(x), db.asarray(w)
    return _compare(f"3x3 layer {layout}", *operands, lambda: torch.conv2d(x, w, padding=1), exact)


def _compare(name: str, x: db.Tensor, w: db.Tensor, peer: Work, exact: torch.Tensor) -> float:
    tracemalloc.start()
    y = db.conv2d(x, w, padding=1)
    peak = tracemalloc.get_traced_memory()[1] + x.nbytes + w.nbytes
    tracemalloc.stop()
    check(torch.from_dlpack(y), exact)
    # One after the other: each library's idle threads spin for a while, and would slow the other.
    (ours,) = best_seconds([lambda: db.conv2d(x, w, padding=1)], 15)
    (theirs,) = best_seconds([peer], 30)
    sizes = peak / 2**20, (x.nbytes + w.nbytes + y.nbytes) / 2**20
    line(name, ours * 1e3, theirs * 1e3, theirs / ours, *sizes)
    return theirs / ours
