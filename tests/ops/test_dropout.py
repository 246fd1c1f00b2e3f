"""Dropout, against a Philox in plain integers that gives the published test vectors."""

import numpy as np
import pytest

import dnnbind as db
from dnnbind._dispatch.cache import plan_cache
from tests.helpers.philox import philox
from tests.helpers.support import (
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    awkward_view,
    random_array,
    random_shape,
    random_values,
)

pytestmark = pytest.mark.usefixtures("device")


def draw(seed, position):
    """Return the 32-bit random number of a row-major position."""
    call, field = divmod(position, 8)
    high, low = (philox(seed % 2**64, call + half) >> 16 * field & 0xFFFF for half in (0, 2**64))
    return high << 16 | low


def assert_dropout(result, values, p, seed):
    kept = np.reshape([draw(seed, i) >= round(p * 2**32) for i in range(values.size)], values.shape)
    assert_close(result, np.where(kept, as_float64(values) / (1 - p), 0), values.dtype.name, 1e-4)


def mask(size, p, seed):
    return db.dropout(db.full(size, 1, dtype="float32"), p, seed=seed).numpy() != 0


@pytest.mark.parametrize(
    ("counter", "key", "result"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_the_reference_gives_the_known_answers_of_random123(counter, key, result):
    counter, key, result = (int("".join(s.split()[::-1]), 16) for s in (counter, key, result))
    assert philox(key, counter) == result


@pytest.mark.parametrize("case", range(32))
def test_random_views(case):
    rng, dtype = np.random.default_rng(case), FLOATS[case % 4]
    values = random_values(rng, random_shape(rng, case % 5), dtype)
    p, seed = rng.random() * 0.9, int(rng.integers(-(2**63), 2**63))
    out = any_out(rng, values.shape, dtype) if case % 3 == 0 else None
    assert_dropout(db.dropout(any_view(rng, values), p, seed=seed, out=out), values, p, seed)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(3, 64, 8, 12), (5, 72, 7, 7), (3, 3, 31, 33)])
def test_layouts_and_in_place(shape, layout, dtype):
    values = random_array(rng := np.random.default_rng(0), shape, dtype)
    x = awkward_view(rng, values, layout)
    y = db.dropout(x, 0.3, seed=5)
    assert y.layout == layout
    assert_dropout(y, values, 0.3, 5)
    assert_same(db.dropout(x, 0.3, seed=5, out=x), y)


def test_aligned_rows_whose_positions_are_not():
    values = random_array(np.random.default_rng(0), (40, 32), "float16")
    x = db.asarray(values, copy=True)[:, :29]
    assert_dropout(db.dropout(x, 0.5, seed=5, out=x), values[:, :29], 0.5, 5)


def test_a_broadcast_input_has_a_mask_of_its_own_at_each_position():
    values = np.broadcast_to(np.arange(1, 17, dtype="float32"), (9, 16))
    assert_dropout(db.dropout(values, 0.5, seed=5), values, 0.5, 5)


@pytest.mark.parametrize("position", [0, 3, 70_001])
def test_all_32_bits_of_p_count(position):
    number = draw(9, position)
    assert [mask(position + 1, (number + i) / 2**32, 9)[-1] for i in (0, 1)] == [True, False]


@pytest.mark.parametrize("p", [2e-5, 0.1, 0.5, 0.99])
def test_masks_are_independent_between_positions_and_seeds(p):
    size = 1 << 19
    dropped, *others = (~mask(size, p, seed) for seed in (0, 1, 2**32))
    assert abs(dropped.sum() - size * p) < 4 * np.sqrt(size * p * (1 - p))
    for other in (*others, *(np.roll(dropped, lag) for lag in (1, 2, 8, 2**16))):
        assert abs(np.corrcoef(dropped, other)[0, 1]) < 4 / np.sqrt(size)


def test_the_ends_of_p():
    x = np.resize(np.array([np.inf, -np.inf, -0.0, 3e-45, 3, np.nan], "float32"), 1 << 18)
    np.testing.assert_array_equal(db.dropout(x, 0, seed=0), x)
    assert_same(db.dropout(x, 1, seed=0), np.zeros_like(x))


@pytest.mark.parametrize("seed", [0, -1, -(2**63), 2**40 + 3])
def test_every_spelling_of_a_seed(seed):
    expected, bits = mask(99, 0.5, seed), seed % 2**64
    arrays = db.asarray(seed), db.asarray([7, seed])[1:], np.array(bits, "uint64")
    for spelling in (bits, np.int64(seed), *arrays):
        assert_same(mask(99, 0.5, spelling), expected)


def test_a_new_seed_or_p_makes_no_plan():
    mask(99, 0.5, 0)
    plans = len(plan_cache())
    mask(99, 0.25, 2**63)
    assert len(plan_cache()) == plans


def test_a_graph_and_a_plan_read_the_seed_when_they_run():
    x, seed = db.full(99, 1, dtype="float32"), db.zeros((), dtype="int64")
    graph = db.capture(lambda x: db.dropout(x, 0.5, seed=seed), x)
    plan = db.plan(db.dropout, x, 0.5, seed=seed)
    for step in (1, 2):
        seed.fill(step)
        assert_same(graph(x), db.dropout(x, 0.5, seed=step))
        assert_same(plan(x, seed=seed), db.dropout(x, 0.5, seed=step))


def test_empty_operands():
    assert db.dropout(db.zeros((3, 0)), 0.5, seed=0).shape == (3, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_more_than_2_to_the_32_values(layout, whole_gpu):
    x = db.full((1, 16, 16401, 16401), 1, dtype="float16", layout=layout, device="cuda")
    db.dropout(x, 0.5, seed=3, out=x)
    expected = [2 * (draw(3, i) >= 2**31) for i in range(x.size - 50, x.size)]
    assert x[0, -1, -1, -50:].tolist() == expected


@pytest.mark.parametrize(
    ("x", "p", "seed", "error", "words"),
    [
        ([1], 0.5, 0, TypeError, "x is int64"),
        ([1.0], -0.1, 0, ValueError, "p must be from 0 to 1"),
        ([1.0], 1.1, 0, ValueError, "p must be from 0 to 1"),
        ([1.0], np.nan, 0, ValueError, "p must be from 0 to 1"),
        ([1.0], "0.5", 0, TypeError, "p must be a real number"),
        ([1.0], 0.5, None, TypeError, "seed must be an integer"),
        ([1.0], 0.5, 1.0, TypeError, "seed must be an integer"),
        ([1.0], 0.5, True, TypeError, "seed must be an integer"),
        ([1.0], 0.5, 2**64, ValueError, "seed must be at most"),
        ([1.0], 0.5, np.array(1.0), TypeError, "seed must be integers"),
        ([1.0], 0.5, np.array(1, "int32"), TypeError, "seed is int32"),
        ([1.0], 0.5, np.array([1, 2]), ValueError, "seed must hold one integer"),
    ],
)
def test_bad_arguments(x, p, seed, error, words):
    with pytest.raises(error, match=words):
        db.dropout(x, p, seed=seed)
