"""permute, concat, split, tile and take, against NumPy, bit for bit."""

import numpy as np
import pytest

import dnnbind as db
from tests.helpers.support import (
    DTYPES,
    INTEGERS,
    any_out,
    any_view,
    assert_same,
    awkward_view,
    random_shape,
    random_values,
)

pytestmark = pytest.mark.usefixtures("device")


def draw(seed):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % len(DTYPES)]
    shape = random_shape(rng, rng.integers(1, 5))
    return rng, dtype, shape, int(rng.integers(-len(shape), len(shape)))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 256, 192),
        (2, 127, 129),
        (3, 65, 260),
        (2, 3, 8200),
        (2, 8200, 3),
        (5, 4, 2047),
        (9, 63, 64),
        (5, 64, 127),
    ],
)
def test_transposes_on_both_sides_of_a_tile(shape, dtype):
    values = random_values(np.random.default_rng(0), shape, dtype)
    assert_same(db.asarray(values).permute(0, 2, 1).contiguous(), values.transpose(0, 2, 1))


@pytest.mark.parametrize("shape", [(5, 21, 160_000), (5, 160_000, 21)])
def test_transposes_large_enough_for_a_fitted_tile(shape):
    values = np.random.default_rng(0).integers(0, 256, shape, "uint8")
    assert np.array_equal(db.asarray(values).permute(0, 2, 1).contiguous(), values.swapaxes(1, 2))


@pytest.mark.parametrize("seed", range(24))
def test_permute_forward_and_backward(seed):
    rng, dtype, _, _ = draw(seed)
    shape = rng.permutation(
        [*random_shape(rng, 2, (2, 3, 5)), *random_shape(rng, 2, (96, 100, 131))]
    )
    values, axes = random_values(rng, shape, dtype), rng.permutation(4)
    forward = any_view(rng, values).permute(*axes).contiguous()
    assert_same(forward, values.transpose(axes))
    out = any_out(rng, values.shape, dtype)
    assert_same(forward.permute(*np.argsort(axes)).clone(out=out), values)


def test_a_change_of_layout_converts_too():
    pixels = random_values(np.random.default_rng(0), (1, 200, 300, 3), "uint8")
    planes = db.Tensor.from_nhwc(pixels).to(dtype="float32", layout="NCHW")
    assert_same(planes, pixels.transpose(0, 3, 1, 2).astype("float32"))
    assert_same(
        (planes * 2).to(dtype="uint8", layout="NHWC").nhwc(),
        np.where(pixels < 128, pixels * 2, 255),
    )


@pytest.mark.parametrize("seed", range(26))
def test_concat_and_split_undo_each_other(seed):
    rng, dtype, shape, axis = draw(seed)
    sizes, room = rng.choice([0, 1, 3, 8, 257], rng.integers(1, 4)).tolist(), list(shape)
    room[axis] = sum(sizes)
    whole = random_values(rng, room, dtype)
    parts = np.split(whole, np.cumsum(sizes)[:-1], axis)
    out = any_out(rng, whole.shape, dtype) if seed % 2 else None
    joined = db.concat([any_view(rng, part) for part in parts], axis, out=out)
    assert_same(joined, whole)
    for view, part in zip(db.split(joined, sizes=sizes, axis=axis), parts, strict=True):
        assert_same(view, part)


@pytest.mark.parametrize("seed", range(13))
def test_concat_of_many_ragged_arrays(seed):
    """They fill several launches. Odd seeds give a few of them strides of their own."""
    rng, dtype, shape, axis = draw(seed)
    sizes, room = rng.choice([0, 1, 2, 3, 4, 8, 16, 37], 300).tolist(), list(shape)
    room[axis] = sum(sizes)
    whole = random_values(rng, room, dtype)
    parts = [part.copy() for part in np.split(whole, np.cumsum(sizes)[:-1], axis)]
    views = [any_view(rng, p) if seed % 2 and rng.random() < 0.1 else db.asarray(p) for p in parts]
    out = any_out(rng, whole.shape, dtype) if seed % 3 == 0 else None
    assert_same(db.concat(views, axis, out=out), whole)
    assert_same(db.concat(db.split(whole, sizes=sizes, axis=axis), axis), whole)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("breadth", [1, 7, 48])
