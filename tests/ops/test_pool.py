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


def check(rng, kind, x, kernel_size, view, out=lambda shape, dtype: None, **window):
    """Compare both passes. `view` places an operand, and `out` makes room for a result."""
    dtype, (expected, backward) = x.dtype.name, reference(kind, x, kernel_size, **window)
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
        (db.max_pool, (X, 3), {"padding": "same"}, TypeError, "padding"),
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
