"""Products, against PyTorch and Python's integers."""

import math

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.compiler.checks import maker, steps_of
from tests.helpers.support import (
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    numpy_dtype,
)

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("dtype", "axis"), [("float16", 0), ("bfloat16", 1), ("float32", -1), ("float64", 1)]
)
def test_floats(dtype, axis):
    rng, shape = np.random.default_rng(0), (5, 8, 13)
    a = (rng.uniform(0.7, 1.4, shape) * rng.choice([-1, 1], shape)).astype(numpy_dtype(dtype))
    a[0, 0, 0], a[1, 1, 1], a[2, 2, 2] = 0, np.inf, np.nan
    expected = torch.from_numpy(as_float64(a)).prod(axis, keepdim=True).numpy()
    out = any_out(rng, expected.shape, dtype)
    assert db.prod(any_view(rng, a), axis, keepdims=True, out=out) is out
    assert_close(out, expected, dtype)


@pytest.mark.parametrize("length", [7, 300_001])
def test_integers_are_exact_and_wrap_round(length):
    a = np.random.default_rng(0).integers(-64, 64, length, "int8") | 1  # odd, so never 0
    values, counts = (each.tolist() for each in np.unique(a, return_counts=True))
    product = math.prod(pow(x, n, 2**64) for x, n in zip(values, counts, strict=True))
    assert_same(db.prod(a), np.uint64(product % 2**64).astype("int64"))


def test_dtypes():
    assert_same(db.prod(np.array([200, 200], "uint8")), np.uint64(40_000))
    assert_same(db.prod([100, 3], dtype="int8"), np.int8(44))
    assert_same(db.prod([2.9, -3.9], dtype="int32"), np.int32(-6))
    assert_same(db.prod([[2, 256], [2, 0]], 1, dtype="bool"), np.array([True, False]))
    assert_same(db.prod([True, True]), np.int64(1))


@pytest.mark.parametrize("dtype", ["bfloat16", "int64"])
def test_the_product_of_nothing_is_one(dtype):
    assert_same(db.prod(db.zeros((2, 0, 3), dtype=dtype), (0, 1)), np.ones(3, numpy_dtype(dtype)))
    assert db.prod(db.zeros((0, 3), dtype=dtype), 1).shape == (0,)


def test_a_compiled_product_is_not_taken_for_a_sum():
    def fn(x):
        powers = db.exp(x - db.max(x, 1, keepdims=True))
        return powers / db.prod(powers, 1, keepdims=True)

    assert "prod" in steps_of(fn, maker()(3, 4))
