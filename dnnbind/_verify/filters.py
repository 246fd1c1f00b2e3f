"""Random calls of `filter2d` and of `ndimage`."""

from __future__ import annotations

from typing import Any

import numpy as np

import dnnbind as db
from dnnbind._core.problems.filter import BORDERS
from dnnbind._verify.calls import Call, Rng, pick, random_array, random_start

# From 2^20 elements on, a filter gets kernels that are compiled for its length.
_SHAPES = ((3000,), (70, 90), (60, 50, 3), (9, 20, 40), (1030, 1021), (101, 100, 104))


def random_filter(rng: Rng) -> Call:
    """Return a call of `filter2d` that filters each channel."""
    shape = (*rng.integers(9, 200, 2), rng.integers(1, 5))
    image = rng.integers(256, size=shape).astype(pick(rng, "uint8", "int16", "float32", "float64"))
    separable = np.outer(*(random_array(rng, taps) for taps in rng.integers(8, 20, 2)))
    kernel = pick(rng, random_array(rng, rng.integers(1, 8, 2)), separable)
    arrays = {"image": image, "kernel": kernel}
    keywords = {"border": pick(rng, *BORDERS), "value": pick(rng, 0, 99.5), "dtype": "float32"}
    start = random_start(rng, shape, "float32")
    return Call(db.filter2d, arrays, keywords, start, 255 * float(abs(kernel).sum()))


def random_ndimage(rng: Rng, dtype: str) -> Call:
    """Return a call of one of SciPy's filters."""
    name, shape = pick(rng, *db.ndimage.__all__), pick(rng, *_SHAPES)
    arrays = {"input": random_array(rng, shape, dtype)}
    keywords: dict[str, Any] = {"cval": pick(rng, 0, 1.5)}
    keywords["mode"] = pick(rng, "reflect", "constant", "nearest", "mirror", "wrap")
    if name.endswith("1d") or name in ("sobel", "prewitt"):
        keywords["axis"] = int(rng.integers(len(shape)))
    if name.startswith(("correlate", "convolve")):
        arrays["weights"] = random_array(rng, rng.integers(1, 6, 1 if "1d" in name else len(shape)))
    elif name.startswith("gaussian"):
        keywords["sigma"] = pick(rng, 0.6, 1, 2.5, 7)
    elif name.startswith("uniform"):
        keywords["size"] = pick(rng, 2, 5, 12)
    return Call(getattr(db.ndimage, name), arrays, keywords)
