"""The four norms and their gradients, against PyTorch in float64."""

import math

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.support import (
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    random_array,
    random_shape,
)
from tests.helpers.torch_layers import NORMS, torch_norm

pytestmark = pytest.mark.usefixtures("device")

SMOOTH = (None, None, "silu", "gelu", "mish")


def check(name, x, dy, parameters, keywords, place=db.asarray, out=lambda *_: None, slack=1):
    """Compare a norm, its statistics and its gradients. `place` puts an array on the device."""
    keywords = {"eps": 1e-5} | keywords
    given = {"x": x} | parameters
    leaves = {key: torch.from_numpy(as_float64(a)).requires_grad_() for key, a in given.items()}
    y = torch_norm(name, **leaves, **keywords)
    exact = torch.autograd.grad(y, list(leaves.values()), torch.from_numpy(as_float64(dy)))
    placed, dtype = {key: place(array) for key, array in given.items()}, x.dtype.name

    if name == "batch_norm_training":
        wide, axes = "float64" if dtype == "float64" else "float32", (0, *range(2, x.ndim))
        outs = out(x.shape, dtype), out(x.shape[1:2], wide), out(x.shape[1:2], wide)
        result, mean, var = db.batch_norm_training(
            **placed, **keywords, out=None if outs[0] is None else outs
        )
        assert_close(mean, as_float64(x).mean(axes), wide, 1)
        assert_close(var, as_float64(x).var(axes), wide, 1)
    else:
        result = getattr(db, name)(**placed, **keywords, out=out(x.shape, dtype))
    assert_close(result, y.detach(), dtype, 2 * slack)

    names = ("x", "scale") if name == "rms_norm" else ("x", "scale", "bias")
    outs = tuple(out(given[n].shape, given[n].dtype.name) if n in given else None for n in names)
    gradients = getattr(db, f"{name}_backward")(
        place(dy), **placed, **keywords, out=None if outs[0] is None else outs
    )
    exact = dict(zip(given, exact, strict=True))
    for key, gradient in zip(names, gradients, strict=True):
        if key not in given:
            assert gradient is None
            continue
        size = max(float(exact[key].abs().max()), math.sqrt(x.size / given[key].size))
        assert_close(gradient, exact[key], given[key].dtype.name, 2 * size * slack)


def random_parameters(rng, name, shape, dtype):
    wide = "float32" if dtype in ("float16", "bfloat16") and rng.random() < 0.5 else dtype
    names = ("scale",) if name == "rms_norm" else ("scale", "bias")
    return {key: random_array(rng, shape, wide) for key in names if rng.random() < 0.75}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", NORMS)
