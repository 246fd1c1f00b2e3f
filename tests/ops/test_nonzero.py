"""nonzero, against NumPy."""

import numpy as np
import pytest

import dnnbind as db
from tests.helpers.support import (
    DTYPES,
    any_view,
    assert_same,
    random_shape,
    random_values,
)


def assert_nonzero(results, values):
    assert type(results) is tuple
    for result, expected in zip(results, np.nonzero(values), strict=True):
        assert_same(result, expected)


@pytest.mark.parametrize("seed", range(13))
def test_random_views(seed, device):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed]
    values = random_values(rng, random_shape(rng, rng.integers(1, 5), (1, 3, 8, 21)), dtype)
    values[rng.random(values.shape) < 0.5] = 0
    assert_nonzero(db.nonzero(any_view(rng, values)), values)


@pytest.mark.parametrize("length", [1, 31, 32, 1023, 1024, 1025, 70_001])
@pytest.mark.parametrize("share", [0, 0.01, 1])
def test_lengths_and_densities(length, share, device):
    values = np.random.default_rng(length).random(length) < share
    assert_nonzero(db.nonzero(values), values)


def test_nan_is_not_zero(device):
    assert db.nonzero([np.nan, -0.0, 1e-45, 0.0])[0].tolist() == [0, 2]


def test_empty_operands(device):
    assert_nonzero(db.nonzero(db.zeros((3, 0))), np.zeros((3, 0)))


def test_a_plan_gives_results_of_any_length(device):
    stream, plan = db.Stream(), db.plan(db.nonzero, db.TensorSpec((3,), "int64"))
    for values in ([0, 0, 0], [0, 1, 0], [1, 1, 1]):
        assert_nonzero(results := plan(db.asarray(values), stream=stream), values)
    assert results[0].stream == stream


def test_the_result_holds_memory_for_its_own_length_only(device):
    mask = db.zeros(70_001, dtype="bool")
    mask[5] = True
    before = db.memory_info().used
    (found,) = db.nonzero(mask)
    assert (found.tolist(), db.memory_info().used - before < 100_000) == ([5], True)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(whole_gpu):
    x = db.zeros((2**16 + 8, 2**15), dtype="bool")
    x[0, 3] = x[-2, -1] = True
    assert [each.tolist() for each in db.nonzero(x)] == [[0, 2**16 + 6], [3, 2**15 - 1]]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.nonzero(1), ValueError, "needs an axis"),
        (lambda: db.capture(db.nonzero, [1]), db.NotSupportedError, "nonzero.*cannot be captured"),
    ],
)
def test_bad_arguments(call, error, words, device):
    with pytest.raises(error, match=words):
        call()
