"""scatter, against a plain loop."""

import numpy as np
import pytest

import dnnbind as db
from tests.compiler.checks import maker, steps_of
from tests.helpers.support import (
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    numpy_dtype,
    random_shape,
    random_values,
)
from tests.helpers.torch_layers import scattered

pytestmark = pytest.mark.usefixtures("device")

CASES = {
    None: ("bool", "uint8", "bfloat16", "float32", "int64"),
    "add": ("int16",),
    "multiply": ("int8", "float64"),
    "max": ("int32", "float16"),
    "min": ("uint64", "float32"),
}
PAIRS = [(reduce, dtype) for reduce, dtypes in CASES.items() for dtype in dtypes]


@pytest.mark.parametrize("seed", range(len(PAIRS)))
def test_random_views(seed):
    rng, (reduce, dtype) = np.random.default_rng(seed), PAIRS[seed]
    shape = random_shape(rng, rng.integers(1, 4), (3, 8, 16))
    axis = int(rng.integers(-len(shape), len(shape)))
    indices = rng.integers(-shape[axis], shape[axis], (3, 4) if seed % 2 else 12)
    a, values = (
        random_values(rng, each, dtype)
        for each in (shape, np.empty(shape).take(indices, axis).shape)
    )
    given = [any_view(rng, each) for each in (a, indices, values)]
    out = (None, given[0], any_out(rng, shape, dtype))[seed % 3]
    result = db.scatter(*given, axis=axis, reduce=reduce, out=out)
    assert out is None or result is out
    if reduce and dtype in FLOATS:
        expected = scattered(as_float64(a), indices, as_float64(values), axis, reduce)
        assert_close(result, expected, dtype)
    else:
        assert_same(result, scattered(a, indices, values, axis, reduce))


@pytest.mark.parametrize("reduce", [None, "multiply", "max", "min"])
def test_rows_that_are_hit_many_times(reduce):
    """The runs cover nodes of two levels of the tree."""
    rng = np.random.default_rng(0)
    indices = (rng.random(5000) ** 4 * 5).astype("int64")
    a, values = (rng.integers(-(2**30), 2**30, (n, 8), "int32") | 1 for n in (6, 5000))
    result = db.scatter(a, indices, values, reduce=reduce)
    assert_same(result, scattered(a, indices, values, 0, reduce))


def test_the_last_index_in_row_major_order_wins():
    indices, values = db.asarray([[1, 0], [0, 1]]).T, db.asarray([[1, 2], [3, 4]]).T
    assert db.scatter([0, 0, 7], indices, values).tolist() == [2, 4, 7]
    assert db.scatter([0, 0, 7], -1, 5).tolist() == [0, 0, 5]


@pytest.mark.parametrize(
    ("reduce", "merged"), [(None, 3), ("multiply", 15), ("max", 5), ("min", 3)]
)
def test_an_index_that_the_host_cannot_see(reduce, merged):
    """The strays come before and after a valid index, and alone."""
    indices = db.asarray([-9] * 40 + [0, 1] + [-9] * 40 + [4])
    values = np.where(abs(indices.numpy()) < 2, 3, 7)
    for dtype, first, last in (("float16", np.nan, np.nan), ("int32", merged, 5)):
        given = db.full(4, 5, dtype=dtype), indices, db.asarray(values.astype(dtype))
        graph = db.capture(lambda *arrays: db.scatter(*arrays, reduce=reduce), *given)
        np.testing.assert_equal(graph().tolist(), [first, merged, 5, last])


def test_a_stray_index_leaves_bool_unchanged():
    given = db.asarray([False, True]), db.asarray([-3, 2]), db.asarray([True, False])
    assert db.capture(db.scatter, *given)().tolist() == [False, True]


def test_float8_keeps_its_bits():
    codes = np.arange(256, dtype="uint8").view(numpy_dtype("float8_e5m2"))
    assert_same(db.scatter(codes, np.arange(256)[::-1], codes), codes[::-1])


def test_empty_operands():
    assert db.scatter([1.0, 2.0], [], []).tolist() == [1, 2]
    assert db.scatter(db.zeros((2, 0)), [1], 1, reduce="min").shape == (2, 0)


def test_compiled_scatters_that_differ_in_the_rule_stay_apart():
    def fn(a, indices, values):
        return [db.scatter(a * 2, indices, values, reduce=reduce) for reduce in (None, "max")]

    make = maker()
    assert steps_of(fn, make(4, 8), db.asarray([3, 0, 3]), make(3, 8)).count("scatter") == 2


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.scatter([1], [0], [1], reduce="mean"), ValueError, "reduce.*multiply"),
        (lambda: db.scatter([True], [0], [True], reduce="max"), TypeError, "a is bool"),
        (lambda: db.scatter(np.ones(2, "uint8"), [0], [0.5]), TypeError, "entry of values"),
        (lambda: db.scatter([1, 2], [0], [1, 2]), ValueError, r"values has shape \(2,\)"),
        (lambda: db.scatter([1, 2], [2], 1), IndexError, "index 2"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
