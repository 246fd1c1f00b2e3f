"""pad, against NumPy."""

import numpy as np
import pytest

import dnnbind as db
from tests.helpers.support import (
    DTYPES,
    any_out,
    any_view,
    assert_same,
    awkward_view,
    random_shape,
    random_values,
)

MODES = ("constant", "edge", "reflect", "wrap")


def numpy_pad(values, widths, mode, value=0):
    return np.pad(values, widths, mode, **{"constant_values": value} if mode == "constant" else {})


@pytest.mark.parametrize("seed", range(39))
def test_random_views(seed, device):
    rng, dtype, mode = np.random.default_rng(seed), DTYPES[seed % len(DTYPES)], MODES[seed % 4]
    values = random_values(rng, random_shape(rng, rng.integers(1, 5), (1, 2, 3, 8, 16)), dtype)
    widths = rng.choice([0, 1, 2, 11], (values.ndim, 2)) * rng.integers(2, size=(values.ndim, 1))
    expected = numpy_pad(values, widths, mode, 3)
    out = any_out(rng, expected.shape, dtype) if seed % 3 == 0 else None
    assert_same(db.pad(any_view(rng, values), widths, mode=mode, value=3, out=out), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_images(layout, mode, device):
    rng, widths = np.random.default_rng(0), ((0, 0), (0, 0), (1, 2), (3, 0))
    values = random_values(rng, (3, 16, 9, 10), "float16")
    result = db.pad(awkward_view(rng, values, layout), widths, mode=mode)
    assert result.layout == layout
    assert_same(result, numpy_pad(values, widths, mode))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("length", [1, 2, 3, 700])
def test_widths_larger_than_the_axis(length, mode, device):
    values = np.arange(length)
    assert_same(db.pad(values, (1500, 17), mode=mode), np.pad(values, (1500, 17), mode))


@pytest.mark.parametrize(
    "widths", [0, 1, (2,), (1, 2), [[1, 2]], ((1,), (2,)), np.array([[0, 1], [2, 3]], "uint8")]
)
def test_the_forms_of_widths(widths, device):
    values = np.arange(6).reshape(2, 3)
    assert_same(db.pad(values, widths), np.pad(values, np.asarray(widths, int)))


def test_widths_by_axis(device):
    values = np.arange(6).reshape(1, 2, 3)
    assert_same(db.pad(values, {-1: (1, 2), 1: 3}), np.pad(values, ((0, 0), (3, 3), (1, 2))))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint64", 2**64 - 1),
        ("int64", 1 - 2**63),
        ("uint8", 300),
        ("int8", 2.5),
        ("bool", True),
        ("float32", -0.0),
        ("bfloat16", -np.inf),
        ("float64", 0.1),
        ("float8_e4m3fn", 1e9),
    ],
)
def test_the_value_is_converted_as_by_full(dtype, value, device):
    assert_same(
        db.pad(db.zeros(2, dtype=dtype), 1, value=value)[::3], db.full(2, value, dtype=dtype)
    )


def test_the_value_makes_no_new_plan(device):
    x = db.asarray([1.0])
    first, second = (db.plan(db.pad, x, (0, 1), value=value) for value in (0.5, np.nan))
    assert first._bound is second._bound
    np.testing.assert_array_equal([first(x), second(x)], [[1, 0.5], [1, np.nan]])


def test_empty_operands_and_numbers(device):
    assert db.pad(db.zeros((0, 1)), ((1, 0), (0, 1)), value=2).tolist() == [[2, 2]]
    assert db.pad(db.zeros((0, 2)), ((0, 0), (1, 1)), mode="wrap").shape == (0, 4)
    assert [db.pad(2.5, 1, mode=mode).item() for mode in MODES] == [2.5] * 4


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(whole_gpu):
    x = db.full((2**16 + 8, 2**15), 1, dtype="uint8")
    x[-2, -1] = 3
    assert db.pad(x, 1, mode="reflect")[-3:, -2:].tolist() == [[3, 1], [1, 1], [3, 1]]
    assert db.pad(x, ((0, 1), (0, 0)), value=7)[-3:, -1].tolist() == [3, 1, 7]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.pad([1], -1), ValueError, "widths must be at least 0"),
        (lambda: db.pad([1], 1.0), TypeError, "widths"),
        (lambda: db.pad([1], "same"), TypeError, "widths"),
        (lambda: db.pad([1], (1, 2, 3)), ValueError, "widths must be a number"),
        (lambda: db.pad([[1]], ((1, 2),) * 3), ValueError, "2 such pairs"),
        (lambda: db.pad([[1]], ((1, 2), 3)), TypeError, "widths"),
        (lambda: db.pad([1], {0: 1, -1: 1}), ValueError, "twice"),
        (lambda: db.pad([1], 2**70), ValueError, "limit"),
        (lambda: db.pad([1], 1, mode="symmetric"), ValueError, "'reflect'"),
        (lambda: db.pad([1], 1, value=(1, 2)), TypeError, "value"),
        (lambda: db.pad(np.zeros(0), 1, mode="edge"), ValueError, "is empty"),
    ],
)
def test_bad_arguments(call, error, words, device):
    with pytest.raises(error, match=words):
        call()
