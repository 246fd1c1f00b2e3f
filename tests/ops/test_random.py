"""Random numbers, against a Philox in plain integers, and against SciPy's distributions."""

import math

import numpy as np
import pytest
from scipy import stats

import dnnbind as db
from dnnbind._dispatch.cache import plan_cache
from tests.helpers.philox import philox
from tests.helpers.support import FLOATS, any_out, as_float64, assert_close, assert_same

pytestmark = pytest.mark.usefixtures("device")

DRAWS = (db.random_uniform, db.random_normal)
DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def uniform(seed, position, dtype):
    number = philox(seed % 2**64, 2 * 2**64 + position // 2) >> 64 * (position % 2) & 2**64 - 1
    dropped = max(64 - max(DIGITS[dtype], 24), number.bit_length() - DIGITS[dtype])
    return (number >> dropped << dropped) / 2**64


def normal(seed, position):
    second, first = divmod(philox(seed % 2**64, 3 * 2**64 + position // 2), 2**64)
    wave = math.sin if position % 2 else math.cos
    return math.sqrt(-2 * math.log((first | 1) / 2**64)) * wave(math.tau * second / 2**64)


@pytest.mark.parametrize(
    ("dtype", "seed"), list(zip(FLOATS, (0, -5, 2**64 - 1, 2**40), strict=True))
)
def test_the_numbers_follow_their_definition(dtype, seed):
    shape, positions = (3, 5, 7), range(105)
    out = any_out(np.random.default_rng(FLOATS.index(dtype)), shape, dtype)
    assert db.random_uniform(shape, seed=seed, dtype=dtype, out=out) is out
    assert as_float64(out).ravel().tolist() == [uniform(seed, i, dtype) for i in positions]
    db.random_normal(shape, seed=seed, dtype=dtype, out=out)
    assert_close(out, np.reshape([normal(seed, i) for i in positions], shape), dtype, scale=4)


def test_a_position_has_one_number_in_any_shape():
    many = db.random_uniform(70_001, seed=3).numpy()
    assert many[-3:].tolist() == [uniform(3, i, "float32") for i in range(69_998, 70_001)]
    assert_same(db.random_uniform((9, 11), seed=3), many[:99].reshape(9, 11))
    assert_same(db.random_uniform((), seed=3), many[0])
    assert db.random_normal((2, 0), seed=3).shape == (2, 0)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_half_types_never_reach_one(dtype):
    values = as_float64(db.random_uniform(100_000, seed=0, dtype=dtype))
    assert (values.min() >= 0, values.max()) == (True, 1 - 2.0 ** -DIGITS[dtype])


@pytest.mark.parametrize(("draw", "name"), list(zip(DRAWS, ("uniform", "norm"), strict=True)))
def test_distributions(draw, name):
    assert stats.kstest(as_float64(draw(200_000, seed=1)), name).pvalue > 0.01


def test_neighbours_seeds_and_functions_are_uncorrelated():
    count = 100_000
    rows = [draw(count, seed=seed).numpy() for draw in DRAWS for seed in (7, 8)]
    rows.append(db.dropout(db.full(count, 1), 0.5, seed=7).numpy())
    rows = [part for row in rows for part in (row[::2], row[1::2])]
    rows += [row**2 for row in rows[4:8]]  # the normal ones' magnitudes
    correlations = np.corrcoef(rows) - np.eye(len(rows))
    assert abs(correlations).max() < 5 / math.sqrt(count / 2)


@pytest.mark.parametrize("draw", DRAWS)
def test_a_seed_may_be_an_array(draw):
    expected = draw(9, seed=-2)
    for seed in (db.asarray(-2), np.array([-2]), db.asarray([[2**64 - 2]], dtype="uint64")):
        assert_same(draw(9, seed=seed), expected)
    assert_same(db.plan(draw, 9, seed=db.TensorSpec((), "int64"))(db.asarray(-2)), expected)


def test_a_new_seed_needs_no_new_plan():
    db.random_uniform(9, seed=0)
    misses = plan_cache().misses
    db.random_uniform(9, seed=1)
    assert plan_cache().misses == misses


@pytest.mark.parametrize("draw", DRAWS)
def test_compiled_functions_and_graphs_draw_anew(draw):
    def fn(seed):
        return draw(9, seed=seed), draw(9, seed=seed + 1), draw(9, seed=0)

    fast, graph = db.compile(fn), db.capture(fn, db.asarray([0]))
    for seed in range(1, 5):
        for call in (fast, graph):
            for result, number in zip(call(db.asarray([seed])), (seed, seed + 1, 0), strict=True):
                assert_same(result, draw(9, seed=number))


def test_the_device(device):
    expected = db.random_uniform(9, seed=1, device="cpu")
    assert (expected.device, db.random_uniform(9, seed=1).device) == ("cpu", device)
    seed, out = db.asarray(1), db.empty(9)
    with db.options(device="cpu"):
        results = [
            db.random_uniform(9, seed=1, device=device),
            db.random_uniform(9, seed=np.array(1), device=device),
            db.random_uniform(9, seed=seed),
            db.random_uniform(9, seed=1, out=out),
            db.plan(db.random_uniform, 9, seed=1, device=device)(),
        ]
    for result in results:
        assert result.device == device
        assert_same(result, expected)
    assert_same(db.random_uniform(9, seed=1, out=np.empty(9, "float32")), expected)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"shape": -1}, ValueError, "shape"),
        ({"dtype": "int32"}, TypeError, "dtype must be one of float16"),
        ({"seed": None}, TypeError, "seed"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"seed": np.zeros(2, "int64")}, ValueError, "one integer"),
        ({"seed": np.zeros(1, "int32")}, TypeError, "seed is int32"),
        ({"out": np.zeros(4, "float32")}, ValueError, "shape"),
        ({"out": db.zeros(3, device="cpu"), "device": "cuda"}, ValueError, "out is on cpu"),
    ],
)
def test_bad_arguments(keywords, error, words):
    with pytest.raises(error, match=words):
        db.random_normal(**{"shape": 3, "seed": 0} | keywords)
