"""Sampling at the points of a grid, against PyTorch in float64, a plain loop and ONNX's cases."""

import itertools

import numpy as np
import pytest

import dnnbind as db
from tests.compiler.checks import maker, steps_of
from tests.helpers.grid_sample import sampled
from tests.helpers.support import (
    any_out,
    any_view,
    assert_close,
    assert_same,
    numpy_dtype,
    random_array,
    random_shape,
)

pytestmark = pytest.mark.usefixtures("device")

MODES = ("linear", "nearest", "cubic")
PADDING_MODES = ("zeros", "border", "reflection")
modes = pytest.mark.parametrize("mode", MODES)
padding_modes = pytest.mark.parametrize("padding_mode", PADDING_MODES)


def methods(mode):
    for padding_mode, corners in itertools.product(PADDING_MODES, (False, True)):
        yield {"mode": mode, "padding_mode": padding_mode, "align_corners": corners}


def random_grid(rng, images, size, dtype="float32", reach=3.5):
    """Return multiples of 1/32: their positions are exact in any dtype, and some are ties."""
    steps = int(reach * 32)
    grid = rng.integers(-steps, steps + 1, (images, *size, len(size))) / 32
    return grid.astype(numpy_dtype(dtype))


def check(x, grid, method, place=db.asarray, out=None):
    result = db.grid_sample(place(x), place(grid), **method, out=out)
    assert out is None or result is out
    assert_close(result, sampled(x, grid, **method), x.dtype.name, 2)


@modes
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_views(rank, mode):
    rng = np.random.default_rng([rank, MODES.index(mode)])
    for method in [*methods(mode)] * 3:
        shape = (*random_shape(rng, 2, (1, 2, 3, 9)), *random_shape(rng, rank, (1, 2, 3, 8, 13)))
        size = random_shape(rng, rank, (1, 4, 7))
        x, grid = random_array(rng, shape), random_grid(rng, shape[0], size)
        out = any_out(rng, shape[:2] + size, "float32") if rng.random() < 0.5 else None
        check(x, grid, method, lambda array: any_view(rng, array), out)


@pytest.mark.parametrize(
    ("dtype", "grid_dtype", "shape", "mode"),
    [
        ("float16", "float16", (2, 24, 5, 6), "linear"),
        ("float16", "float32", (2, 6, 5, 6), "cubic"),
        ("bfloat16", "bfloat16", (2, 16, 9), "nearest"),
        ("bfloat16", "float32", (2, 8, 3, 4, 5), "cubic"),
        ("float32", "float32", (2, 12, 5, 6), "linear"),
        ("float64", "float64", (2, 10, 5, 6), "cubic"),
    ],
)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_dtypes_and_layouts(dtype, grid_dtype, shape, mode, layout):
    rng = np.random.default_rng(0)
    x = random_array(rng, shape, dtype)
    grid = random_grid(rng, 2, (7, 3, 4)[: x.ndim - 2], grid_dtype, 1.5)
    for method in methods(mode):
        result = db.grid_sample(db.asarray(x).to(layout=layout), grid, **method)
        assert result.layout == layout
        assert_close(result, sampled(x, grid, **method), dtype, 2)


@pytest.mark.parametrize("channels", [slice(0, 8), slice(4, 12), slice(1, 9), slice(0, 6)])
@pytest.mark.parametrize("pitch", [12, 13])
def test_some_of_the_channels_last(channels, pitch):
    rng = np.random.default_rng(0)
    x, grid = random_array(rng, (2, pitch, 5, 6)), random_grid(rng, 2, (4, 3), reach=1.5)
    whole = db.zeros((2, 12, 4, 3), dtype="float32", layout="NHWC")
    db.grid_sample(db.asarray(x).to(layout="NHWC")[:, channels], grid, out=whole[:, channels])
    expected = np.zeros(whole.shape)
    expected[:, channels] = sampled(x[:, channels], grid)
    assert_close(whole, expected, "float32", 2)


def test_a_large_result():
    rng = np.random.default_rng(0)
    check(random_array(rng, (2, 19, 30, 40)), random_grid(rng, 2, (170, 165), reach=1.25), {})