def test_random_views(name, seed):
    rng, dtype = np.random.default_rng([NORMS.index(name), seed]), FLOATS[seed % 4]
    shape = random_shape(rng, rng.integers(2, 6), (1, 3, 4, 6, 13))
    if name in ("layer_norm", "rms_norm"):
        axes = rng.permutation(len(shape))[: rng.integers(1, 3)].tolist()
        shape = tuple(n + 3 * (axis == axes[0]) for axis, n in enumerate(shape))
        keywords, own = {"axis": tuple(axes)}, tuple(shape[axis] for axis in sorted(axes))
    else:
        shape = (shape[0] + 3 * (name != "group_norm"), *shape[1:], 5)[: max(len(shape), 3)]
        keywords, own = {"activation": SMOOTH[seed % 5]}, shape[1:2]
        if name == "group_norm":
            keywords["groups"] = int(rng.choice([g for g in (1, 2, 3, 4, 13) if shape[1] % g == 0]))
    x, dy = (random_array(rng, shape, dtype) for _ in range(2))
    out = (lambda *kind: any_out(rng, *kind)) if seed % 3 == 0 else lambda *_: None
    parameters = random_parameters(rng, name, own, dtype)
    keywords["eps"] = 0.01
    check(name, x, dy, parameters, keywords, lambda array: any_view(rng, array), out)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "layout", "keywords"),
    [
        ("layer_norm", (1100, 1024), "float16", None, {}),
        ("layer_norm", (11_111, 96), "bfloat16", None, {}),
        ("layer_norm", (14_000, 77), "float16", None, {}),
        ("layer_norm", (130, 8192), "float32", None, {}),
        ("layer_norm", (70, 16_384), "float16", None, {}),
        ("layer_norm", (3, 100_003), "float32", None, {}),
        ("layer_norm", (4, 96, 56, 56), "float16", "NCHW", {"axis": 1}),
        ("layer_norm", (4, 90, 56, 56), "float64", "NHWC", {"axis": 1}),
        ("layer_norm", (5, 24, 48, 48), "float32", "NHWC", {"axis": (1, 2, 3)}),
        ("layer_norm", (40_000, 6), "float64", None, {"axis": 0}),
        ("rms_norm", (300, 4096), "bfloat16", None, {}),
        ("rms_norm", (2, 70_000), "float32", None, {}),
        ("group_norm", (2, 128, 64, 72), "float16", "NHWC", {"groups": 32, "activation": "silu"}),
        ("group_norm", (2, 320, 41, 41), "float32", "NHWC", {"groups": 32}),
        ("group_norm", (2, 30, 140, 140), "float16", "NCHW", {"groups": 3, "activation": "silu"}),
        ("group_norm", (9, 512, 16, 16), "bfloat16", "NCHW", {"groups": 32}),
        ("group_norm", (9, 512, 16, 16), "float32", "NHWC", {"groups": 32, "activation": "gelu"}),
        ("group_norm", (2, 3, 60, 50, 61), "float64", "NHWC", {"groups": 3}),
        ("group_norm", (1, 700, 9, 9), "float32", "NCHW", {"groups": 1}),
        ("group_norm", (300, 48), "float32", None, {"groups": 4}),
        ("batch_norm_training", (8, 64, 48, 48), "float16", "NHWC", {"activation": "silu"}),
        ("batch_norm_training", (8, 35, 65, 65), "float32", "NCHW", {}),
        ("batch_norm_training", (8, 3, 220, 220), "bfloat16", "NHWC", {}),
        ("batch_norm_training", (16, 1400, 7, 7), "float16", "NHWC", {}),
        ("batch_norm_training", (16, 1400, 7, 7), "float64", "NCHW", {}),
        ("batch_norm_training", (70_000, 1), "float32", None, {}),
    ],
)
def test_large_slices_and_many(name, shape, dtype, layout, keywords):
    rng = np.random.default_rng(shape)
    x, dy = (random_array(rng, shape, dtype) for _ in range(2))
    axes = np.atleast_1d(keywords.get("axis", -1)) if name in NORMS[:2] else [1]
    own = tuple(shape[axis] for axis in axes)
    names = ("scale",) if name == "rms_norm" else ("scale", "bias")
    parameters = {key: random_array(rng, own, dtype) for key in names}

    def place(array):
        return db.asarray(array).to(layout=layout if array.shape == shape else None)

    check(name, x, dy, parameters, keywords, place)


def keywords_for(name):
    return {"group_norm": {"groups": 1}, "batch_norm_training": {}}.get(name, {"axis": (1, 2)})


@pytest.mark.parametrize("length", [50, 40_000])
@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "batch_norm_training"])
def test_a_large_mean_and_an_outlier_cost_no_precision(name, length):
    x, dy = random_array(np.random.default_rng(0), (2, 2, 3, length))
    check(name, x + np.float32(1e4), dy, {}, keywords_for(name))
    x[0, 0, 0] = 1e4
    check(name, x, dy, {}, keywords_for(name))


@pytest.mark.parametrize("length", [7, 50_001])
def test_a_constant_slice_gives_zeros(length):
    y = db.layer_norm(np.full((2, length), 12345.678, "float32"))
    np.testing.assert_allclose(y, 0, atol=1e-6)


def test_squares_beyond_float16():
    y = db.layer_norm(np.array([300, 0, 0, -300], "float16"))
    assert_close(y, [2**0.5, 0, 0, -(2**0.5)], "float16")


