"""index_add, against numpy.add.at."""

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.support import (
    DTYPES,
    FLOATS,
    INTEGERS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    random_array,
    random_shape,
    random_values,
)


def added(a, indices, values, axis=0):
    """Return the result, in float64 for floats."""
    a, values = (as_float64(each) if a.dtype.name in FLOATS else each for each in (a, values))
    result = a.copy()
    np.add.at(result, (slice(None),) * (axis % a.ndim) + (indices,), values)
    return result


@pytest.mark.parametrize("seed", range(12))
def test_random_views(seed, device):
    rng, dtype = np.random.default_rng(seed), DTYPES[1:][seed % 12]
    shape = random_shape(rng, rng.integers(1, 4), (1, 3, 8, 16))
    axis, kind = int(rng.integers(-len(shape), len(shape))), INTEGERS[seed % len(INTEGERS)]
    size = shape[axis]
    picks = random_shape(rng, rng.integers(3), (1, 3, 12))
    indices = rng.integers(0 if kind[0] == "u" else -size, size, picks).astype(kind)
    wide = indices.astype("int64")
    taken = np.take(np.empty(shape), wide, axis).shape
    a, values = (random_values(rng, s, dtype, special=dtype not in FLOATS) for s in (shape, taken))
    given = [any_view(rng, each) for each in (a, indices, values)]
    out = (None, given[0], any_out(rng, shape, dtype))[seed // 2 % 3]
    result = db.index_add(*given, axis=axis, out=out)
    if dtype in FLOATS:
        assert_close(result, added(a, wide, values, axis), dtype, 100)
    else:
        assert_same(result, added(a, wide, values, axis))


# Runs that end around a node of each level of the tree; and keys of one, two and four bytes.
@pytest.mark.parametrize(
    ("rows", "count"),
    [(1, 64), (1, 65), (2, 2081), (3, 70_001), (40, 5000), (256, 300), (257, 9000), (70_000, 3000)],
)
@pytest.mark.parametrize("columns", [1, 8])
def test_rows_that_are_hit_many_times(rows, count, columns, device):
    rng = np.random.default_rng(count)
    indices = -1 - (rng.random(count) ** 4 * rows).astype("int64")
    a, values = (rng.integers(-9, 10, (n, columns)).astype("float32") for n in (rows, count))
    assert_same(db.index_add(a, indices, values), added(a, indices, values).astype("float32"))


def test_an_index_that_the_host_cannot_see_spoils_the_nearest_entry(device):
    indices = db.asarray([1, -9, 1, -2] * 30)
    for dtype, expected in (("float16", [np.nan, 60, 30, 0]), ("int32", [0, 60, 30, 0])):
        a, values = db.zeros(4, dtype=dtype), db.full((), 1, dtype=dtype)
        np.testing.assert_equal(db.capture(db.index_add, a, indices, values)().tolist(), expected)


def test_it_is_the_gradient_of_take(device):
    rng = np.random.default_rng(0)
    indices, dy = rng.integers(-5, 5, (4, 3)), rng.standard_normal((2, 4, 3, 6))
    a = torch.zeros(2, 5, 6, dtype=torch.float64, requires_grad=True)
    a[:, torch.from_numpy(indices)].backward(torch.from_numpy(dy))
    assert_close(db.index_add(np.zeros(a.shape), indices, dy, axis=1), a.grad, "float64", 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_do_not_stall_and_values_broadcast(dtype, device):
    result = db.index_add(db.zeros((2, 8), dtype=dtype), np.ones(4096, "int32"), 1)
    assert result.tolist() == [[0] * 8, [4096] * 8]


def test_other_entries_keep_their_bits(device):
    a = np.array([-0.0, 1, 1, 1], "float32")
    result = db.index_add(a, [1, 1, 2, 3], [np.inf, -np.inf, np.inf, 1]).numpy()
    np.testing.assert_array_equal(result, [0, np.nan, np.inf, 2])
    assert np.signbit(result[0])


def test_the_bits_repeat(device):
    rng = np.random.default_rng(0)
    given = db.zeros(3), db.asarray(rng.integers(3, size=5000)), db.asarray(random_array(rng, 5000))
    assert len({db.index_add(*given).numpy().tobytes() for _ in range(3)}) == 1


def test_out_may_be_any_operand(device):
    for which in range(3):
        given = [db.asarray(each) for each in ([10, 20, 30], [2, 0, 0], [1, 2, 3])]
        assert db.index_add(*given, out=given[which]).tolist() == [15, 20, 31]
    t = db.asarray([1, 2, 3])
    assert db.index_add(t, [1, 2, 0], t, out=t).tolist() == [4, 3, 5]


def test_an_index_out_of_range_writes_nothing(device):
    t = db.zeros(3)
    with pytest.raises(IndexError, match=r"index -4 .* size 3"):
        db.index_add(t, np.array([0, -4]), 1, out=t)
    assert t.tolist() == [0, 0, 0]


def test_layouts_and_empty_operands(device):
    assert db.index_add(db.zeros((2, 3, 4, 5), layout="NHWC"), [0], 1, axis=1).layout == "NHWC"
    assert db.index_add([1.0, 2.0], [], []).tolist() == [1, 2]
    assert db.index_add(db.zeros((2, 0)), [1], 1).shape == (2, 0)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(whole_gpu):
    x = db.full((2**16 + 8, 2**15), 1, dtype="float16")
    x[-2, -1] = 3
    assert db.index_add(x, [-1, -1], x[-2:])[-2:, -2:].tolist() == [[1, 3], [3, 5]]
    indices = np.repeat([0, 1], [2**16, 8])
    sums = db.index_add(db.zeros((2, 2**15), dtype="float16"), indices, x)
    assert sums[:, -2:].tolist() == [[np.inf, np.inf], [8, 10]]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: db.index_add([1, 2], [0], [1, 2]),
            ValueError,
            r"values has shape \(2,\).* \(1,\)",
        ),
        (lambda: db.index_add([1, 2], [0.0], [1]), TypeError, "indices must be integers"),
        (lambda: db.index_add(np.ones(2), [0], np.ones(1, "f4")), TypeError, "values is float32"),
        (lambda: db.index_add([True], [0], [True]), TypeError, "a is bool"),
        (lambda: db.index_add([1], [0], [1], axis=1), ValueError, "axis 1"),
        (lambda: db.index_add(np.ones(0), [0], 1), IndexError, "size 0"),
        (lambda: db.index_add([1, 2], [-3], 1), IndexError, "index -3"),
    ],
)
def test_bad_arguments(call, error, words, device):
    with pytest.raises(error, match=words):
        call()
