"""Activations and their gradients, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from scipy import special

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

NAMES = list(filter(None, ACTIVATIONS))


def reference(x, dy, name):
    x = torch.from_numpy(as_float64(x)).requires_grad_()
    y = ACTIVATIONS[name](x)
    return y.detach(), torch.autograd.grad(y, x, torch.from_numpy(as_float64(dy)))[0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(12))
def test_random_views(seed, name):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 4]
    shape = random_shape(rng, seed % 5) if seed < 8 else (3, 24, 30, 31)
    x, dy = np.asarray(4 * random_array(rng, shape, dtype)), random_array(rng, shape, dtype)
    x, (y, dx) = x.astype(dy.dtype), reference(x, dy, name)
    out = any_out(rng, shape, dtype) if seed % 3 == 0 else None
    assert_close(db.activation(any_view(rng, x), name, out=out), y, dtype, 0.01)
    gradient = db.activation_backward(any_view(rng, dy), any_view(rng, x), name, out=out)
    assert_close(gradient, dx, dtype, 0.1)


@pytest.mark.parametrize("name", NAMES)
def test_kinks_and_far_tails(name):
    x = np.array([0, -0.0, 3, -3, 6, 30, -30, 100, -100, 1e4, -1e4, 1e30, -1e30], "float32")
    y, dx = reference(x, np.full_like(x, 2), name)
    assert_close(db.activation(x, name), y, "float32", 1e-9)
    assert_close(db.activation_backward(np.full_like(x, 2), x, name), dx, "float32", 1e-6)


def test_gelu_is_close_even_in_its_tail():
    x = np.linspace(-12, 12, 20_001, dtype="float32")
    exact = x * special.ndtr(as_float64(x))
    np.testing.assert_allclose(db.activation(x, "gelu")[6000:], exact[6000:], rtol=4e-6)
    np.testing.assert_allclose(db.activation(x, "gelu"), exact, rtol=3e-5)


@pytest.mark.parametrize("name", NAMES)
def test_nan_stays(name):
    assert np.isnan(db.activation([np.nan], name).item())
    assert np.isnan(db.activation_backward([np.nan], [1.0], name).item())


@pytest.mark.parametrize("name", ["relu", "relu6"])
def test_a_zero_slope_blocks_nan_and_inf_gradients(name):
    assert db.activation_backward([np.inf, np.nan], [-1.0, -np.inf], name).tolist() == [0, 0]


@pytest.mark.parametrize("name", ["relu", "relu6", "leaky_relu"])
def test_the_result_may_stand_for_x(name):
    x, dy = np.arange(-2, 8, dtype="float32"), np.arange(10, dtype="float32")
    by_result = db.activation_backward(dy, db.activation(x, name), name)
    assert_close(by_result, reference(x, dy, name)[1], "float32")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_in_place_and_channels_last(dtype, name):
    values, slopes = random_array(np.random.default_rng(0), (2, 2, 8, 60, 70), dtype)
    x, dy = (db.asarray(array).to(layout="NHWC") for array in (values, slopes))
    y, dx = db.activation(x, name), db.activation_backward(dy, values, name)
    assert (y.layout, dx.layout) == ("NHWC", "NHWC")
    assert_same(x, values)
    assert_same(db.activation_backward(dy, x, name, out=dy), dx)
    assert_same(db.activation(x, name, out=x), y)


def test_empty_operands():
    x = db.zeros((0, 3))
    assert db.activation(x, "gelu").shape == db.activation_backward(x, x, "gelu").shape == (0, 3)


@pytest.mark.parametrize(
    ("operation", "arguments", "error", "words"),
    [
        (db.activation, ([1.0], "swish"), ValueError, "silu"),
        (db.activation, ([1.0], ("relu", 0.1)), ValueError, "'leaky_relu', slope"),
        (db.activation, ([1.0], ("elu",)), ValueError, "'elu', alpha"),
        (db.activation, ([1.0], ("elu", np.inf)), ValueError, "parameter of name"),
        (db.activation, ([1.0], ("elu", "1")), TypeError, "parameter of name"),
        (db.activation, ([1.0], None), TypeError, "name"),
        (db.activation, (np.ones(2, "int32"), "relu"), TypeError, "int32"),
        (db.activation_backward, ([1.0], [1.0, 2.0], "relu"), ValueError, "dy has shape"),
        (db.activation_backward, (np.ones(1), np.ones(1, "f4"), "relu"), TypeError, "float32"),
    ],
)
def test_bad_arguments(operation, arguments, error, words):
    with pytest.raises(error, match=words):
        operation(*arguments)
