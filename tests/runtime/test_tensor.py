"""Making, viewing and writing tensors, beside NumPy."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import dnnbind as db
from tests.helpers.support import VIEW_KINDS, awkward_view, numpy_dtype, random_array

pytestmark = pytest.mark.usefixtures("device")


def random_key(rng, shape):
    def bound(size):
        return rng.choice([None, None, *range(-size - 1, size + 2)])

    key = []
    for size in shape[: rng.integers(len(shape) + 1)]:
        key += [None] * (rng.random() < 0.15)
        whole = size and rng.random() < 0.25
        step = rng.choice([None, 1, 2, -1, -3])
        key.append(
            int(rng.integers(-size, size)) if whole else slice(bound(size), bound(size), step)
        )
    return (*key, ...)


def random_shape_of(rng, size):
    shape = []
    while size > 1 or rng.random() < 0.3:
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return shape


@pytest.mark.parametrize("seed", range(60))
def test_views_match_numpy(seed):
    rng = np.random.default_rng(seed)
    base = np.arange(4 * 6 * 2 * 8, dtype="int32").reshape(4, 6, 2, 8)
    whole = db.asarray(base, copy=True)
    key = random_key(rng, base.shape)
    axes = rng.permutation(base[key].ndim)
    expected, actual = base[key].transpose(axes), whole[key].permute(axes)
    np.testing.assert_array_equal(actual.numpy(), expected, strict=True)
    np.testing.assert_array_equal(actual.T.contiguous().numpy(), expected.T, strict=True)
    if expected.size:
        shape = random_shape_of(rng, expected.size)
        expected, actual = expected.reshape(shape), actual.reshape(shape)
    # A write reaches the base exactly when NumPy made a view too.
    expected[...] = actual[...] = -np.arange(expected.size).reshape(expected.shape)
    np.testing.assert_array_equal(whole.numpy(), base)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda t: t[2], IndexError),
        (lambda t: t[0, 0, 0], IndexError),
        (lambda t: t[..., ...], IndexError),
        (lambda t: t[[0, 1]], IndexError),
        (lambda t: t[True], IndexError),
        (lambda t: t[::0], ValueError),
        (lambda t: t.permute(0, 0), ValueError),
        (lambda t: t.reshape(4, -1), ValueError),
        (lambda t: t.reshape(-2, -3), ValueError),
        (lambda t: t.fill([1, 2]), ValueError),
        (lambda t: t.fill("1"), TypeError),
        (lambda t: t.to(layout="NHWC"), ValueError),
        (lambda t: t.to("gpu"), ValueError),
        (lambda t: t.item(), ValueError),
        (bool, ValueError),
        (lambda t: len(t[0, 0]), TypeError),
        (lambda t: t.nhwc(), ValueError),
        (lambda t: db.zeros((2, -1)), ValueError),
        (lambda t: db.zeros((2.0, 1)), TypeError),
        (lambda t: db.zeros(1, dtype="complex64"), TypeError),
        (lambda t: db.zeros((1, 1, 1), layout="nchw"), ValueError),
        (lambda t: db.zeros(1, pinned=True, device="cuda"), ValueError),
        (lambda t: db.asarray([[1], [2, 3]]), ValueError),
        (lambda t: db.asarray([1.0], copy=False), ValueError),
        (lambda t: db.asarray(t, dtype="int8", copy=False), ValueError),
        (lambda t: db.asarray(np.ma.masked_equal([1, 2], 1)), TypeError),
        (db.Tensor.from_nhwc, ValueError),
        (lambda t: db.Tensor.from_ptr(0, (1,), "uint8", device="cpu"), ValueError),
    ],
)
def test_bad_arguments(action, error):
    with pytest.raises(error):
        action(db.zeros((2, 3)))


def test_properties(device):
    t = db.Tensor.alloc(2, 3, 4, 5, dtype="float16")
    assert (t.shape, t.strides, t.layout) == ((2, 3, 4, 5), (60, 1, 15, 3), db.Layout.NHWC)
    assert (t.n, t.c, t.h, t.w, t.ndim, len(t)) == (2, 3, 4, 5, 4, 2)
    assert (t.size, t.itemsize, t.nbytes, t.dtype) == (120, 2, 240, np.float16)
    assert (t.device, t.stream.device, t.is_gpu) == (device, device, device != "cpu")
    assert repr(t) == f"Tensor(shape=(2, 3, 4, 5), dtype=float16, device={device}, layout=NHWC)"
    assert t[:, :, 1:].layout is t.permute(0, 1, 3, 2).layout is t[0, 0].layout is None
    assert t[1, 2].ptr - t.ptr == 124
    assert t is not t[...]


def test_lists_and_scalars():
    for values, dtype in (
        ([1, 2], "int64"),
        ([1, 2.5], "float32"),
        ([True], "bool"),
        ([], "float32"),
    ):
        assert (db.asarray(values).dtype, db.asarray(values).tolist()) == (dtype, values)
    assert db.asarray(0.1, dtype="float64").item() == 0.1
    assert db.asarray(np.float64(0.1)).item() == 0.1
    assert [bool(each) for each in db.asarray([0, 3])] == [False, True]


def test_values_are_read_as_numpy_reads_them(device):
    t = db.asarray([1.0, 2.5])
    assert (float(t[1]), int(t[1])) == (2.5, 2)
    assert [value in t for value in (1, 2.5, 2, t[0])] == [True, True, False, True]
    assert (0 in db.Mat(2, 2), 1 in db.Mat(2, 2)) == (True, False)
    with pytest.raises(ValueError, match="one element"):
        float(t)


@pytest.mark.parametrize("dtype", ["float16", np.uint8, np.dtype("int32")])
def test_a_dtype_in_the_place_of_a_device(dtype):
    with pytest.raises((TypeError, ValueError), match="dtype="):
        db.zeros(1, device="cpu").to(dtype)


def test_asarray_copies_only_when_it_must(device):
    values = np.zeros(3, "float32")
    assert db.asarray(values, device="cpu", copy=False).ptr == values.ctypes.data
    t = db.asarray(values, copy=True)
    values[0] = 1
    assert (t.device, t.tolist()) == (device, [0, 0, 0])
    assert db.asarray(t) is t.to(device, dtype="float32") is t.contiguous() is t
    assert db.asarray(db.zeros(1, device="cpu")).device == "cpu"


def test_numpy_is_a_view_of_host_memory():
    t = db.zeros(3, device="cpu")
    t.numpy()[0] = np.asarray(t)[1] = 5
    np.array(t)[2] = 5
    assert t.tolist() == [5, 5, 0]


@pytest.mark.parametrize("channels", [1, 3])
def test_nhwc_round_trip(channels):
    pixels = np.arange(20 * channels, dtype="uint8").reshape(4, 5, channels)
    t = db.Tensor.from_nhwc(pixels[None], dtype="float32")
    assert (t.shape, t.layout, t.clone().layout) == ((1, channels, 4, 5), "NHWC", "NHWC")
    assert t.contiguous().layout == t.to(layout="NCHW").layout == "NCHW"
    np.testing.assert_array_equal(t.to(dtype="uint8").nhwc().numpy()[0], pixels, strict=True)


def test_clone_keeps_the_memory_order():
    t = db.zeros((4, 6)).T[::-2]
    assert (t.clone().strides, t.to(dtype="int8").strides) == ((1, 3), (1, 3))


def test_copies_can_fill_out():
    t, out = db.asarray([1.5, 300.0]), np.zeros(2, "uint8")
    assert t.to(dtype="uint8", out=out) is out
    assert out.tolist() == [2, 255]
    assert t.clone(out=t[::-1]).tolist() == [1.5, 300]
    with pytest.raises(TypeError, match="uint8"):
        t.clone(out=out)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "bfloat16", "float32", "int64"])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 4097])
def test_fill_touches_only_its_view(length, dtype):
    expected = np.full((3, 4112), 1, numpy_dtype(dtype))
    t = db.full(expected.shape, 1, dtype=dtype)
    for key, value in ((np.s_[:2, :length], 7), (np.s_[2, 1 : length + 1], 9), (np.s_[:, ::-5], 3)):
        t[key] = expected[key] = value
    t[:2, :length] = t[2, :length]
    expected[:2, :length] = expected[2, :length]
    np.testing.assert_array_equal(t.numpy(), expected, strict=True)


def test_assignment_may_overlap_and_broadcast():
    t = db.asarray(np.arange(5000.0))
    t[1:] = t[:-1]
    assert t.tolist() == [0, *range(4999)]
    assert db.empty((2, 2), dtype="int8").fill(np.array([[[1.5, 999]]])).tolist() == [[2, 127]] * 2


def test_read_only_memory_is_never_written():
    t = db.asarray(np.frombuffer(b"abcd", "uint8"), device="cpu")
    assert not t.numpy().flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        t[1:].fill(0)


def test_close_leaves_views_alive():
    with db.full(4, 3) as t:
        view = t[1:]
    t.close()
    assert (t.closed, repr(t), view.tolist()) == (True, "Tensor(closed)", [3, 3, 3])
    for use in (t.numpy, t.clone, t.__dlpack__, lambda: t.shape, lambda: t.ptr, lambda: t[0]):
        with pytest.raises(ValueError, match="closed"):
            use()


def test_from_ptr_takes_the_stream_that_wrote(device):
    owner = db.full(2, 3, stream=(stream := db.Stream()))
    view = db.Tensor.from_ptr(owner.ptr, (2,), "float32", device=device, stream=stream)
    assert (view.stream.ptr, view.tolist()) == (stream.ptr, [3, 3])


def test_from_ptr_keeps_its_owner_alive(device):
    owner = db.asarray([1, 2, 3, 4])
    view = db.Tensor.from_ptr(owner.ptr, (2,), "int64", device=device, strides=(2,), owner=owner)[:]
    owner = weakref.ref(owner)
    gc.collect()
    assert (owner() is not None, view.tolist()) == (True, [1, 3])
    view.close()
    assert owner() is None


def test_pinned_memory():
    t = db.full((2, 3), 4, pinned=True)
    assert (t.device, t.is_pinned, t[0].is_pinned) == ("cpu", *[db.cuda_available()] * 2)
    moved = t.to(db.default_device()).clone()
    t.fill(0)
    assert moved.tolist() == [[4] * 3] * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("kind", VIEW_KINDS)
def test_pickling(kind, dtype):
    rng = np.random.default_rng(0)
    t = awkward_view(rng, values := random_array(rng, (2, 3, 4, 5), dtype), kind)
    for restored in (pickle.loads(pickle.dumps(t)), copy.deepcopy(t)):
        assert (restored.device, restored.layout) == (t.device, t.clone().layout)
        np.testing.assert_array_equal(restored.numpy(), values, strict=True)
        restored.fill(0)


def test_a_stored_pickle_of_format_1_opens():
    stored = (
        b"cdnnbind._tensor.tensor\n_restore_v1\n(C\x04\x01\x02\x03\x04Vuint8\n"
        b"(K\x01K\x02K\x02t(K\x04K\x01K\x02t\x88Vcpu\ntR."
    )
    t = pickle.loads(stored)
    assert (t.tolist(), t.layout, t.device) == ([[[1, 3], [2, 4]]], "NHWC", "cpu")