def test_broadcast_operands_and_an_out_that_is_the_input():
    rng = np.random.default_rng(0)
    x, grid = random_array(rng, (3, 3, 5, 6)), random_grid(rng, 3, (5, 6), reach=1)
    one_x, one_grid = (db.broadcast_to(each[:1], each.shape) for each in (x, grid))
    assert_close(db.grid_sample(one_x, grid), sampled(one_x, grid), "float32", 2)
    assert_close(db.grid_sample(x, one_grid), sampled(x, one_grid), "float32", 2)
    both = db.asarray(x.copy())
    assert_close(db.grid_sample(both, grid, out=both), sampled(x, grid), "float32", 2)


def test_a_float32_grid_keeps_its_precision_for_half_data():
    x = (np.arange(4097) % 2).astype("float16").reshape(1, 1, 1, -1)
    grid = [[[[(i / 2048 - 1), 0] for i in (4093, 4094, 4095)]]]
    assert db.grid_sample(x, grid, align_corners=True).tolist() == [[[[1, 0, 1]]]]


def test_the_nearest_pixel_is_the_even_one_and_is_copied():
    x = np.float32([[[-0.0, 1, np.inf, 3, 1e-42]]])
    grid = np.float32([-1.25, -0.75, -0.25, 0.25, 0.75, 1.25]).reshape(1, -1, 1)
    result = db.grid_sample(x, grid, mode="nearest", align_corners=True)
    assert_same(result, x[..., [0, 0, 2, 2, 4, 4]])


@modes
@padding_modes
def test_wild_coordinates(mode, padding_mode):
    x = random_array(np.random.default_rng(0), (1, 3, 4, 5))
    grid, tame = (
        np.float32([[[(g, 0.25) for g in values], [(0.25, g) for g in values]]])
        for values in ([np.nan, np.inf, -np.inf, 3e38, -3e38, 5e9, -5e9], [-1, *[9, -9] * 3])
    )
    for corners in (False, True):
        method = {"mode": mode, "padding_mode": padding_mode, "align_corners": corners}
        result = np.asarray(db.grid_sample(x, grid, **method))
        expected = sampled(x, tame, **method)
        known = slice(1 if padding_mode == "reflection" else None)
        assert_close(result[..., known], expected[..., known], "float32", 2)
        with db.options(device="cpu"):
            on_the_cpu = np.asarray(db.grid_sample(x, grid, **method))
        assert np.isfinite(result).all()
        assert_close(result, on_the_cpu, "float32", 2)


def test_devices_choose_the_same_pixels_beside_ties():
    x = np.arange(999, dtype="float32").reshape(1, 1, -1)
    ties = np.float32(np.arange(-2000, 3000) * 2 / 999 - 1)
    grid = np.stack([np.nextafter(ties, -9), ties, np.nextafter(ties, 9)]).reshape(1, -1, 1)
    for method in methods("nearest"):
        result = db.grid_sample(x, grid, **method)
        with db.options(device="cpu"):
            assert_same(result, db.grid_sample(x, grid, **method))


@pytest.mark.parametrize("length", [2**24 + 1, 2**24 + 4, 2**31 + 1])
def test_the_ends_of_an_axis_whose_length_is_rounded(length):
    x, grid = db.broadcast_to([[[7.0]]], (1, 1, length)), [[[-np.inf], [0.0], [np.inf]]]
    assert db.grid_sample(x, grid).tolist() == [[[0, 7, 0]]]
    assert db.grid_sample(x, grid, padding_mode="border").tolist() == [[[7, 7, 7]]]


@modes
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_tap_outside_adds_nothing(mode, value):
    x = np.full((1, 3, 4, 4), value, "float32")
    grid = np.float32([[[(-2, 0), (2, 0), (0, -2), (0, 2), (2, 2), (np.inf, 0)]]])
    assert not np.asarray(db.grid_sample(x, grid, mode=mode)).any()


