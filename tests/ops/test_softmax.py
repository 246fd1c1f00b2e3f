"""softmax against SciPy, and its gradient against PyTorch, in float64."""

import numpy as np
import pytest
import torch
from scipy import special

import dnnbind as db
from dnnbind._backends.cuda.jit.launch import SMALL_PROBLEM
from tests.helpers.support import (
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    random_array,
    random_shape,
)

pytestmark = pytest.mark.usefixtures("device")


def assert_softmax(result, values, axis, log=False):
    expected = (special.log_softmax if log else special.softmax)(as_float64(values), axis)
    # float16 has few digits for what is below 6e-5.
    assert_close(result, expected, values.dtype.name, 1 if log else 1e-4 * (values.itemsize == 2))


@pytest.mark.parametrize("seed", range(48))
def test_random_views(seed):
    rng, dtype, log = np.random.default_rng(seed), FLOATS[seed % 4], seed % 3 == 0
    values = random_array(rng, random_shape(rng, rng.integers(1, 5), (1, 2, 3, 8, 21)), dtype)
    axis = int(rng.integers(-values.ndim, values.ndim))
    out = any_out(rng, values.shape, dtype) if seed % 5 < 2 else None
    assert_softmax(db.softmax(any_view(rng, values), axis, log=log, out=out), values, axis, log)


# Around the most that a few threads, a warp and a block hold.
@pytest.mark.parametrize(
    "length", [1, 21, 32, 33, 255, 257, 1000, 4096, 4100, 32_767, 32_768, 32_772, 300_001]
)
@pytest.mark.parametrize(("others", "axis"), [(5, 1), (3, 0), (12, 0)])
def test_lengths_along_and_across_memory(length, others, axis):
    values = 3 * random_array(
        np.random.default_rng(length), (others, length) if axis else (length, others)
    )
    assert_softmax(db.softmax(values, axis), values, axis)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "axis"), [((129, 21), 1), ((300, 6), 1), ((2, 256, 9, 12), 1), ((2, 40_000), 1)]
)
def test_each_dtype_in_several_blocks(shape, axis, dtype):
    values = random_array(np.random.default_rng(0), shape, dtype)
    for log in (False, True):
        assert_softmax(db.softmax(values, axis, log=log), values, axis, log)


@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        (n, dtype)
        for i, n in enumerate([6, 21, 33, 100, 256, 258, 1000, 4100])
        for dtype in FLOATS[i % 2 :: 2]
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_problems_large_enough_for_a_fitted_kernel(length, axis, dtype):
    others = SMALL_PROBLEM // length // 4 * 4 + 4
    rng, shape = np.random.default_rng(length), (others, length) if axis else (length, others)
    values = random_array(rng, shape, dtype)
    assert_softmax(db.softmax(values, axis), values, axis)
    check_gradient(rng, shape, axis, dtype, log=length % 2 == 1)


@pytest.mark.parametrize("length", [3, 33, 127, 128, 129, 5000, 70_000])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("log", [False, True])
def test_edges(length, axis, log):
    values, expected = np.full((6, length), -np.inf, "float32"), np.full((6, length), np.nan)
    values[1, [0, -1]], values[2, :2], values[3, [0, -2, -1]] = 0, 1000, [1, np.nan, 2]
    values[4, [0, -1]], values[5] = [np.inf, 1], np.nan
    expected[1:3] = np.where(values[1:3] < 0, -np.inf if log else 0, np.log(0.5) if log else 0.5)
    values, expected = (np.moveaxis(each, 1, axis).copy() for each in (values, expected))
    assert_close(db.softmax(values, axis, log=log), expected, "float32")


@pytest.mark.parametrize("length", [3, 5000, 70_000])
@pytest.mark.parametrize(("dtype", "margin"), [("float32", 30), ("float64", 60)])
def test_a_near_certain_class_keeps_its_small_logarithm(length, dtype, margin):
    values = np.full((2, length), -margin, dtype)
    values[:, 1] = 0
    expected = -np.log1p((length - 1) * np.exp(-float(margin)))
    np.testing.assert_allclose(db.softmax(values, log=True).numpy()[:, 1], expected, rtol=1e-4)


def check_gradient(rng, shape, axis, dtype, log, view=db.asarray, out=None):
    y = (special.log_softmax if log else special.softmax)(rng.standard_normal(shape), axis)
    dy = random_array(rng, shape, dtype)
    y = y.astype(dy.dtype)
    backward = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    expected = backward(*(torch.from_numpy(as_float64(a)) for a in (dy, y)), axis, torch.float64)
    result = db.softmax_backward(view(dy), view(y), axis, log=log, out=out)
    assert_close(result, expected, dtype, max(float(expected.abs().max()), float(y.max()), 1e-4))


@pytest.mark.parametrize("seed", range(40))
def test_gradients_of_random_views(seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 4]
    shape = random_shape(rng, rng.integers(1, 5), (1, 2, 3, 8, 21))
    axis = int(rng.integers(-len(shape), len(shape)))
    out = any_out(rng, shape, dtype) if seed % 5 < 2 else None
    check_gradient(rng, shape, axis, dtype, seed % 3 == 0, lambda a: any_view(rng, a), out)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((129, 21), 1),
        ((40, 1000), 1),
        ((3, 16_384), 1),
        ((3, 16_388), 1),
        ((2, 300_001), 1),
        ((2, 256, 9, 12), 1),
        ((40_000, 12), 0),
    ],
)
def test_gradients_of_short_and_long_slices(shape, axis, dtype):
    for log in (False, True):
        check_gradient(np.random.default_rng(0), shape, axis, dtype, log)


@pytest.mark.parametrize("log", [False, True])
def test_the_gradient_is_autograds_with_a_masked_entry(log):
    x = torch.tensor([[0.5, -np.inf, 2.0]], requires_grad=True)
    dy, y = torch.tensor([[1.0, 0.0, -3.0]]), db.softmax(x.detach(), log=log)
    (x.log_softmax if log else x.softmax)(1).backward(dy)
    assert_close(db.softmax_backward(dy, y, log=log), x.grad, "float32")


def test_a_gradient_has_the_shape_of_y_and_the_layout_of_dy():
    y = db.zeros((2, 5, 3, 4))
    assert db.softmax_backward(y.to(layout="NHWC"), y, 1).layout == "NHWC"
    assert db.softmax_backward(y[:, :0], y[:, :0], 1).shape == (2, 0, 3, 4)
    with pytest.raises(ValueError, match="dy has shape"):
        db.softmax_backward(y[:1], y)


def test_in_place_and_channels_last():
    values = random_array(np.random.default_rng(0), (2, 5, 3, 4))
    x = db.asarray(values).to(layout="NHWC")
    assert db.softmax(x, 1).layout == "NHWC"
    assert_softmax(db.softmax(x, 1, out=x), values, 1)


def test_empty_operands():
    assert [db.softmax(db.zeros((0, 3)), axis).shape for axis in (0, 1)] == [(0, 3)] * 2


@pytest.mark.parametrize(
    ("keywords", "error"),
    [({"axis": 1}, ValueError), ({"axis": None}, TypeError), ({"log": "no"}, TypeError)],
)
def test_bad_arguments(keywords, error):
    with pytest.raises(error, match=next(iter(keywords))):
        db.softmax([1.0], **keywords)
