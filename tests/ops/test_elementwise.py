"""Arithmetic and Tensor's operators, against PyTorch in float64."""

import operator

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind._dispatch.plan import plan_cache
from tests.helpers.support import (
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    numpy_dtype,
    random_array,
    random_shape,
)

pytestmark = pytest.mark.usefixtures("device")

OPERATIONS = {
    db.add: operator.add,
    db.subtract: operator.sub,
    db.multiply: operator.mul,
    db.divide: operator.truediv,
    db.power: operator.pow,
}
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, -2.0, 0.25, 3.0]


def exact(array):
    return torch.from_numpy(as_float64(array))


@pytest.mark.parametrize("seed", range(40))
def test_random_broadcasts(seed):
    rng = np.random.default_rng(seed)
    dtype, (operation, reference) = FLOATS[seed % 4], list(OPERATIONS.items())[seed % 5]
    shape = random_shape(rng, rng.integers(5))
    partial = tuple(n if rng.random() < 0.6 else 1 for n in shape[rng.integers(len(shape) + 1) :])
    shapes = (shape, partial) if rng.random() < 0.5 else (partial, shape)
    a, b = (rng.uniform(0.5, 2, each).astype(numpy_dtype(dtype)) for each in shapes)
    out = any_out(rng, shape, dtype) if seed % 3 == 0 else None
    result = operation(any_view(rng, a), any_view(rng, b), out=out)
    assert out is None or result is out
    assert_close(result, reference(exact(a), exact(b)), dtype, scale=0.01)


@pytest.mark.parametrize("length", [1, 3, 4, 5, 1023, 1024, 1025, 2049])
def test_a_vector_per_column_and_per_row(length):
    rng = np.random.default_rng(length)
    matrix, per_column, per_row = (random_array(rng, shape) for shape in ((7, length), length, 7))
    assert_same(db.multiply(matrix, per_column), matrix * per_column)
    assert_same(db.divide(matrix, db.asarray(per_row)[:, None]), matrix / per_row[:, None])


@pytest.mark.parametrize("operation", OPERATIONS)
def test_special_values(operation):
    values = np.array(SPECIAL, "float32")
    expected = OPERATIONS[operation](exact(values)[:, None], exact(values))
    assert_close(operation(values[:, None], values), expected, "float32")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("exponent", [*range(-5, 6), 0.5, -0.5, 0.75, -2.5, 7.5, np.inf, np.nan])
def test_powers(exponent, dtype):
    values = np.array(SPECIAL, dtype)
    assert_close(db.power(values, exponent), exact(values) ** float(exponent), dtype)


@pytest.mark.parametrize("exponent", [-4, -3.9, -3, -2, -1.5, -0.1, 1 / 3, 0.75, 2.2, 3, 3.9, 4])
def test_powers_are_within_four_ulps_over_the_whole_range(exponent):
    bits = np.random.default_rng(0).integers(1, 0x7F800000, 200_000).astype("uint32")
    values = bits.view("float32")
    expected = (exact(values) ** float(np.float32(exponent))).float()
    np.testing.assert_array_max_ulp(db.power(values, exponent).numpy(), expected.numpy(), 4)


def test_scalars_are_not_rounded_to_the_data_type():
    half = db.asarray([0.5], dtype="float16")
    assert_same(half * 65536, np.array([32768], "float16"))
    assert_same(db.divide(half, np.float64(2**-16)), np.array([32768], "float16"))
    assert_same(db.multiply([0.5], 65536, out=half), np.array([32768], "float16"))
    assert db.add(np.zeros(1), 0.1).item() == 0.1
    assert_same(db.add(np.zeros(1, "float32"), 1e300), np.array([np.inf], "float32"))


def test_a_new_scalar_needs_no_new_plan():
    x = db.asarray([1.0])
    x * 7
    misses = plan_cache().misses
    results = [(x * factor).item() for factor in (0.0, -0.0, 2, np.nan)]
    assert repr(results) == "[0.0, -0.0, 2.0, nan]"
    assert plan_cache().misses == misses


