"""Mat, against NumPy's slices."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.support import assert_same, random_values

pytestmark = pytest.mark.usefixtures("device")

DTYPES = ("uint8", "int16", "uint16", "int32", "float32", "float64")


def filled(dtype="uint8", channels=3):
    """Return a pitched 6 x 7 image, and its values."""
    values = random_values(np.random.default_rng(0), (6, 7, channels), dtype, special=False)
    m = db.Mat(6, 7, channels, dtype=dtype, step=7 * channels + 5)
    m.read(values)
    return m, values


def test_a_new_image(device):
    m = db.Mat(2, 3, 4, dtype="int16", step=13)
    assert (m.rows, m.cols, m.channels, m.step, m.dtype, m.device) == (2, 3, 4, 13, "int16", device)
    assert (m.tensor.strides, m.tensor.ptr, m.is_continuous()) == ((13, 4, 1), m.ptr, False)
    assert_same(m.numpy(), np.zeros((2, 3, 4), "int16"))
    assert (db.Mat(2, 3).step, db.Mat(2, 3).is_continuous(), db.image.Mat) == (3, True, db.Mat)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_method_works_on_a_nested_roi(dtype, channels):
    m, values = filled(dtype, channels)
    inner, part = m.roi(1, 4, 2, 5).roi(1, 2, 1, 3), values[2:4, 3:6]
    assert (inner.step, inner.ptr - m.ptr) == (
        m.step,
        (2 * m.step + 3 * channels) * values.itemsize,
    )
    assert (inner.at(1, 2, channels - 1), inner[0, 1, 0]) == (part[1, 2, -1], part[0, 1, 0])
    clone = inner.clone()
    assert (clone.is_continuous(), clone.step, inner.is_continuous()) == (True, 3 * channels, False)
    assert clone.equals(inner)
    assert inner.equals(inner.to("cpu"))
    for shape in (part.shape, (2, 3 * channels), (part.size,)):
        for written in (np.zeros(shape, dtype), db.zeros(shape, dtype=dtype)):
            inner.write(written)
            assert_same(written, part.reshape(shape))
    part[...] = part[::-1].copy()
    inner.read(part.ravel())
    inner[1, 1, 0] = part[1, 1, 0] = 99
    assert_same(m.numpy(), values)
    assert not clone.equals(inner)


def test_overlapping_rois_copy_correctly():
    m, values = filled()
    m.roi(0, 5, 0, 6).write(m.roi(1, 5, 1, 6))
    values[1:, 1:] = values[:5, :6].copy()
    assert_same(m, values)


def test_write_reaches_a_byte_swapped_buffer():
    m, values = filled("uint16")
    swapped = np.zeros(values.size, ">u2")
    m.write(swapped)
    np.testing.assert_array_equal(swapped, values.ravel())


def test_equals():
    a, b = db.Mat(2, 2, dtype="float32"), db.Mat(2, 2, dtype="float32", step=3)
    db.Tensor.from_ptr(b.ptr, (6,), "float32", device=b.device)[2::3] = 5
    a[0, 0, 0] = -0.0
    assert all(map(a.equals, (b, b.tensor, np.zeros((2, 2), "float32"), copy.copy(a))))
    assert copy.copy(a).ptr != a.ptr
    assert not any(map(a.equals, (db.Mat(2, 2), db.Mat(2, 1, 2, dtype="float32"))))
    a[1, 1, 0] = np.nan
    assert not a.equals(a)
    assert db.Mat(0, 5).equals(db.Mat(0, 5))
    large, other = db.Mat(300, 400, 3, dtype="int32"), db.Mat(300, 400, 3, dtype="int32")
    large[299, 399, 2], other[299, 399, 2] = 2**30, 2**30 + 1
    assert not large.equals(other)


def test_wrap_borrows_on_the_arrays_own_device(device):
    host = np.zeros((4, 10), "int16")
    m = db.Mat.wrap(host[1:, 2:5])
    m[0, 1, 0] = 70_000
    assert (m.device, m.step, m.channels, host[1, 3]) == ("cpu", 10, 1, 32767)
    t = db.full((4, 10, 3), 2)
    m = db.Mat.wrap(t[::2, 1:])
    t.close()
    m.tensor.close()
    gc.collect()
    assert (m.device, m.step, m.at(1, 8, 2)) == (device, 60, 2)


def test_from_tensor_views_one_image_of_a_cropped_batch():
    values = random_values(np.random.default_rng(0), (3, 5, 6, 2), "float32", special=False)
    t = db.Tensor.from_nhwc(values.copy())[:, :, 1:, :4]
    m = db.Mat.from_tensor(t, 2)
    assert_same(m, values[2, 1:, :4])
    m[0, 0, 1] = 123
    assert t[2, 1, 0, 0].item() == 123
    assert db.Mat.from_tensor(db.zeros((1, 1, 2, 3))).tensor.shape == (2, 3, 1)


def test_a_single_row_or_nothing_is_continuous():
    m, _ = filled()
    assert (m.roi(2, 1, 1, 3).is_continuous(), m.roi(2, 1, 1, 3).step) == (True, m.step)
    assert m.roi(6, 0, 0, 7).clone().numpy().shape == (0, 7, 3)


def test_it_is_an_array_to_everyone(device):
    m, values = filled("float32")
    assert db.add(m, m, out=m) is m
    assert (db.asarray(m).ptr, db.asarray(m).device) == (m.ptr, device)
    assert_same(torch.from_dlpack(m).cpu(), 2 * values)
    restored = pickle.loads(pickle.dumps(m.roi(1, 2, 1, 2)))
    assert (type(restored), restored.device) == (db.Mat, device)
    assert_same(restored, 2 * values[1:3, 1:3])


@pytest.mark.gpu
def test_a_mat_fixes_the_device():
    with pytest.raises(ValueError, match="one device"):
        db.add(db.Mat(1, 1, dtype="float32", device="cpu"), db.zeros(1, device="cuda"))


def read_only():
    return np.broadcast_to(np.zeros((2, 2), "uint8"), (2, 2))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: db.Mat(2, 2, 5), ValueError, "channels"),
        (lambda m: db.Mat(-1, 2), ValueError, "rows"),
        (lambda m: db.Mat(2, 2, 3, step=5), ValueError, "step must be at least 6"),
        (lambda m: db.Mat(2, 2, dtype="int64"), TypeError, "int64"),
        (lambda m: db.Mat.wrap([[1]]), TypeError, "borrowed"),
        (lambda m: db.Mat.wrap(np.zeros((2, 2), ">f4")), ValueError, "borrowed"),
        (lambda m: db.Mat.wrap(np.zeros(4)), ValueError, r"\(4,\)"),
        (lambda m: db.Mat.wrap(np.zeros((2, 3)).T), ValueError, "strides"),
        (lambda m: db.Mat.wrap(np.zeros((2, 3))[::-1]), ValueError, "strides"),
        (lambda m: db.Mat.wrap(np.zeros((2, 3, 4))[..., :3]), ValueError, "strides"),
        (lambda m: db.Mat.wrap(read_only()).read(m), ValueError, "read-only"),
        (lambda m: db.Mat.from_tensor(db.zeros((1, 3, 2, 2))), ValueError, "NHWC"),
        (lambda m: db.Mat.from_tensor(db.zeros((1, 1, 2, 2)), 1), IndexError, "1"),
        (lambda m: m.roi(1, 2, 0, 1), ValueError, "2 rows from row 1"),
        (lambda m: m.roi(0, 1, 0, 1).roi(0, 1, 1, 1), ValueError, "col"),
        (lambda m: m.roi(-1, 1, 0, 1), ValueError, "row_offset"),
        (lambda m: m.at(0, 0, 1), IndexError, "1"),
        (lambda m: m.read(np.zeros(3, "uint8")), ValueError, r"\(3,\)"),
        (lambda m: m.read(np.zeros((2, 2))), TypeError, "float64"),
        (lambda m: m.write(read_only()), ValueError, "read-only"),
        (lambda m: m.equals(None), TypeError, "NoneType"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(db.Mat(2, 2, device="cpu"))
