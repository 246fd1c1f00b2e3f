"""Pooling and its gradients, against PyTorch in float64."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnbind as db
from tests.helpers.support import (
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    awkward_view,
    padding_pairs,
    random_array,
    random_values,
)

pytestmark = pytest.mark.usefixtures("device")


def reference(kind, x, kernel_size, **window):
    """Return PyTorch's result, and a function from its gradient to that of `x`."""
    x = torch.from_numpy(as_float64(x)).requires_grad_()
    y = getattr(functional, f"{kind}_pool{x.ndim - 2}d")(x, kernel_size, **window)

    def backward(dy):
        return torch.autograd.grad(y, x, torch.from_numpy(as_float64(dy)))[0].numpy()

    return y.detach().numpy(), backward


def by_loops(kind, x, kernel_size, *, stride, padding, dilation=1, ceil_mode=False, **counting):
    """Like `reference`, window by window, for the padding that PyTorch does not take."""
    x, rank, windows = as_float64(x), x.ndim - 2, []
    per_axis = (np.broadcast_to(each, rank).tolist() for each in (kernel_size, stride, dilation))
    for axis, (n, k, s, d) in enumerate(zip(x.shape[2:], *per_axis, strict=True)):
        span = (k - 1) * d + 1
        if isinstance(padding, str):
            total = max((n - 1) // s * s + span - n, 0) * (padding == "same")
            before, after = total // 2, total - total // 2
        else:
            before, after = padding_pairs(padding, rank)[axis]
        starts = range(-before, min(n + after - span + (s if ceil_mode else 1), n), s)
        taps = [np.arange(start, min(start + span, n + after), d) for start in starts]
        windows.append([(each[(each >= 0) & (each < n)], len(each)) for each in taps])

    positions = np.arange(x[0, 0].size).reshape(x.shape[2:])
    x, ys = torch.from_numpy(x).requires_grad_(), []
    for window in itertools.product(*windows):
        inside, padded = zip(*window, strict=True)
        values = x.flatten(2)[..., positions[np.ix_(*inside)].ravel()]
        if kind == "avg":
            counts_padding = counting.get("count_include_pad", True)
            ys.append(values.sum(2) / (np.prod(padded) if counts_padding else values.shape[2]))
        elif values.numel():
            ys.append(functional.max_pool1d(values, values.shape[2])[..., 0])
        else:
            ys.append(values.sum(2) - np.inf)
    y = torch.stack(ys, 2).unflatten(2, [len(each) for each in windows])

    def backward(dy):
        return torch.autograd.grad(y, x, torch.from_numpy(as_float64(dy)))[0].numpy()

    return y.detach().numpy(), backward


def check(rng, kind, x, kernel_size, view, out=lambda shape, dtype: None, by=reference, **window):
    """Compare both passes. `view` places an operand, and `out` makes room for a result."""
    dtype, (expected, backward) = x.dtype.name, by(kind, x, kernel_size, **window)
    y = getattr(db, f"{kind}_pool")(view(x), kernel_size, out=out(expected.shape, dtype), **window)
    assert_close(y, expected, dtype, 0 if kind == "max" else 1)
    if kind == "max":
        np.testing.assert_array_equal(as_float64(y), expected)
    dy, source = random_array(rng, expected.shape, dtype), view(x) if kind == "max" else x.shape
    gradient = getattr(db, f"{kind}_pool_backward")
    dx, exact = (
        gradient(view(dy), source, kernel_size, out=out(x.shape, dtype), **window),
        backward(dy),
    )
    assert_close(dx, exact, dtype, max(abs(exact).max(), 0.1))


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("seed", range(64))
def test_random_windows_and_views(seed, kind):
    """A maximum's input has ties, infinities and NaN."""
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 4]
    rank = int(rng.choice([1, 2, 2, 3]))
    taps = rng.choice([1, 2, 2, 3, 3, 4, 7], rank)
    size = taps + rng.integers(0, 24 // rank, rank)
    window = {
        "stride": None if seed % 7 == 0 else rng.choice([1, 2, 2, 3, 5], rank).tolist(),
        "padding": rng.integers(0, taps // 2 + 1).tolist(),
        "ceil_mode": bool(rng.integers(2)),
    }
    shape = (rng.integers(1, 4), rng.choice([1, 3, 4, 8, 24]), *size)
    if kind == "max":
        x = random_values(rng, shape, dtype, special=seed % 3 == 0)
    else:
        x, window["count_include_pad"] = random_array(rng, shape, dtype), bool(rng.integers(2))
    out = {"out": lambda *spec: any_out(rng, *spec)} if seed % 5 < 2 else {}
    check(rng, kind, x, taps.tolist(), lambda array: any_view(rng, array), **out, **window)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("shape", "kernel_size", "window"),
    [
        ((3, 64, 28, 27), 3, {"stride": 2, "padding": 1}),
        ((3, 16, 28, 27), 2, {}),
        ((2, 16, 20, 20), 13, {"stride": 1, "padding": 6}),
        ((2, 8, 40, 41), 17, {"stride": 9, "padding": 3, "ceil_mode": True}),
        ((3, 256, 7, 7), 7, {}),
        ((2, 8, 30, 41), (8, 9), {"stride": 10}),
        ((1, 3, 200, 300), (200, 300), {}),
        ((2, 8, 6, 7, 8), 2, {"ceil_mode": True}),
        ((2, 8, 9, 8, 8), 4, {}),
        ((1, 2, 100_000), 40_000, {}),
    ],
)
def test_common_and_large_windows(shape, kernel_size, window, layout, kind):
    rng = np.random.default_rng(0)
    x = random_array(rng, shape, "float16")
    check(rng, kind, x, kernel_size, lambda array: awkward_view(rng, array, layout), **window)


@pytest.mark.parametrize("seed", range(36))
def test_uneven_padding_and_dilation(seed):
    """Two cases in three are maxima, and half of those are dilated."""
    rng, dtype, kind = np.random.default_rng(seed), FLOATS[seed % 4], "max" if seed % 3 else "avg"
    rank = int(rng.choice([1, 2, 2, 3]))
    taps, dilation = rng.choice([1, 2, 3, 3, 7], rank), np.ones(rank, int)
    window = {"stride": rng.choice([1, 2, 2, 3, 5], rank).tolist(), "ceil_mode": seed % 5 < 2}
    if seed % 3 == 2:
        window["dilation"] = dilation = rng.integers(1, 4, rank)
    spans = (taps - 1) * dilation + 1
    pairs = rng.integers(0, spans, (2, rank)).T
    window["padding"] = "same" if seed % 7 < 2 else pairs.tolist()
    size = np.maximum(spans - pairs.sum(1), 1) + rng.integers(0, 12 // rank, rank)
    shape = (2, rng.choice([1, 3, 8]), *size)
    if kind == "max":
        x = random_values(rng, shape, dtype, special=seed % 2 == 0)
    else:
        x, window["count_include_pad"] = random_array(rng, shape, dtype), bool(rng.integers(2))
    out = {"out": lambda *spec: any_out(rng, *spec)} if seed % 4 == 1 else {}
    check(rng, kind, x, taps, lambda array: any_view(rng, array), by=by_loops, **out, **window)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("kernel_size", "window"),
    [
        (3, {"stride": 1, "padding": 1, "dilation": 2}),
        (2, {"dilation": (3, 1), "ceil_mode": True}),
        (6, {"stride": 12, "dilation": 2}),
        (17, {"stride": 3, "padding": 8, "dilation": (2, 1)}),
    ],
)
def test_dilation_is_pytorchs(kernel_size, window, layout):
    rng = np.random.default_rng(0)
    x = random_values(rng, (2, 8, 36, 27), "float16", special=False)
    check(rng, "max", x, kernel_size, lambda array: awkward_view(rng, array, layout), **window)


def test_every_pair_on_a_small_row():
    rng = np.random.default_rng(0)
    for n, k, s, d, ceil in itertools.product((1, 4), (2, 3), (1, 3), (1, 2), (False, True)):
        x, span = rng.standard_normal((1, 1, n)), (k - 1) * d + 1
        pairs = [[pair] for pair in np.ndindex(span, span) if n + sum(pair) >= span]
        for padding in (*pairs, "same", *["valid"] * (n >= span)):
            window = {"stride": s, "padding": padding, "ceil_mode": ceil, "by": by_loops}
            check(rng, "max", x, k, db.asarray, dilation=d, **window)
            for counts in (False, True) * (d == 1):
                check(rng, "avg", x, k, db.asarray, count_include_pad=counts, **window)


def test_same_pads_the_end_first_and_counts_as_padding():
    x, window = [[[2.0, 4.0, 6.0]]], {"stride": 1, "padding": "same"}
    assert db.avg_pool(x, 2, **window).tolist() == [[[3, 5, 3]]]
    assert db.avg_pool(x, 2, count_include_pad=False, **window).tolist() == [[[3, 5, 6]]]


@pytest.mark.parametrize("taps", [2, 256])
def test_a_window_whose_taps_all_miss_the_input(taps):
    x, window = [[[np.nan, 7.0]]], {"stride": 1, "padding": "same", "dilation": 5}
    assert db.max_pool(x, taps, **window).tolist() == [[[-np.inf, -np.inf]]]
    assert db.max_pool_backward([[[np.nan, 1.0]]], x, taps, **window).tolist() == [[[0, 0]]]


def test_every_small_row_has_pytorchs_size_or_error():
    for n, k, s, p, ceil in itertools.product((1, 2, 5), (1, 2, 4), (1, 3, 6), (0, 1, 2), (0, 1)):
        x, window = np.arange(1.0, n + 1)[None, None], {"stride": s, "padding": p}
        window["ceil_mode"] = bool(ceil)
        for kind in ("max", "avg"):
            try:
                reference(kind, x, k, **window)
            except RuntimeError:
                with pytest.raises(ValueError, match="kernel_size"):
                    getattr(db, f"{kind}_pool")(x, k, **window)
            else:
                check(np.random.default_rng(0), kind, x, k, db.asarray, **window)


@pytest.mark.parametrize("taps", [3, 40])
def test_which_element_gets_a_windows_gradient(taps):
    x = np.full((1, 4, taps), -np.inf, "float32")
    x[0, 1, 1:3], x[0, 2, :3], x[0, 3, :3] = 5, [np.nan, np.nan, np.inf], [-0.0, 0.0, -1]
    np.testing.assert_array_equal(db.max_pool(x, taps).numpy().ravel(), [-np.inf, 5, np.nan, 0])
    expected = np.zeros_like(x)
    expected[0, range(4), [0, 1, 1, 0]] = [np.inf, np.nan, 1, 2]
    dy = np.array([np.inf, np.nan, 1, 2], "float32").reshape(1, 4, 1)
    np.testing.assert_array_equal(db.max_pool_backward(dy, x, taps), expected)


def test_the_padding_never_wins():
    x = [[[-np.inf, -3.0]]]
    assert db.max_pool(x, 2, padding=1).tolist() == x
    assert db.max_pool_backward([[[1.0, 2.0]]], x, 2, padding=1).tolist() == [[[1, 2]]]


def test_an_infinity_reaches_only_its_own_means():
    x = [[[np.inf, 1.0, 2.0, 3.0]]]
    assert db.avg_pool(x, 3, stride=2, padding=1).tolist() == [[[np.inf, 2]]]
    dx = db.avg_pool_backward([[[np.inf, 3.0]]], (1, 1, 4), 3, stride=2, padding=1)
    assert dx.tolist() == [[[np.inf, np.inf, 1, 1]]]


@pytest.mark.parametrize("padding", [0, 1])
def test_half_means_are_summed_in_float32(padding):
    x = db.full((1, 1, 70, 70), 60000, dtype="float16")
    assert db.avg_pool(x, 70, padding=padding, count_include_pad=False).item() == 60000


def test_strides_and_windows_of_any_size():
    x = [[[1.0, 4.0, 3.0]]]
    assert db.max_pool(x, 2, stride=2**70, ceil_mode=True).tolist() == [[[4]]]
    huge = {"kernel_size": 2**40, "padding": 2**39, "stride": 2}
    assert db.max_pool(x, **huge).tolist() == [[[4, 4]]]
    assert db.max_pool_backward([[[1.0, 2.0]]], x, **huge).tolist() == [[[0, 3, 0]]]
    assert db.avg_pool(x, **huge).tolist() == [[[2**-37] * 2]]
    assert db.max_pool(x, 1, dilation=2**70).tolist() == x
    huge = {"kernel_size": 2**20 + 1, "padding": "same", "stride": 1, "dilation": 2**35}
    assert db.max_pool(x, **huge).tolist() == db.max_pool_backward(x, x, **huge).tolist() == x


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(2, 8, 6, 6), (2, 1, 6, 6), (2, 8, 2, 2)])
def test_the_layout_stays(shape, layout):
    x = db.zeros(shape, layout=layout)
    y = db.max_pool(x, 2)
    results = y, db.avg_pool(x, 2), db.max_pool_backward(y, x, 2), db.avg_pool_backward(y, shape, 2)
    assert [each.layout for each in results] == [layout] * 4