def test_concat_of_bytes_around_a_tile_at_every_alignment(breadth, axis):
    sizes = [16_384, 16, 8, 4, 2, 1, 1, 16_385, 16_383, 0, 40_004, *[0] * 300, 2, 33_000]
    whole = random_values(np.random.default_rng(breadth), (sum(sizes), breadth), "uint8")
    whole = np.moveaxis(whole, 0, axis).copy()
    parts = [db.asarray(part.copy()) for part in np.split(whole, np.cumsum(sizes)[:-1], axis)]
    assert_same(db.concat(parts, axis), whole)


def test_concat_of_large_and_transposed_arrays_among_small_ones():
    whole = np.arange(9000 * 1024, dtype="int32").reshape(9000, 1024)
    first, large, small, transposed, last = np.split(whole, [3, 8500, 8501, 8990])
    parts = *map(db.asarray, (first, large, small)), db.asarray(transposed.T.copy()).T, last
    assert np.array_equal(db.concat(parts), whole)


def test_a_captured_concat_reads_fresh_values():
    rows = db.zeros((300, 5))
    graph = db.capture(lambda x: db.concat(db.split(x, sizes=[1] * 300)[::-1]), rows)
    values = np.arange(1500, dtype="float32").reshape(300, 5)
    assert_same(graph(db.asarray(values)), values[::-1])


@pytest.mark.parametrize("seed", range(8))
def test_the_parts_of_a_split_are_slices(seed):
    rng, dtype, shape, axis = draw(seed)
    whole = any_view(rng, random_values(rng, shape, dtype))
    bounds = [0, *sorted(rng.integers(0, shape[axis] + 1, 9).tolist()), shape[axis]]
    for i, part in enumerate(db.split(whole, sizes=np.diff(bounds), axis=axis)):
        view = whole[(slice(None),) * (axis % len(shape)) + (slice(*bounds[i : i + 2]),)]
        assert (part.ptr, part._view.spec) == (view.ptr, view._view.spec)


def test_split_returns_views():
    t = db.zeros((2, 3))
    db.split(t, sizes=[1, 2], axis=-1)[1].fill(5)
    assert t.tolist() == [[0, 5, 5]] * 2


def test_concat_into_its_own_operands():
    t = db.asarray([1, 2, 3, 4])
    assert db.concat([t[2:], t[:2]], out=t).tolist() == [3, 4, 1, 2]


def test_concat_takes_any_mix_of_arrays():
    mixed = (each for each in ([1], np.array([2], "int16"), db.asarray([3], dtype="int16")))
    assert_same(db.concat(mixed), np.array([1, 2, 3], "int16"))


@pytest.mark.parametrize("seed", range(26))
def test_tile(seed):
    rng, dtype, shape, _ = draw(seed)
    values, reps = (
        random_values(rng, shape, dtype),
        random_shape(rng, rng.integers(5), (0, 1, 1, 2, 2, 3, 3)),
    )
    expected = np.tile(values, reps)
    out = any_out(rng, expected.shape, dtype) if seed % 2 else None
    assert_same(db.tile(any_view(rng, values), reps, out=out), expected)


def test_tile_of_a_number():
    assert db.tile(7, 3).tolist() == [7, 7, 7]


@pytest.mark.parametrize("mode", ["raise", "clip"])
@pytest.mark.parametrize("seed", range(16))
def test_take(seed, mode):
    rng, dtype, shape, axis = draw(seed)
    values, kind = random_values(rng, shape, dtype), INTEGERS[seed % len(INTEGERS)]
    size = shape[axis] + 5 * (mode == "clip")
    picks = random_shape(rng, rng.integers(3), (1, 3, 257))
    indices = rng.integers(0 if kind[0] == "u" else -size, size, picks).astype(kind)
    expected = np.take(values, indices.astype("int64"), axis, mode=mode)
    out = any_out(rng, expected.shape, dtype) if seed % 2 else None
    given = any_view(rng, indices) if seed % 3 else indices
    assert_same(db.take(any_view(rng, values), given, axis=axis, mode=mode, out=out), expected)


