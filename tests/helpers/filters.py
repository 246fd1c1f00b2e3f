"""Random calls of `ndimage`, and SciPy's results for them."""

import numpy as np
from scipy import ndimage

from tests.helpers.support import FLOATS, TOLERANCE, as_float64

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")


def random_arguments(rng, name, rank, longest):
    """Return the keywords of a filter that has up to `longest` taps along an axis."""
    keywords, count = {"cval": float(rng.choice([0, 0, 2.5, -7]))}, 1

    def some(draw):
        """Return one value for all axes, or a list."""
        is_single = name.endswith("1d") or rng.random() < 0.5
        return draw() if is_single else [draw() for _ in range(count)]

    def origins(sizes):
        return [int(rng.integers(-(n // 2), (n + 1) // 2)) for n in sizes]

    if name.endswith("1d") or name in ("sobel", "prewitt"):
        keywords["axis"] = int(rng.integers(-rank, rank))
    if not name.endswith("1d"):
        count = rank
        if "axis" not in keywords and rng.random() < 0.5:
            count = int(rng.integers(1, rank + 1))
            axes = rng.permutation(rank)[:count] - rank * rng.integers(2, size=count)
            keywords["axes"] = tuple(axes.tolist())
    keywords["mode"] = some(lambda: str(rng.choice(MODES)))

    if name.startswith("co"):
        sizes = rng.integers(1, max(min(longest, 400 ** (1 / count)), 2) + 1, count)
        keywords["weights"] = rng.normal(size=sizes) * (rng.random(sizes) < 0.8)
        keywords["mode"] = str(rng.choice(MODES))
        if "axes" in keywords:
            keywords["axes"] = tuple(sorted(keywords["axes"], key=lambda axis: axis % rank))
        keywords["origin"] = origins(sizes)[0] if name.endswith("1d") else origins(sizes)
    elif name.startswith("uniform"):
        keywords["size"] = size = some(lambda: int(rng.integers(1, longest + 1)))
        keywords["origin"] = origins(size) if isinstance(size, list) else origins([size])[0]
    elif name.startswith("gaussian"):
        keywords["truncate"] = truncate = float(rng.choice([4, 4, 2.5]))
        widest = max(longest / truncate / 2, 0.6)
        keywords["sigma"] = some(lambda: rng.uniform(0.5, widest))
        if isinstance(keywords["sigma"], list) and rng.random() < 0.3:
            keywords["sigma"][rng.integers(count)] = 0
        if name != "gaussian_laplace":
            keywords["order"] = some(lambda: int(rng.choice([0, 0, 0, 1, 2, 3])))
        if rng.random() < 0.25:
            keywords["radius"] = int(rng.integers(longest // 2 + 1))
    return keywords


def by_scipy(name, x, **keywords):
    """Return SciPy's result in float64."""
    x = as_float64(x)
    if name not in ("correlate", "convolve") or keywords.get("mode", "reflect") != "reflect":
        return getattr(ndimage, name)(x, **keywords)
    # With weights several times as long as an axis, SciPy reflects wrongly in these two.
    axes = sorted(axis % x.ndim for axis in keywords.get("axes", range(x.ndim)))
    taps = dict(zip(axes, np.shape(keywords["weights"]), strict=True))
    margins = [taps.get(axis, 0) for axis in range(x.ndim)]
    whole = getattr(ndimage, name)(np.pad(x, [(n, n) for n in margins], "symmetric"), **keywords)
    return whole[tuple(slice(n, n + size) for n, size in zip(margins, x.shape, strict=True))]


def assert_filtered(result, exact, dtype, scale, note=""):
    """Compare with float64 sums of terms of about that `scale`. An integer must be the nearest."""
    actual, is_wide = np.asarray(result), dtype.endswith(("int32", "64"))
    assert (actual.shape, actual.dtype.name) == (exact.shape, dtype)
    rtol, atol = 0, scale * (1e-13 if is_wide else 2e-6)
    if dtype in FLOATS:
        rtol = TOLERANCE[dtype]
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        exact, atol = exact.clip(float(low), float(high)), atol + 0.5
    np.testing.assert_allclose(as_float64(actual), exact, rtol=rtol, atol=atol, err_msg=note)
