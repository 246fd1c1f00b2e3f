"""topk, against Python's sort, which is stable."""

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.support import (
    DTYPES,
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_same,
    random_shape,
    random_values,
)


def python_order(line, largest):
    numbers = [i for i, value in enumerate(line) if value == value]
    numbers.sort(key=line.__getitem__, reverse=largest)
    nans = [i for i, value in enumerate(line) if value != value]
    return nans + numbers if largest else numbers + nans


def assert_top(results, values, k, axis, largest):
    wide = as_float64(values) if values.dtype.name in FLOATS else values
    indices = np.apply_along_axis(lambda line: python_order(line.tolist(), largest)[:k], axis, wide)
    assert_same(results[1], indices.astype("int64"))
    assert_same(results[0], np.take_along_axis(values, indices, axis))


@pytest.mark.parametrize("seed", range(26))
def test_random_views(seed, device):
    rng, dtype, largest = np.random.default_rng(seed), DTYPES[seed % len(DTYPES)], seed % 2 == 0
    shape = list(random_shape(rng, rng.integers(1, 4), (1, 2, 5)))
    axis, k = int(rng.integers(-len(shape), len(shape))), int(rng.choice([1, 5, 37]))
    shape[axis] = (37, 2500)[seed // len(DTYPES)]
    values = random_values(rng, shape, dtype, special=seed % 4 < 3)
    shape[axis] = k
    out = (any_out(rng, shape, dtype), any_out(rng, shape, "int64")) if seed % 3 else None
    results = db.topk(any_view(rng, values), k, axis=axis, largest=largest, out=out)
    assert_top(results, values, k, axis, largest)


# Whole rows in a block; segments, at one level or several, with a remainder or not; a whole sort.
@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((600, 1), 1),
        ((3, 2048), 2048),
        ((530, 1000), 5),
        ((2, 2049), 1),
        ((2, 50_257), 50),
        ((131_072,), 255),
        ((9000,), 1023),
        ((2, 3000), 1024),
    ],
)
@pytest.mark.parametrize("largest", [False, True])
def test_lengths(shape, k, largest, device):
    rng = np.random.default_rng(shape)
    values = rng.integers(-shape[-1], shape[-1], shape).astype("float32") // 8
    values.flat[rng.integers(values.size, size=3)] = np.nan
    assert_top(db.topk(values, k, largest=largest), values, k, -1, largest)


@pytest.mark.parametrize("largest", [False, True])
def test_ties_and_rows_that_are_mostly_nan(largest, device):
    values = np.zeros((5, 5003), "float32")
    values[0, ::2], values[1], values[2], values[3] = -0.0, np.nan, np.nan, np.arange(5003)
    values[2, [700, 4000, 5002]] = np.inf, 1, -np.inf
    values[4] = -values[3]
    assert_top(db.topk(values, 9, largest=largest), values, 9, -1, largest)


def test_the_values_are_pytorchs(device):
    values = random_values(np.random.default_rng(0), (4, 100), "float32")
    for largest in (False, True):
        expected = torch.topk(torch.from_numpy(values), 99, largest=largest).values
        np.testing.assert_array_equal(db.topk(values, 99, largest=largest)[0], expected)


def test_layouts_and_empty_results(device):
    results = db.topk(db.zeros((2, 3, 4, 5), layout="NHWC"), 2, axis=1)
    assert [result.layout for result in results] == ["NHWC"] * 2
    for shape, k, expected in (((2, 3), 0, (2, 0)), ((0, 3), 2, (0, 2)), ((0,), 0, (0,))):
        assert [each.shape for each in db.topk(db.zeros(shape), k)] == [expected] * 2


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(whole_gpu):
    x = db.full(2**31 + 2**18 + 5, 1, dtype="float16")
    x[2**31 + 7], x[-1] = 3, 2
    assert [each.tolist() for each in db.topk(x, 3)] == [[3, 2, 1], [2**31 + 7, x.size - 1, 0]]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.topk([1, 2], 3), ValueError, "k must be at most 2"),
        (lambda: db.topk([1, 2], -1), ValueError, "k must be at least 0"),
        (lambda: db.topk([1, 2], 1.0), TypeError, "k must be an integer"),
        (lambda: db.topk([1, 2], 1, largest="no"), TypeError, "largest"),
        (lambda: db.topk(1.0, 1), ValueError, "axis -1"),
    ],
)
def test_bad_arguments(call, error, words, device):
    with pytest.raises(error, match=words):
        call()