@pytest.mark.parametrize("place", [np.asarray, db.asarray])
@pytest.mark.parametrize(
    ("bad", "dtype", "clamped"),
    [
        (3, "int64", 30),
        (-4, "int32", 10),
        (-128, "int8", 10),
        (2**64 - 1, "uint64", 30),
        (-(2**63), "int64", 10),
    ],
)
def test_an_index_out_of_range(bad, dtype, clamped, place):
    indices = np.ones(70_000, dtype)
    indices[54_321] = bad
    out = db.zeros(len(indices))
    with pytest.raises(IndexError, match=f"index {bad} .* size 3"):
        db.take([10, 20, 30], place(indices), out=out)
    assert not out.numpy().any()
    assert db.take([10, 20, 30], place(indices), mode="clip", out=out)[54_321].item() == clamped


def test_lists_of_indices_keep_their_own_dtype():
    half = db.asarray(np.arange(3000) % 7, dtype="float16")
    assert db.take(half, [2999, 2049]).tolist() == [2999 % 7, 2049 % 7]
    assert_same(db.take([0.5, 1.5], np.array([1], "uint8")), np.array([1.5], "float32"))
    assert db.take(half, []).shape == (0,)
    with pytest.raises(IndexError):
        db.take(half, [0, 10**30])


def test_take_from_nothing():
    assert db.take(db.zeros((0, 2)), []).shape == (0, 2)
    assert db.take(db.zeros((0, 2)), [1], axis=1).shape == (0, 1)
    with pytest.raises(IndexError, match="size 0"):
        db.take(db.zeros(0), [0])
    with pytest.raises(ValueError, match="no entry"):
        db.take(db.zeros(0), [0], mode="clip")


@pytest.mark.parametrize("seed", range(20))
def test_take_along_axis(seed):
    rng, dtype, shape, axis = draw(seed)
    kind = INTEGERS[seed % len(INTEGERS)]
    picks = [(n, n, 1)[rng.integers(3)] if n > 1 else 3 for n in shape]
    picks[axis] = int(rng.choice([1, 5]))
    values = random_values(rng, shape, dtype)
    axis, picks, length = (axis, picks, shape[axis]) if seed % 5 else (None, 70, values.size)
    size = min(length, 100)
    indices = rng.integers(0 if kind[0] == "u" else -size, size, picks).astype(kind)
    expected = np.take_along_axis(values, indices.astype("int64"), axis)
    out = any_out(rng, expected.shape, dtype) if seed % 3 else None
    given = any_view(rng, values), any_view(rng, indices)
    assert_same(db.take_along_axis(*given, axis, out=out), expected)


def test_take_along_axis_undoes_a_sort_and_checks_its_indices():
    t = db.asarray([[3.0, 1.0, 2.0], [5.0, 6.0, 4.0]])
    values, indices = db.sort(t)
    assert_same(db.take_along_axis(t, indices), values)
    assert db.take_along_axis(t.T, [1, -2], None).tolist() == [5, 2]
    assert db.take_along_axis(t, indices[:, :0]).shape == (2, 0)
    for a, picks, axis, size in (
        (t, indices.numpy(), 0, 2),
        (t, [6], None, 6),
        (t[:0], [0], None, 0),
    ):
        with pytest.raises(IndexError, match=f"size {size}"):
            db.take_along_axis(a, picks, axis)


