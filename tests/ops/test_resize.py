"""Resizing, adaptive pooling and their gradients, against PyTorch in float64 and Pillow."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import dnnbind as db
from tests.helpers.support import (
    FLOATS,
    ROOT,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    random_array,
    random_shape,
)
from tests.helpers.torch_layers import torch_resize

pytestmark = pytest.mark.usefixtures("device")

METHODS = [
    {"mode": "nearest"},
    {"mode": "nearest-exact"},
    {"mode": "area"},
    *(
        {"mode": mode, "align_corners": corners, "antialias": antialias}
        for mode in ("linear", "cubic")
        for corners in (False, True)
        for antialias in (False, True)
    ),
]
methods = pytest.mark.parametrize("method", METHODS, ids=lambda each: str([*each.values()]))


def check(x, dy, method, place=db.asarray, out=lambda *_: None):
    leaf, dtype = torch.from_numpy(as_float64(x)).requires_grad_(), x.dtype.name
    y = torch_resize(leaf, dy.shape[2:], **method)
    (dx,) = torch.autograd.grad(y, leaf, torch.from_numpy(as_float64(dy)))
    # PyTorch's own positions are rounded, by a share of the length.
    slack = 1 + max(x.shape[2:]) / 500 * (dtype == "float64")
    result = db.resize(place(x), dy.shape[2:], **method, out=out(dy.shape, dtype))
    assert_close(result, y.detach(), dtype, slack)
    gradient = db.resize_backward(place(dy), x.shape, **method, out=out(x.shape, dtype))
    assert_close(gradient, dx, dtype, slack * math.sqrt(1 + dy.size / x.size))
    return result, gradient


@methods
@pytest.mark.parametrize("seed", range(5))
def test_random_views(seed, method):
    rng = np.random.default_rng([seed, METHODS.index(method)])
    dtype, rank = FLOATS[rng.integers(4)], 1 + seed % 3
    shape = random_shape(rng, 2, (1, 2, 3, 8))
    x, dy = (
        random_array(rng, shape + random_shape(rng, rank, (1, 2, 3, 5, 8, 16, 23)), dtype)
        for _ in range(2)
    )
    out = (lambda *kind: any_out(rng, *kind)) if seed % 2 else lambda *_: None
    check(x, dy, method, lambda array: any_view(rng, array), out)


@methods
def test_many_pairs_of_sizes(method):
    rng = np.random.default_rng(0)
    small = [(n, m) for n in range(1, 7) for m in range(1, 7)]
    # With the first two, float32 finds other nearest inputs than exact arithmetic does.
    for n, m in [(26, 22), (2, 41), *small, *rng.integers(1, 200, (30, 2)).tolist()]:
        check(random_array(rng, (2, 1, n), "float64"), rng.normal(size=(2, 1, m)), method)


@pytest.mark.parametrize(
    ("shape", "size", "dtype", "layout", "method"),
    [
        ((2, 32, 130, 140), (260, 280), "float16", "NHWC", {}),
        ((2, 32, 130, 140), (260, 280), "float16", "NCHW", {}),
        ((2, 32, 130, 140), (260, 280), "bfloat16", "NCHW", {"mode": "nearest"}),
        ((1, 3, 700, 500), (1201, 1303), "float32", "NHWC", {"mode": "cubic"}),
        ((4, 16, 400, 400), (290, 232), "float32", "NCHW", {"mode": "cubic"}),
        ((1, 8, 20, 30, 40), (40, 60, 80), "float16", "NHWC", {}),
        ((2, 16, 9, 9), (150, 160), "float32", "NHWC", {"align_corners": True}),
        ((2, 3, 600, 800), (40, 50), "float16", "NHWC", {"antialias": True}),
        ((2, 3, 600, 80), (40, 500), "float64", "NCHW", {"mode": "cubic", "antialias": True}),
        ((1, 3, 90, 3001), (7, 301), "float32", "NHWC", {"mode": "cubic", "antialias": True}),
        ((3, 2, 77, 9000), (9, 700), "bfloat16", "NCHW", {"mode": "area"}),
        ((1, 4, 40, 34), (160, 136), "float16", "NCHW", {}),
        ((1, 4, 40, 34), (80, 68), "float32", "NCHW", {"mode": "cubic"}),
        ((3, 7, 165, 165), (301, 301), "float16", "NCHW", {}),
        ((2, 64, 56, 56), (1, 2), "float16", "NHWC", {"mode": "area"}),
        ((2, 5, 90, 91), (4, 6), "float32", "NCHW", {"mode": "area"}),
        ((1, 2, 100_000), (3,), "float32", "NCHW", {"antialias": True}),
        ((1, 16, 3), (40_000,), "float32", "NHWC", {}),
    ],
)
def test_large_images_and_ratios(shape, size, dtype, layout, method):
    rng = np.random.default_rng(shape)
    x, dy = random_array(rng, shape, dtype), random_array(rng, shape[:2] + size, dtype)
    results = check(x, dy, method, lambda array: db.asarray(array).to(layout=layout))
    assert [each.layout for each in results] == [layout] * 2


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_both_axes_at_once_equal_pytorch(mode, antialias):
    x = random_array(np.random.default_rng(0), (2, 3, 17, 9), "float64")
    expected = functional.interpolate(torch.from_numpy(x), (6, 20), mode=mode, antialias=antialias)
    assert_close(db.resize(x, (6, 20), mode=mode[2:], antialias=antialias), expected, "float64", 1)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_photo_equals_pillows(mode):
    pixels = np.asarray(Image.open(ROOT / "examples/cat.png").convert("RGB"))[:, :448]
    kind = Image.Resampling.BILINEAR if mode == "linear" else Image.Resampling.BICUBIC
    planes = [Image.fromarray(plane.astype("float32")) for plane in np.moveaxis(pixels, 2, 0)]
    expected = np.array([[plane.resize((61, 47), kind) for plane in planes]])
    x, method = db.Tensor.from_nhwc(pixels[None]), {"mode": mode, "antialias": True}
    assert_close(db.resize(x, (47, 61), dtype="float32", **method), expected, "float32", 10)
    rounded = db.resize(x, (47, 61), **method)
    assert (rounded.dtype, rounded.layout) == ("uint8", "NHWC")
    np.testing.assert_allclose(rounded, expected.clip(0, 255), atol=0.501)


def test_bytes_saturate():
    steps = np.array([[[0, 0, 255, 255]]], "uint8")
    exact = torch_resize(torch.from_numpy(as_float64(steps)), [16], "cubic").numpy()
    assert np.ptp(exact) > 260
    np.testing.assert_allclose(db.resize(steps, 16, mode="cubic"), exact.clip(0, 255), atol=0.501)
    assert_same(db.resize(steps, 4, dtype="float16"), steps.astype("float16"))


@pytest.mark.parametrize("size", [4, 14, 36])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic", "area"])
def test_nan_and_infinity_reach_only_their_windows(mode, size):
    x, dy = np.ones((3, 1, 9, 9), "float32"), np.ones((3, 1, size, size), "float32")
    for array, middle in ((x, 4), (dy, size // 2)):
        array[0, 0, 1, 1], array[1, 0, 0, -1], array[2, 0, middle, middle] = np.nan, np.nan, np.inf
    leaf = torch.from_numpy(as_float64(x)).requires_grad_()
    y = functional.interpolate(
        leaf, size, mode=f"bi{mode}" if mode in ("linear", "cubic") else mode
    )
    (dx,) = torch.autograd.grad(y, leaf, torch.from_numpy(as_float64(dy)))
    assert_close(db.resize(x, size, mode=mode), y.detach(), "float32", 1)
    assert_close(db.resize_backward(dy, x.shape, mode=mode), dx, "float32", 1)


def test_positions_along_a_long_axis_are_exact():
    x, n, m = random_array(np.random.default_rng(0), 50_021), 50_021, 60_013
    expected = np.interp((np.arange(m) + 0.5) * n / m - 0.5, np.arange(n), x)
    assert_close(db.resize(x[None, None], m)[0, 0], expected, "float32", 1)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((2, 3, 7), 3), ((2, 8, 7, 7), 1), ((2, 8, 13, 4), (6, 7)), ((1, 2, 5, 6, 7), (2, 3, 4))],
)
def test_adaptive_pooling(shape, size):
    rng = np.random.default_rng(0)
    leaf = torch.from_numpy(rng.normal(size=shape)).requires_grad_()
    y = getattr(functional, f"adaptive_avg_pool{len(shape) - 2}d")(leaf, size)
    (dx,) = torch.autograd.grad(y, leaf, dy := torch.from_numpy(rng.normal(size=y.shape)))
    assert_close(db.adaptive_avg_pool(leaf.detach().numpy(), size), y.detach(), "float64", 1)
    assert_close(db.adaptive_avg_pool_backward(dy.numpy(), shape), dx, "float64", 1)


def test_empty_arrays():
    assert db.resize(db.zeros((0, 3, 4, 4)), 8).shape == (0, 3, 8, 8)
    assert db.resize(db.zeros((1, 3, 4, 4)), (0, 2)).shape == (1, 3, 0, 2)
    assert_same(db.resize_backward(db.zeros((1, 1, 0)), (1, 1, 2)), np.zeros((1, 1, 2), "float32"))


X = np.ones((1, 2, 3, 4), "float32")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.resize(X[0, 0], 2), ValueError, "3 to 5 axes"),
        (lambda: db.resize(X, (2, 2, 2)), ValueError, "size must be an int or have 2"),
        (lambda: db.resize(X, 2.0), TypeError, "size"),
        (lambda: db.resize(X, -1), ValueError, "size"),
        (lambda: db.resize(X, 2, mode="bilinear"), ValueError, "mode.*'linear'"),
        (lambda: db.resize(X, 2, mode="area", align_corners=True), ValueError, "align_corners"),
        (lambda: db.resize(X, 2, mode="nearest", antialias=True), ValueError, "antialias"),
        (lambda: db.resize(X, 2, dtype="int32"), TypeError, "dtype is int32"),
        (lambda: db.resize(X.astype("int16"), 2), TypeError, "x is int16"),
        (lambda: db.resize(X[..., :0], 2), ValueError, "nothing can fill"),
        (lambda: db.adaptive_avg_pool(X.astype("uint8"), 2), TypeError, "x is uint8"),
        (lambda: db.resize_backward(X, (1, 3, 2, 2)), ValueError, "dy has shape"),
        (lambda: db.adaptive_avg_pool_backward(X, (1, 2, 2)), ValueError, "dy with 3 axes"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
