"""cumsum, against NumPy."""

import numpy as np
import pytest

import dnnbind as db
from dnnbind._backends.cuda.jit.launch import SMALL_PROBLEM
from tests.helpers.support import (
    DTYPES,
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    numpy_dtype,
    random_array,
    random_shape,
    random_values,
)


@pytest.mark.parametrize("seed", range(26))
def test_random_views(seed, device):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % len(DTYPES)]
    shape = random_shape(rng, rng.integers(1, 4), (1, 3, 8, 45))
    values = random_values(rng, shape, dtype, special=dtype not in FLOATS)
    axis = int(rng.integers(-len(shape), len(shape))) if seed % 3 else None
    expected = np.cumsum(as_float64(values) if dtype in FLOATS else values, axis)
    kind = dtype if dtype in FLOATS else expected.dtype.name
    out = any_out(rng, expected.shape, kind) if seed % 2 else None
    result = db.cumsum(any_view(rng, values), axis, out=out)
    if dtype in FLOATS:
        assert_close(result, expected, dtype, abs(expected).max())
    else:
        assert_same(result, expected)


# Each shape of thread group, along memory and across it; with one round, several, and in parts.
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300, 1), 1),
        ((300, 7), 1),
        ((40, 100), 1),
        ((3, 513), 1),
        ((2, 9000), 1),
        ((70_001,), 0),
        ((100, 12), 0),
        ((9000, 3), 0),
        ((SMALL_PROBLEM + 8,), 0),
        ((50_000, 21), 1),
        ((4100, 256), 1),
        ((4100, 256), 0),
        ((100, 10_500), 0),
        ((350_000, 3), 0),
        ((40, 700, 40), 1),
    ],
)
def test_lengths_along_and_across_memory(shape, axis, device):
    whole = np.random.default_rng(shape).integers(-9, 10, shape)
    t = db.asarray(whole.astype("float32"))
    assert_same(db.cumsum(t, axis), whole.cumsum(axis).astype("float32"))
    assert_same(db.cumsum(t, axis, out=t), whole.cumsum(axis).astype("float32"))


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("bool", None),
        ("int64", "int8"),
        ("float32", "int32"),
        ("float16", "float64"),
        ("int16", "bool"),
    ],
)
def test_dtypes(source, dtype, device):
    values = (np.random.default_rng(0).uniform(-99, 99, 40_000) * (np.arange(40_000) % 3)).astype(
        source
    )
    assert_same(db.cumsum(values, dtype=dtype), np.cumsum(values, dtype=dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_do_not_stall(dtype, device):
    expected = np.arange(1, 40_001, dtype="float32").astype(numpy_dtype(dtype))
    assert_same(db.cumsum(db.full(40_000, 1, dtype=dtype)), expected)


def test_nan_and_infinities_spread_forwards_only(device):
    values = np.ones(70_001, "float32")
    values[[5000, 60_000]] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(db.cumsum(values), values.cumsum())


def test_the_bits_repeat(device):
    t = db.asarray(random_array(np.random.default_rng(0), 70_001))
    assert len({db.cumsum(t).numpy().tobytes() for _ in range(3)}) == 1


def test_layouts_and_empty_operands(device):
    assert db.cumsum(db.zeros((2, 3, 4, 5), layout="NHWC"), 2).layout == "NHWC"
    assert [db.cumsum(db.zeros((0, 3)), axis).shape for axis in (0, None)] == [(0, 3), (0,)]
    assert db.cumsum(2.5).tolist() == [2.5]


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(whole_gpu):
    x = db.full((2**16 + 8, 2**15), 1, dtype="uint8")
    x[-2, -1] = 3
    assert db.cumsum(x, dtype="uint32")[-1].item() == x.size + 2
    assert db.cumsum(x, 0, dtype="uint8")[-1, -2:].tolist() == [8, 10]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.cumsum([1], 1), ValueError, "axis 1"),
        (lambda: db.cumsum([1], (0,)), TypeError, "axis"),
        (lambda: db.cumsum([1], dtype="float8_e4m3fn"), TypeError, "no arithmetic"),
        (
            lambda: db.cumsum(np.ones(2, "int8"), out=np.ones(2, "int8")),
            TypeError,
            "result is int64",
        ),
    ],
)
def test_bad_arguments(call, error, words, device):
    with pytest.raises(error, match=words):
        call()