@pytest.mark.parametrize(("dtype", "filler"), [("bfloat16", np.nan), ("int8", 0), ("bool", 0)])
def test_an_index_that_the_host_cannot_see_takes_a_filler(dtype, filler):
    a, indices = db.full((2, 8), 1, dtype=dtype), db.asarray([[2], [-2], [-3]])
    taken = db.capture(lambda: db.take_along_axis(a, indices, 0))().to(dtype="float32")
    np.testing.assert_equal(taken.tolist(), [[filler] * 8, [1] * 8, [filler] * 8])


@pytest.mark.parametrize(
    ("shape", "target"),
    [((), 3), ((3,), (2, 3)), ((2, 1, 4), (5, 2, 3, 4)), ((1,), (0,)), ((), ())],
)
def test_broadcast_to(shape, target):
    rng = np.random.default_rng(0)
    values = random_values(rng, shape, "float16")
    t, expected = any_view(rng, values), np.broadcast_to(values, target)
    assert_same(view := db.broadcast_to(t, target), expected)
    assert view.ptr == t.ptr
    assert_same(db.broadcast_to(values, target), expected)
    out = any_out(rng, expected.shape, "float16")
    assert db.broadcast_to(t, target, out=out) is out
    assert_same(out, expected)


def test_a_broadcast_view_follows_its_source_and_is_not_written():
    t = db.zeros(2)
    view = db.broadcast_to(t, (2, 2))
    t[1] = 5
    for write in (lambda: view.fill(1), lambda: db.add(view, view, out=view)):
        with pytest.raises(ValueError, match="share memory"):
            write()
    assert view.tolist() == [[0, 5]] * 2


def test_channels_last_stays_so():
    x = awkward_view(np.random.default_rng(0), np.zeros((2, 3, 4, 5), "float32"), "NHWC")
    results = db.concat([x, x.contiguous()], 1), db.tile(x, 2), db.take(x, [0, 2], axis=1)
    assert [result.layout for result in results] == ["NHWC"] * 3


A = np.ones((2, 3), "float32")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.concat([]), ValueError, "at least one"),
        (lambda: db.concat([A, A.T]), ValueError, r"arrays\[1\] has shape \(3, 2\)"),
        (lambda: db.concat([A, A[:, 0]], 1), ValueError, r"arrays\[1\]"),
        (lambda: db.concat([A, A.astype("int32")]), TypeError, "int32"),
        (lambda: db.concat([A, A, A[:1]], 1), ValueError, r"arrays\[2\] has shape \(1, 3\)"),
        (lambda: db.concat([A, None]), TypeError, r"arrays\[1\] must be an array"),
        (lambda: db.concat([A], 2), ValueError, "axis 2"),
        (lambda: db.concat([1.0, 2.0]), IndexError, r"shape \(\)"),
        (lambda: db.split(A, sizes=[1, 2]), ValueError, "add up to 3.*has 2"),
        (lambda: db.split(A, sizes=[3, -1]), ValueError, "at least 0"),
        (lambda: db.tile(A, -1), ValueError, "reps"),
        (lambda: db.tile(A, (0, 2**70)), ValueError, "limit"),
        (lambda: db.tile(A, 1.5), TypeError, "reps"),
        (lambda: db.broadcast_to(A, (2, 1)), ValueError, r"does not broadcast to shape \(2, 1\)"),
        (lambda: db.broadcast_to(A[:1], 3), ValueError, "does not broadcast"),
        (lambda: db.broadcast_to(A, (-1, 3)), ValueError, "shape must be at least 0"),
        (lambda: db.take_along_axis(A, [0], 1), ValueError, "as many axes as a"),
        (lambda: db.take_along_axis(A, [[0]], None), ValueError, "one axis"),
        (lambda: db.take_along_axis(A, [[0]] * 3, 1), ValueError, "do not broadcast"),
        (lambda: db.take_along_axis(A[:0], db.asarray([[0]]), 0), IndexError, "size 0"),
        (lambda: db.take(A, [0.0]), TypeError, "integers"),
        (lambda: db.take(A, [True]), TypeError, "integers.*flatnonzero"),
        (lambda: db.take(A, [0], mode="wrap"), ValueError, "'clip'"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