def test_out_may_be_an_input():
    values = random_array(np.random.default_rng(0), (2, 3, 40, 40))
    x, window = db.asarray(values, copy=True), {"stride": 1, "padding": 1}
    db.max_pool(x, 3, out=x, **window)
    assert_same(x, reference("max", values, 3, **window)[0].astype("float32"))


@pytest.mark.parametrize("leading", [(0, 3), (2, 0)])
def test_no_images_or_channels(leading):
    x = db.zeros((*leading, 4, 4))
    y = db.max_pool(x, 2)
    assert y.shape == db.avg_pool(x, 2).shape == (*leading, 2, 2)
    assert db.max_pool_backward(y, x, 2).shape == db.avg_pool_backward(y, x.shape, 2).shape


@pytest.mark.gpu
def test_more_than_2_to_the_31_values():
    x = db.full((1, 8, 16400, 16400), 1, dtype="float16", layout="NHWC", device="cuda")
    x[0, :, -1, -2] = 5
    y = db.max_pool(x, 2)
    assert y[0, 7, -2:, -2:].tolist() == [[1, 1], [1, 5]]
    assert db.avg_pool(x, 2)[0, 7, -1, -2:].tolist() == [1, 2]
    assert db.max_pool_backward(y, x, 2)[0, 7, -2:, -4:].tolist() == [[1, 0, 0, 0], [0, 0, 5, 0]]
    assert db.avg_pool_backward(y, x.shape, 2)[0, 7, -1, -3:].tolist() == [0.25, 1.25, 1.25]


