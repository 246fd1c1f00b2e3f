"""Conversions between dtypes, beside plain Python."""

import math

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.support import DTYPES, FLOATS, INTEGERS, numpy_dtype

pytestmark = pytest.mark.usefixtures("device")

EDGES = [
    sign * (2**bits + d)
    for bits in (7, 8, 15, 16, 31, 32, 63, 64)
    for d in (-1, 0, 1)
    for sign in (1, -1)
]


def samples(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.array([n for n in (0, 1, -1, *EDGES) if limits.min <= n <= limits.max], dtype)
    values = [
        0.0,
        0.5,
        -0.5,
        1.5,
        2.5,
        -2.5,
        254.5,
        255.5,
        0.1,
        math.inf,
        -math.inf,
        math.nan,
        *EDGES,
    ]
    with np.errstate(over="ignore"):
        return np.array(values, "float64").astype(numpy_dtype(dtype))


def saturate(value, limits):
    return 0 if value != value else round(max(limits.min, min(limits.max, value)))


def test_known_values():
    assert db.asarray([-400, 300, 2.5, math.nan]).to(dtype="uint8").tolist() == [0, 255, 2, 0]
    assert db.asarray([3e9]).to(dtype="int32").item() == 2147483647
    assert (
        db.full(1, 3e9, dtype="int32").item() == db.asarray(3e9, dtype="int32").item() == 2**31 - 1
    )
    assert db.full(1, 2**63 - 1, dtype="int64").item() == 2**63 - 1


def test_huge_python_integers():
    assert db.asarray([2**63 + 1, 1, -1, 10**30], dtype="uint64").tolist() == [
        2**63 + 1,
        1,
        0,
        2**64 - 1,
    ]
    assert db.full(1, 10**20, dtype="float64").item() == 1e20
    with pytest.raises(ValueError, match="too large for int64"):
        db.asarray([2**63])


@pytest.mark.parametrize("source", DTYPES)
def test_to_integers_rounds_to_even_and_saturates(source):
    values = samples(source)
    numbers = [float(v) if source in FLOATS else int(v) for v in values]
    t = db.asarray(values)
    for target in INTEGERS:
        assert t.to(dtype=target).tolist() == [saturate(n, np.iinfo(target)) for n in numbers], (
            target
        )
    assert t.to(dtype="bool").tolist() == [n != 0 for n in numbers]


@pytest.mark.parametrize("source", DTYPES)
def test_to_floats_rounds_to_nearest(source):
    values = samples(source)
    exact = torch.tensor([float(v) for v in values], dtype=torch.float64)
    for target in FLOATS:
        actual = db.asarray(values).to(dtype=target).numpy()
        expected = exact.to(getattr(torch, target)).double().numpy()
        assert actual.dtype == numpy_dtype(target)
        np.testing.assert_array_equal(actual.astype("float64"), expected, err_msg=target)


@pytest.mark.parametrize("target", ["float16", "bfloat16"])
def test_rounding_to_half_types_over_random_bits(target):
    values = np.random.default_rng(0).integers(2**32, size=100_000, dtype="uint32").view("float32")
    expected = torch.from_numpy(values).to(getattr(torch, target)).float().numpy()
    actual = db.asarray(values).to(dtype=target).to(dtype="float32").numpy()
    np.testing.assert_array_equal(actual, expected)
