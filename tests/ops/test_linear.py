"""The dense layer, against PyTorch in float64."""

import math
import threading

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnbind as db
from tests.helpers.support import (
    ACTIVATIONS,
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    random_array,
    random_shape,
)

pytestmark = pytest.mark.usefixtures("device")


def random_layer(rng, rows, depth, columns, dtype, addends):
    x, w = random_array(rng, (*rows, depth), dtype), rng.normal(size=(columns, depth))
    arrays = {"x": x, "w": (w / math.sqrt(depth or 1)).astype(x.dtype)}
    if "bias" in addends:
        wide = "wide" in addends and x.itemsize == 2
        arrays["bias"] = random_array(rng, columns, "float32" if wide else dtype)
    if "residual" in addends:
        arrays["residual"] = random_array(rng, (*rows, columns), dtype)
    return arrays


def exact(arrays, activation):
    x, w, *addends = (torch.from_numpy(as_float64(array)) for array in arrays.values())
    return ACTIVATIONS[activation](sum(addends, functional.linear(x, w)))


@pytest.mark.parametrize("seed", range(40))
def test_random_views(seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 4]
    rows, sizes = random_shape(rng, rng.integers(4)), random_shape(rng, 2, (1, 3, 8, 24, 65))
    addends = [name for name in ("bias", "wide", "residual") if rng.random() < 0.5]
    arrays = random_layer(rng, rows, *sizes, dtype, addends)
    activation = (None, None, "relu", "gelu_tanh", "gelu")[seed % 5]
    out = any_out(rng, (*rows, sizes[1]), dtype) if seed % 3 == 0 else None
    views = {name: any_view(rng, array) for name, array in arrays.items()}
    with db.options(engine="direct" if seed >= 24 else "auto"):
        result = db.linear(**views, activation=activation, out=out)
    assert_close(result, exact(arrays, activation), dtype, 2)


@pytest.mark.parametrize("engine", ["direct", "cudnn"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "addends", "activation"),
    [
        ((1,), 8, 8, "float16", "bias", "gelu"),
        ((2, 197), 768, 1000, "float16", "bias", "gelu"),
        ((9001,), 96, 904, "float16", "bias", "gelu"),
        ((5000,), 456, 1160, "bfloat16", "bias wide residual", "silu"),
        ((40_000,), 40, 136, "float16", "residual", "relu"),
        ((300,), 3072, 264, "bfloat16", "bias", "gelu_tanh"),
        ((3,), 20_000, 16, "float16", "bias residual", None),
        ((130,), 512, 260, "float32", "bias residual", "relu"),
    ],
)
def test_many_tiles(rows, depth, columns, dtype, addends, activation, engine):
    arrays = random_layer(np.random.default_rng(0), rows, depth, columns, dtype, addends)
    with db.options(engine=engine):
        result, again = (db.linear(**arrays, activation=activation) for _ in range(2))
    assert_close(result, exact(arrays, activation), dtype, 2)
    assert_same(again, result)


@pytest.mark.parametrize("engine", ["direct", "cudnn"])
def test_gelu_is_the_exact_one(engine):
    x = np.linspace(-4, -3, 512).astype("float16").reshape(-1, 8)
    with db.options(engine=engine):
        result = db.linear(x, np.eye(8, dtype="float16"), activation="gelu")
    assert_close(result, functional.gelu(torch.from_numpy(as_float64(x))), "float16")


@pytest.mark.parametrize("engine", ["direct", "cudnn"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("activation", [None, "relu", "gelu_tanh"])
def test_nan_and_infinity_stay_in_their_row(activation, dtype, engine):
    arrays = random_layer(np.random.default_rng(0), (70,), 16, 24, dtype, "bias")
    arrays["x"][3, 5], arrays["x"][60, 0] = np.nan, np.inf
    with db.options(engine=engine):
        result = db.linear(**arrays, activation=activation)
    assert_close(result, exact(arrays, activation), dtype, 2)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 8, 8), (3, 0, 8), (3, 8, 0)])
def test_empty_arrays(rows, depth, columns):
    arrays = random_layer(np.random.default_rng(0), (rows,), depth, columns, "float16", "bias")
    assert_close(db.linear(**arrays, activation="relu"), exact(arrays, "relu"), "float16")


def test_the_result_keeps_the_order_of_the_leading_axes():
    arrays = random_layer(np.random.default_rng(0), (5, 3), 16, 16, "float16", "residual")
    x, residual = (db.asarray(arrays[name]).permute(1, 0, 2) for name in ("x", "residual"))
    result = db.linear(x, arrays["w"], residual=residual)
    assert result.strides == x.strides
    assert_close(result.permute(1, 0, 2), exact(arrays, None), "float16", 2)


def test_out_may_be_the_residual():
    arrays = random_layer(np.random.default_rng(0), (9,), 16, 16, "float32", "residual")
    residual = db.asarray(arrays["residual"]).clone()
    db.linear(arrays["x"], arrays["w"], residual=residual, out=residual)
    assert_close(residual, exact(arrays, None), "float32", 2)


def test_threads_keep_their_own_biases(device):
    x, w, sums = db.zeros((4, 16)), db.zeros((16, 16)), {}

    def work(value):
        bias = db.full(16, value, dtype="float32", device=device)
        sums[value] = {db.linear(x, w, bias=bias).numpy().mean() for _ in range(100)}

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == {value: {value} for value in range(4)}


def test_tuning_keeps_the_result():
    arrays = random_layer(np.random.default_rng(0), (500,), 64, 256, "float16", "bias")
    with db.options(autotune=True):
        assert_close(db.linear(**arrays, activation="gelu"), exact(arrays, "gelu"), "float16", 2)


X, W = np.ones((2, 3), "float32"), np.ones((4, 3), "float32")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.linear(X, W.T), ValueError, r"\(out, in\).*pass w.T"),
        (lambda: db.linear(X, W[0]), ValueError, r"\(out, in\)"),
        (lambda: db.linear(X[0, 0], W), ValueError, r"\(..., in\)"),
        (lambda: db.linear(X, W, bias=X[0]), ValueError, r"bias has shape \(3,\).*\(4,\)"),
        (lambda: db.linear(X, W, residual=X), ValueError, "residual has shape"),
        (lambda: db.linear(X, W.astype("float16")), TypeError, "w is float16"),
        (lambda: db.linear(X, W, activation="GELU"), ValueError, "activation"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