@pytest.mark.parametrize("length", [50, 40_000])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", NORMS)
def test_nan_and_infinity_stay_in_their_slice(name, value, length):
    x, dy = random_array(np.random.default_rng(0), (2, 2, 3, length))
    x[1, 1, 0], keywords = value, keywords_for(name) | {"eps": 1e-5}
    y = torch_norm(name, leaf := torch.from_numpy(as_float64(x)).requires_grad_(), **keywords)
    result = getattr(db, name)(x, **keywords)
    if name == "batch_norm_training":
        result, mean, var = result
        np.testing.assert_equal([mean[1].item(), var[1].item()], [value, np.nan])
    assert_close(result, y.detach(), "float32", 2)
    dx = torch.autograd.grad(y, leaf, torch.from_numpy(as_float64(dy)))[0]
    assert_close(getattr(db, f"{name}_backward")(dy, x, **keywords)[0], dx, "float32", 2)


def test_a_relu_gradient_has_the_forward_pass_s_mask():
    x, dy = random_array(np.random.default_rng(0), (2, 4, 8, 30, 30))
    bias = np.zeros(8, "float32")
    y = db.group_norm(x, 2, bias=bias, activation="relu").numpy()
    dbias = db.group_norm_backward(dy, x, 2, bias=bias, activation="relu")[2]
    assert_close(dbias, as_float64(dy * (y > 0)).sum((0, 2, 3)), "float32", 60)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (2, 0, 3)])
@pytest.mark.parametrize("name", NORMS)
def test_empty_arrays(name, shape):
    x, keywords = db.zeros(shape), keywords_for(name)
    scale = db.full(shape[1:] if "axis" in keywords else shape[1:2], 1.0)
    result = getattr(db, name)(x, scale=scale, **keywords)
    if name == "batch_norm_training":
        result, *statistics = result
        assert np.isnan(statistics).all()
    dx, dscale, *_ = getattr(db, f"{name}_backward")(x, x, scale=scale, **keywords)
    assert result.shape == dx.shape == shape
    assert_same(dscale, np.zeros(scale.shape, "float32"))


@pytest.mark.parametrize("size", [5, 100])
def test_in_place_channels_last_and_the_same_bits_every_time(size):
    x = db.asarray(random_array(np.random.default_rng(0), (2, 8, size, size))).to(layout="NHWC")
    y, (dx, dscale, _) = db.group_norm(x, 2), db.group_norm_backward(x * x, x, 2, scale=[1] * 8)
    assert (y.layout, dx.layout) == ("NHWC", "NHWC")
    assert_same(db.group_norm_backward(x * x, x, 2, scale=[1] * 8)[1], dscale)
    assert_same(db.group_norm(x, 2, out=x), y)


X = np.ones((2, 6, 3), "float32")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.layer_norm(X, axis=3), ValueError, "axis 3"),
        (lambda: db.layer_norm(X, axis=(1, -2)), ValueError, "each once"),
        (lambda: db.layer_norm(X, axis=()), ValueError, "axis"),
        (lambda: db.layer_norm(X, axis=1.0), TypeError, "axis"),
        (lambda: db.layer_norm(X, scale=X[0]), ValueError, r"scale has shape \(6, 3\).*\(3,\)"),
        (lambda: db.layer_norm(X, eps=-1), ValueError, "eps"),
        (lambda: db.rms_norm(X.astype("int32")), TypeError, "x is int32"),
        (lambda: db.rms_norm(X, scale=np.ones(3)), TypeError, "scale is float64"),
        (lambda: db.group_norm(X, 4), ValueError, "6 channels.*groups=4"),
        (lambda: db.group_norm(X, 0), ValueError, "groups"),
        (lambda: db.group_norm(X, 2, bias=[1, 2]), ValueError, "bias has shape.*channels"),
        (lambda: db.group_norm(X, 2, activation="swish"), ValueError, "activation"),
        (lambda: db.batch_norm_training(X[0, 0]), ValueError, r"\(N, C, ...\)"),
        (lambda: db.batch_norm_training(X, out=X.copy()), TypeError, "tuple of 3"),
        (lambda: db.layer_norm_backward(X[0], X), ValueError, "dy has shape"),
        (lambda: db.layer_norm_backward(X, X, out=X.copy()), TypeError, "array, None, None"),
        (lambda: db.layer_norm_backward(X, X, out=(None, X.copy(), None)), TypeError, "array, N"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