def test_lists_and_numbers_find_a_dtype():
    assert_same(db.multiply([1, 2], 0.5), np.array([0.5, 1], "float32"))
    assert_same(db.add(np.ones(2), [1, 2]), np.array([2.0, 3.0]))
    assert_same(db.power([4, 9], 0.5), np.array([2, 3], "float32"))
    for two in (2, np.int64(2), np.float16(2), np.float64(2)):
        assert_same(db.multiply([1.5], two), np.array([3], "float32"))
    for a, b in ((3.0, 1), (3, 1.0), (np.int64(3), np.float32(1))):
        assert_same(db.subtract(a, b), np.float32(2))
    assert_same(db.subtract(3.0, np.float64(1)), np.float64(2))


@pytest.mark.parametrize("apply", [*OPERATIONS.values(), operator.matmul])
def test_operators(apply, device):
    a, b = np.array([[1.0, 2.0], [4.0, 8.0]]), np.array([[2.0, 1.0], [1.0, 2.0]])
    others = [b] if apply is operator.matmul else [b, 2, np.float32(0.5)]
    for other in others:
        forward, backward = apply(db.asarray(a), other), apply(other, db.asarray(a))
        assert (type(backward), backward.device) == (db.Tensor, device)
        assert_close(forward, apply(a, other), "float64")
        assert_close(backward, apply(other, a), "float64")
    t = db.asarray(a, copy=True)
    alias, in_place = t[...], getattr(operator, f"i{apply.__name__}")
    assert in_place(t, b) is t
    assert_close(alias, apply(a, b), "float64")


def test_negation():
    assert_same(-db.asarray([0.0, -1.5]), np.array([-0.0, 1.5], "float32"))


def test_out_may_overlap_an_operand():
    values = np.arange(2500, dtype="float32").reshape(50, 50)
    t = db.asarray(values, copy=True)
    t += t.T
    t[1:] -= t[:-1]
    t *= t[7]
    expected = values + values.T
    expected[1:] = expected[1:] - expected[:-1]
    assert_same(t, expected * expected[7])


def test_in_place_arithmetic_takes_no_copy():
    t = db.full(1 << 24, 1)
    db.release_memory()
    before = db.memory_info().reserved
    t[...] += 1
    assert db.memory_info().reserved == before
    assert t[-1].item() == 2


def test_the_result_keeps_the_first_operands_order():
    last, first = (db.zeros((2, 3, 4, 5), layout=layout) for layout in ("NHWC", "NCHW"))
    results = last + first, first + last, 2 * last, db.zeros(5) * last
    assert [result.layout for result in results] == ["NHWC", "NCHW", "NHWC", "NHWC"]
    assert (db.zeros((2, 1, 4, 5), layout="NHWC") + 1).layout == "NHWC"
    assert (db.zeros((2, 3)).T + 1).strides == (1, 3)


def test_empty_operands():
    assert (db.zeros((0, 3)) + db.zeros(3)).shape == (0, 3)
    assert (db.zeros((2, 1)) ** db.zeros(0)).shape == (2, 0)


@pytest.mark.parametrize(
    ("a", "b", "error", "words"),
    [
        (np.ones(2), np.ones(3), ValueError, r"\(2,\) and \(3,\)"),
        (np.ones(2), np.ones(2, "float32"), TypeError, "b is float32, but a is float64"),
        (np.ones(2, "int32"), 0.5, TypeError, "int32.*asarray"),
        ([True], [False], TypeError, "a is bool"),
        (np.ones(2), "2", TypeError, "str"),
        (np.ones(2), 1j, TypeError, "complex"),
        (np.ones(2), 10**400, ValueError, "too large"),
    ],
)
def test_bad_arguments(a, b, error, words):
    with pytest.raises(error, match=words):
        db.add(a, b)


def test_in_place_cannot_grow():
    t = db.zeros(3)
    with pytest.raises(ValueError, match=r"\(3,\).*\(2, 3\)"):
        t += np.ones((2, 3), "float32")
    assert t.tolist() == [0, 0, 0]