@pytest.mark.gpu
def test_dilation_past_2_to_the_31_values(whole_gpu):
    x = db.full((1, 8, 16400, 16400), 1, dtype="float16", layout="NHWC", device="cuda")
    x[0, :, -2, -2] = 5
    window = {"stride": 2, "padding": "same", "dilation": 2}
    y = db.max_pool(x, 2, **window)
    assert y[0, 7, -1, -3:].tolist() == [1, 5, 5]
    assert db.max_pool_backward(y, x, 2, **window)[0, 7, -2, -4:].tolist() == [0, 0, 20, 0]


X, DY = np.zeros((1, 2, 4, 4), "float32"), np.zeros((1, 2, 2, 2), "float32")


@pytest.mark.parametrize(
    ("operation", "arguments", "keywords", "error", "words"),
    [
        (db.max_pool, (X[0, 0], 2), {}, ValueError, "3 to 5 axes"),
        (db.max_pool, (X.astype("uint8"), 2), {}, TypeError, "uint8"),
        (db.max_pool, (X[..., :0], 2), {"padding": 1}, ValueError, "hold nothing"),
        (db.max_pool, (X, 0), {}, ValueError, "kernel_size must be at least 1"),
        (db.max_pool, (X, 2.0), {}, TypeError, "kernel_size"),
        (db.max_pool, (X, 5), {}, ValueError, "more than the input"),
        (db.max_pool, (X, 2**31), {"padding": 2**30}, ValueError, "limit"),
        (db.max_pool, (X, (2, 2, 2)), {}, ValueError, "2 entries"),
        (db.max_pool, (X, 2), {"stride": 0}, ValueError, "stride"),
        (db.max_pool, (X, 3), {"padding": 2}, ValueError, "at most half"),
        (db.max_pool, (X, 3), {"padding": -1}, ValueError, "padding"),
        (db.max_pool, (X, 3), {"padding": "full"}, ValueError, "padding must be one of"),
        (db.max_pool, (X, 3), {"padding": [(0, 3), 0]}, ValueError, "less than the whole"),
        (db.max_pool, (X, 3), {"padding": [(0, 2), 2]}, ValueError, "at most half"),
        (db.max_pool, (X, 3), {"padding": [(0, 1, 1), 0]}, ValueError, "pair"),
        (db.avg_pool, (X, 3), {"padding": [(0, 1.0), 0]}, TypeError, "padding"),
        (db.max_pool, (X, 2), {"dilation": 0}, ValueError, "dilation must be at least 1"),
        (db.max_pool, (X, 2), {"dilation": 1.0}, TypeError, "dilation"),
        (db.max_pool, (X, 2), {"dilation": 4}, ValueError, r"dilated to \(5, 5\) is more than"),
        (db.max_pool, (X, 2), {"dilation": 2, "padding": 2}, ValueError, "at most half"),
        (db.max_pool, (X, 2), {"dilation": 2**60, "padding": "same"}, ValueError, "limit"),
        (db.max_pool, (X, 2), {"ceil_mode": "yes"}, TypeError, "ceil_mode"),
        (db.avg_pool, (X, 2), {"count_include_pad": None}, TypeError, "count_include_pad"),
        (db.max_pool_backward, (DY, X, 3), {}, ValueError, "dy has shape"),
        (db.max_pool_backward, (DY, X.astype(float), 2), {}, TypeError, "float64"),
        (db.avg_pool_backward, (DY, (1, 3, 4, 4), 2), {}, ValueError, "dy has shape"),
        (db.avg_pool_backward, (DY, X, 2), {}, TypeError, "x_shape"),
    ],
)
def test_bad_arguments(operation, arguments, keywords, error, words):
    with pytest.raises(error, match=words):
        operation(*arguments, **keywords)