def test_onnx_cases():
    # Importing the module registers its cases. ONNX's loader takes seconds to build all others.
    pytest.importorskip("onnx.backend.test.case.node.gridsample")
    from onnx import helper
    from onnx.backend.test.case.node import _NodeTestCases

    cases = [case for case in _NodeTestCases if case.name.startswith("test_gridsample")]
    assert len(cases) >= 18
    for case in cases:
        (node,), ((operands, (expected,)),) = case.model.graph.node, case.data_sets
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        method = {k: v.decode() if isinstance(v, bytes) else v for k, v in given.items()}
        result = np.asarray(db.grid_sample(*operands, **method))
        np.testing.assert_allclose(result, expected, case.rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((0, 3, 4, 4), (2, 2)), ((2, 0, 4, 4), (2, 2)), ((2, 3, 4, 4), (0, 2)), ((2, 3, 0), (0,))],
)
def test_empty_results(shape, size):
    grid = np.zeros((shape[0], *size, len(size)), "float32")
    assert db.grid_sample(np.zeros(shape, "float32"), grid).shape == shape[:2] + size


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mode": "bilinear"}, ValueError, "mode must be one of 'linear'"),
        ({"padding_mode": "wrap"}, ValueError, "padding_mode must be one of 'zeros'"),
        ({"padding_mode": 0}, TypeError, "padding_mode must be one of"),
        ({"align_corners": "no"}, TypeError, "align_corners must be True or False"),
        ({"x": np.zeros((2, 3), "f4")}, ValueError, "x with 3 to 5 axes"),
        ({"x": np.zeros((2, 3, 0, 5), "f4")}, ValueError, "nothing can fill"),
        ({"x": np.zeros((2, 3, 4, 5), "u1")}, TypeError, "x is uint8"),
        ({"grid": np.zeros((2, 6, 7, 2), "f2")}, TypeError, "grid is float16, but x is float32"),
        ({"grid": np.zeros((2, 2, 6, 7), "f4")}, ValueError, r"takes \(2, H, W, 2\)"),
        ({"grid": np.zeros((1, 6, 7, 2), "f4")}, ValueError, "grid has shape"),
        ({"grid": np.zeros((2, 6, 2), "f4")}, ValueError, "grid has shape"),
        ({"grid": 0.5}, ValueError, "grid has shape"),
        ({"grid": None}, TypeError, "grid must be an array"),
        ({"out": np.zeros((2, 3, 4, 5), "f4")}, ValueError, "shape"),
    ],
)
def test_bad_arguments(changes, error, message):
    good = {"x": np.zeros((2, 3, 4, 5), "f4"), "grid": np.zeros((2, 6, 7, 2), "f4")}
    with pytest.raises(error, match=message):
        db.grid_sample(**good | changes)


def test_a_plan_and_a_capture_see_a_new_grid():
    rng = np.random.default_rng(0)
    x, grid = db.asarray(random_array(rng, (2, 3, 5, 6))), db.asarray(random_grid(rng, 2, (4, 4)))
    plan = db.plan(db.grid_sample, x, grid, padding_mode="border")
    graph = db.capture(lambda: db.grid_sample(x, grid, padding_mode="border"))
    grid.fill(random_grid(rng, 2, (4, 4), reach=1))
    for result in (plan(x, grid), graph()):
        assert_close(result, sampled(x, grid, padding_mode="border"), "float32", 2)


def test_channels_stay_last_between_compiled_convolutions():
    make = maker("float16")
    w1, w2 = make(8, 8, 3, 3, spread=0.1), make(8, 8, 3, 3, spread=0.1)

    def fn(x, grid):
        return db.conv2d(db.grid_sample(db.conv2d(x, w1), grid), w2)

    steps = steps_of(fn, make(2, 8, 9, 9), make(2, 6, 7, 2, spread=0.5))
    assert steps[:4] == ["to NHWC", "conv2d", "grid_sample", "conv2d"]


def test_a_compiled_result_does_not_take_the_order_of_its_grid():
    make = maker("float16")
    w1, w2 = make(2, 8, 1, 1, spread=0.1), make(8, 8, 3, 3, spread=0.1)

    def fn(x, guide):
        flow = db.conv2d(guide, w1).permute((0, 2, 3, 1))
        return db.conv2d(db.grid_sample(x, flow), w2)

    steps = steps_of(fn, make(2, 8, 3, 3, layout="NHWC"), make(2, 8, 6, 7))
    assert steps[steps.index("grid_sample") + 1 :] == ["conv2d"]
