"""Reductions against PyTorch and NumPy in float64, and max_argmax against a plain loop."""

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind._backends.cuda.jit.launch import SMALL_PROBLEM
from tests.helpers.support import (
    DTYPES,
    FLOATS,
    INTEGERS,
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

pytestmark = pytest.mark.usefixtures("device")

# Around a few threads', a warp's and a block's share; then enough for several blocks.
LENGTHS = (1, 2, 21, 32, 33, 255, 256, 257, 1024, 4097, 70_001, 262_144)


def first_maximum(values):
    best = 0
    for i, value in enumerate(values):
        if value != value:
            return i
        if value > values[best]:
            best = i
    return best


def assert_argmax(results, values, axis):
    wide = as_float64(values) if values.dtype.name in FLOATS else values
    indices = np.apply_along_axis(lambda line: first_maximum(line.tolist()), axis, wide)
    maxima = np.take_along_axis(values, np.expand_dims(indices, axis), axis).reshape(indices.shape)
    assert_same(results[1], indices.astype("int64").reshape(results[1].shape))
    assert results[0].dtype == values.dtype
    exact = as_float64 if values.dtype.name in FLOATS else np.asarray
    np.testing.assert_array_equal(exact(results[0]), exact(maxima).reshape(results[0].shape))


@pytest.mark.parametrize("seed", range(48))
def test_random_sums_and_means(seed):
    rng, dtype, name = np.random.default_rng(seed), FLOATS[seed % 4], ("sum", "mean")[seed % 3 == 0]
    values = random_array(rng, random_shape(rng, rng.integers(1, 5), (1, 2, 3, 8, 20)), dtype)
    axes = rng.permutation(values.ndim)[: rng.integers(1, values.ndim + 1)] - values.ndim * (
        seed % 2
    )
    axes, keepdims = tuple(axes.tolist()), bool(rng.integers(2))
    exact = torch.from_numpy(as_float64(values))
    expected = getattr(exact, name)(axes, keepdim=keepdims)
    out = any_out(rng, expected.shape, dtype) if seed % 5 < 2 else None
    result = getattr(db, name)(any_view(rng, values), axes, keepdims=keepdims, out=out)
    assert_close(result, expected, dtype, float(getattr(exact.square(), name)(axes).max()) ** 0.5)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize(("others", "axis"), [(5, 1), (3, 0), (12, 0)])
def test_lengths_along_and_across_memory(length, others, axis):
    shape = (others, length) if axis else (length, others)
    values = np.random.default_rng(length).integers(-50, 51, shape).astype("float32")
    assert_same(db.sum(values, axis), values.astype("int64").sum(axis).astype("float32"))
    values.swapaxes(0, axis)[length // 2 :: max(length // 3, 1), 0] = np.nan
    values.swapaxes(0, axis)[-1, 1] = 51
    assert_argmax(db.max_argmax(values, axis), values, axis)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("length", [6, 21, 100, 256, 258, 70_001])
@pytest.mark.parametrize("axis", [0, 1])
def test_problems_large_enough_for_a_fitted_kernel(length, axis, dtype):
    others = SMALL_PROBLEM // length // 4 * 4 + 4
    shape = (others, length) if axis else (length, others)
    whole = np.random.default_rng(length).integers(-9, 10, shape)
    values = db.asarray(whole.astype(dtype))
    assert_same(db.sum(values, axis), whole.sum(axis).astype(dtype))
    maxima, indices = db.max_argmax(values, axis)
    assert_same(maxima, whole.max(axis).astype(dtype))
    assert_same(indices, whole.argmax(axis))


@pytest.mark.parametrize("rows", [127, 128, 129, 1000])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_short_rows_in_several_blocks(rows, dtype):
    shape = SMALL_PROBLEM // 21 // 128 * 128 + 128 + rows, 21  # enough for the staged kernel
    values = random_values(np.random.default_rng(rows), shape, dtype)
    assert_argmax(db.max_argmax(values, -1), values, -1)


@pytest.mark.parametrize("seed", range(39))
def test_random_max_argmax(seed):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % len(DTYPES)]
    values = random_values(rng, random_shape(rng, rng.integers(1, 4), (1, 3, 4, 8, 45)), dtype)
    axis, keepdims = int(rng.integers(-values.ndim, values.ndim)), seed % 2 == 0
    shape = np.empty(values.shape, bool).any(axis, keepdims=keepdims).shape
    out = (any_out(rng, shape, dtype), any_out(rng, shape, "int64")) if seed % 3 else None
    results = db.max_argmax(any_view(rng, values), axis, keepdims=keepdims, out=out)
    assert (results[0].shape, results is out or out is None) == (shape, True)
    assert_argmax(results, values, axis)


def draw(seed, dtypes=DTYPES):
    """Return values of some dtype, and an axis, a tuple of them or None."""
    rng, dtype = np.random.default_rng(seed), dtypes[seed % len(dtypes)]
    values = random_values(rng, random_shape(rng, rng.integers(1, 4), (1, 3, 8, 20)), dtype)
    axes = tuple(rng.permutation(values.ndim)[: rng.integers(1, values.ndim + 1)].tolist())
    return rng, values, (None, axes[0] - values.ndim, axes)[seed // 2 % 3]


def exactly(values):
    return as_float64(values) if values.dtype.name in FLOATS else np.asarray(values)


@pytest.mark.parametrize("seed", range(26))
def test_random_maxima_and_minima(seed):
    (rng, values, axis), name, keepdims = draw(seed), ("max", "min")[seed // 13], seed % 3 == 0
    expected = getattr(np, name)(exactly(values), axis, keepdims=keepdims)
    out = any_out(rng, expected.shape, values.dtype.name) if seed % 2 else None
    result = getattr(db, name)(any_view(rng, values), axis, keepdims=keepdims, out=out)
    assert result.dtype == values.dtype
    np.testing.assert_array_equal(exactly(result), expected, strict=True)


def test_the_extremes_of_a_type_are_found():
    for values in (np.full(300, np.inf), np.full(300, 2**64 - 1, "uint64"), np.ones(300, "bool")):
        assert db.min(values).item() == values[0]
    assert db.max(np.full(300, -np.inf)).item() == -np.inf


@pytest.mark.parametrize("seed", range(13))
def test_random_argmax(seed):
    (rng, values, axis), keepdims = draw(seed), seed % 3 == 0
    axis = None if isinstance(axis, tuple) else axis
    expected = np.argmax(exactly(values), axis, keepdims=keepdims)
    out = any_out(rng, expected.shape, "int64") if seed % 2 else None
    assert_same(db.argmax(any_view(rng, values), axis, keepdims=keepdims, out=out), expected)


def test_argmax_counts_in_row_major_order():
    t = db.asarray([[0.0, 0.0, 5.0], [5.0, 0.0, 0.0]])
    assert [db.argmax(view).item() for view in (t, t.T, t[::-1], t[0, 0])] == [2, 1, 0, 0]


def test_a_list_does_not_adopt_the_dtype_of_out():
    assert db.argmax([0.1, 0.2], out=np.zeros((), "int64")) == 1
    assert db.sum([0.7, 1.7], dtype="int64", out=np.zeros((), "int64")) == 1
    assert db.sum([0.1, 0.2], dtype="float64").item() == 0.1 + 0.2


@pytest.mark.parametrize("seed", range(9))
def test_sums_and_means_of_integers(seed):
    rng, values, axis = draw(seed, ("bool", *INTEGERS))
    given, floats = any_view(rng, values), as_float64(values)
    assert_same(db.sum(given, axis), values.sum(axis))
    assert_close(db.mean(given, axis), floats.mean(axis), "float64", abs(floats).max())


@pytest.mark.parametrize(
    ("source", "dtype"),
    [("int64", "int8"), ("int8", "uint32"), ("uint8", "bool"), ("float32", "int16")],
)
def test_an_integer_dtype_wraps_and_truncates(source, dtype):
    values = np.random.default_rng(0).uniform(-120 * (source != "uint8"), 120, (70, 300))
    values = values.astype(source)
    assert_same(db.sum(values, 1, dtype=dtype), values.sum(1, dtype))
    if dtype != "bool":
        assert_same(db.mean(values, 1, dtype=dtype), values.mean(1, dtype))


@pytest.mark.parametrize(
    ("source", "dtype"),
    [("float16", "float32"), ("float32", "float64"), ("float64", "bfloat16"), ("int32", "float32")],
)
def test_a_floating_point_dtype(source, dtype):
    values = np.random.default_rng(0).uniform(0, 1000, (3, 5000)).astype(source)
    assert_close(db.sum(values, 1, dtype=dtype), as_float64(values).sum(1), dtype)
    assert_close(db.mean(values, 1, dtype=numpy_dtype(dtype)), as_float64(values).mean(1), dtype)
    assert db.sum(values, 1).dtype == values[:, :1].sum(1).dtype


def test_a_long_sum_of_integers_is_exact():
    values = random_values(np.random.default_rng(0), SMALL_PROBLEM, "int64")
    assert_same(db.sum(values), values.sum())
    assert db.sum(values > 0).item() == np.count_nonzero(values > 0)


@pytest.mark.parametrize("seed", range(14))
def test_random_variances(seed):
    rng, values, axis = draw(seed, (*FLOATS, "bool", "uint8", "int64"))
    values = np.where(np.isfinite(as_float64(values)), values, values.dtype.type(1))
    dtype, keepdims = values.dtype.name if values.dtype.name in FLOATS else "float64", seed % 3 == 0
    ddof = seed % 2 if values.size > np.size(values.max(axis)) else 0
    expected = as_float64(values).var(axis, ddof=ddof, keepdims=keepdims)
    out = any_out(rng, expected.shape, dtype) if seed % 2 else None
    result = db.var(any_view(rng, values), axis, ddof=ddof, keepdims=keepdims, out=out)
    assert_close(result, expected, dtype, 0.01)


@pytest.mark.parametrize(("dtype", "center"), [("float32", 1e4), ("float64", 1e9)])
@pytest.mark.parametrize(
    ("shape", "axis"), [((50, 7), 1), ((SMALL_PROBLEM,), 0), ((4096, 256), 0), ((50_000, 21), 1)]
)
def test_a_large_mean_does_not_spoil_the_variance(shape, axis, dtype, center):
    values = np.random.default_rng(0).normal(center, 1, shape).astype(dtype)
    expected = (as_float64(values) - center).var(axis)
    np.testing.assert_allclose(db.var(values, axis), expected, 1e-5 if center < 1e5 else 1e-9)


def test_variances_that_are_not_numbers():
    values = [[np.inf, 1], [1, -np.inf], [np.nan, 1], [3e38, 3e38], [1, 3]]
    np.testing.assert_array_equal(db.var(values, 1), [np.nan, np.nan, np.nan, 0, 1])
    np.testing.assert_array_equal(db.var(values, 1, ddof=3)[3:], [np.nan, np.inf])
    assert db.var(2.5).item() == 0


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(whole_gpu):
    x = db.full((2**16 + 8, 2**15), 1, dtype="int8")
    x[-2, -1], x[-1, 0] = 3, -1
    assert (db.sum(x).item(), db.max(x).item(), db.min(x).item()) == (x.size, 3, -1)
    assert db.argmax(x).item() == x.size - 2**15 - 1
    assert db.argmax(x.T).item() == x.size - 2
    assert db.var(x).item() == pytest.approx(8 / x.size, 1e-6)


def test_the_lowest_value_is_a_maximum_too():
    for values in (np.full(300, -np.inf), np.full(300, -128, "int8"), np.zeros(300, "bool")):
        assert [each.item() for each in db.max_argmax(values, 0)] == [values[0], 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_do_not_stall(dtype):
    count = 5000 if dtype == "float16" else 4096
    assert db.sum(db.full((count, 2), 1, dtype=dtype), 0).tolist() == [count] * 2
    assert db.mean(db.full(count, 1024, dtype=dtype)).item() == 1024


def test_float32_does_not_stall():
    assert db.sum(db.full((2**24 + 2048, 2), 1), 0).tolist() == [2**24 + 2048] * 2


def test_nan_and_infinities_in_sums():
    values = [[np.inf, 1], [np.inf, -np.inf], [np.nan, 1]]
    np.testing.assert_array_equal(db.sum(values, 1), [np.inf, np.nan, np.nan])


def test_a_sum_repeats_its_bits():
    t = db.asarray(random_array(np.random.default_rng(0), 1 << 20))
    assert len({db.sum(t).item() for _ in range(5)}) == 1


def test_no_axis_and_all_axes():
    assert db.sum([[1.0, 2.0]], ()).tolist() == [[1, 2]]
    assert db.sum([[1.0, 2.0]], keepdims=True).tolist() == [[3]]
    assert db.mean(2.5).item() == 2.5


def test_keepdims_keeps_the_layout():
    x = db.zeros((2, 3, 4, 5), layout="NHWC")
    results = db.mean(x, (2, 3), keepdims=True), *db.max_argmax(x, 1, keepdims=True)
    assert [result.layout for result in results] == ["NHWC"] * 3


def test_empty_operands():
    nothing = db.zeros((0, 3))
    assert db.sum(nothing, 0, out=db.full(3, np.nan)).tolist() == [0, 0, 0]
    assert db.sum(nothing).item() == 0
    assert_same(db.sum(db.zeros(0, dtype="uint8")), np.uint64(0))
    assert db.mean(nothing, 1).shape == db.max_argmax(nothing, 1)[1].shape == (0,)
    for operation in (db.mean, db.max_argmax, db.max, db.min, db.argmax, db.var):
        with pytest.raises(ValueError, match=r"axis 0 of shape \(0, 3\) is empty"):
            operation(nothing, 0)


def test_a_pair_of_host_arrays_is_filled():
    records = np.zeros(2, [("value", "f4"), ("index", "i8")])
    db.max_argmax(db.asarray([[1.0, 5.0], [7.0, 2.0]]), 1, out=(records["value"], records["index"]))
    assert records.tolist() == [(5, 1), (7, 0)]


A, V, N = np.ones((2, 2), "float32"), np.zeros(2, "float32"), np.zeros(2, "int64")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.sum(A, 2), ValueError, "axis 2"),
        (lambda: db.sum(A, (0, -2)), ValueError, "twice"),
        (lambda: db.sum(A, 1.0), TypeError, "axis"),
        (lambda: db.sum(A, dtype="complex64"), TypeError, "dtype complex64"),
        (lambda: db.sum(A, dtype="float8_e5m2"), TypeError, "no arithmetic"),
        (lambda: db.sum(A > 0, 0, out=V), TypeError, "the result is int64"),
        (lambda: db.mean(A, dtype=bool), TypeError, "dtype is bool"),
        (lambda: db.var(A, ddof=1.0), TypeError, "ddof"),
        (lambda: db.max(A, (1, 1)), ValueError, "twice"),
        (lambda: db.argmax(A, (0, 1)), TypeError, "axis"),
        (lambda: db.sum(A, 0, out=(V,)), TypeError, "not a tuple"),
        (lambda: db.sum(A, 0, out=()), TypeError, "not a tuple"),
        (lambda: db.max_argmax(A, (0, 1)), TypeError, "axis"),
        (lambda: db.max_argmax(A, 0, out=V), TypeError, "tuple of 2"),
        (lambda: db.max_argmax(A, 0, out=(V, N, N)), TypeError, "tuple of 2"),
        (lambda: db.max_argmax(A, 0, out=(V, N.astype("int32"))), TypeError, "int32"),
        (lambda: db.max_argmax(A.astype("int64"), 0, out=(N, N)), ValueError, "share memory"),
        (lambda: db.max_argmax([[1, 2]], 0, out=(N, N.view(">i8"))), ValueError, "share memory"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
    assert not V.any()
    assert not N.any()
