"""Each tile of the implicit GEMM, against PyTorch in float64."""

import math

import numpy as np
import pytest

import dnnbind as db
from dnnbind._backends import backend_for
from dnnbind._backends.cuda.ops.conv.heuristics import implicit_gemms
from dnnbind._backends.cuda.ops.conv.implicit_gemm import ENGINE, TILES
from dnnbind._backends.cuda.planning.select import Search
from dnnbind._core.geometry import Geometry
from dnnbind._core.options import Policy
from dnnbind._core.problems.conv import ConvProblem, Direction
from tests.helpers.problems import forced, run_problem, specs_of, with_pitch
from tests.helpers.support import (
    as_float64,
    assert_conv,
    assert_same,
    random_array,
)

pytestmark = pytest.mark.gpu

# The layers of a case share one kernel for each tile.
CASES = {
    "vectors": ("float16", "float16", False, "silu", (8, 24, 40, 72)),
    "residual": ("bfloat16", "float32", True, "relu", (16, 32, 136)),
    "elements": ("float16", None, True, None, (1, 19, 67)),
}


def random_layer(rng, filters):
    """Return the shapes of x and w, and a geometry that gives at least one output."""
    rank, channels = rng.choice([1, 2, 2, 2]), int(rng.choice([8, 24, 32, 40, 104]))
    taps, stride, dilation = (tuple(rng.integers(1, n, rank).tolist()) for n in (5, 4, 3))
    padding = tuple(map(tuple, rng.integers(0, 4, (rank, 2)).tolist()))
    geometry = Geometry(stride, padding, dilation, 1, bool(rng.random() < 0.3))
    size = (n + int(rng.integers(14)) for n in geometry.window(taps))
    return (int(rng.integers(1, 4)), channels, *size), (filters, channels, *taps), geometry


def channels_last(array, padding=0):
    """Return an NHWC view in which so many NaN follow each pixel, and its base."""
    view, base = with_pitch(np.moveaxis(array, 1, -1), padding)
    return view.permute(0, array.ndim - 1, *range(1, array.ndim - 1)), base


def check(tile, rng, x_shape, w_shape, geometry, case):
    dtype, bias, has_residual, activation, _ = CASES[case]
    x, y_shape = random_array(rng, x_shape, dtype), geometry.output_shape(x_shape, w_shape)
    w = (rng.normal(size=w_shape) / math.sqrt(math.prod(w_shape[1:]))).astype(x.dtype)
    tensors = {"x": channels_last(x, 8 * rng.integers(3))[0], "w": channels_last(w)[0]}
    if rng.random() < 0.3:  # a negative stride
        tensors["x"], x = tensors["x"][:, :, ::-1], x[:, :, ::-1]
    addends = {}
    if bias:
        addends["bias"] = random_array(rng, w_shape[0], bias)
        tensors["bias"] = db.asarray(addends["bias"])
    if has_residual:
        addends["residual"] = random_array(rng, y_shape, dtype)
        tensors["residual"] = channels_last(addends["residual"], 16)[0]
    tensors["y"], base = channels_last(np.zeros(y_shape, x.dtype), 8)
    specs = specs_of(tensors)
    fields = {"geometry": geometry, "activation": activation, "is_compiled": True}
    problem = ConvProblem(Direction.FORWARD, **specs, **fields)
    search = Search(backend_for(problem.y.device)._gpu, Policy())
    named = [each for each in implicit_gemms(problem, search) if each.tile == tile]
    executable, results = forced(problem, *named), []
    for _ in range(2):
        base[...] = np.nan
        run_problem(problem, tensors, executable)
        results.append(np.array(base.numpy()))
    result, beside = np.split(results[0], [w_shape[0]], -1)
    keywords = vars(geometry) | addends | {"activation": activation}
    assert_conv(np.moveaxis(result, -1, 1), x.copy(), w, f"{problem}, {geometry}", **keywords)
    assert np.isnan(as_float64(beside)).all()
    assert_same(*results)


@pytest.fixture(autouse=True)
def on_ampere():
    if backend_for(db.Device("cuda"))._gpu.properties.capability < 80:
        pytest.skip("the kernel needs Ampere")
    with db.options(device="cuda"):
        yield


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_odd_geometries(tile, case):
    rng = np.random.default_rng([tile.rows, tile.columns, len(case)])
    for filters in CASES[case][-1] * 2:
        check(tile, rng, *random_layer(rng, filters), case)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_depth_that_goes_round_every_ring_and_tiles_that_span_images(tile):
    geometry = Geometry((1, 1), ((1, 1), (1, 1)), (1, 1), 1, False)
    check(tile, np.random.default_rng(0), (3, 216, 7, 7), (24, 216, 3, 3), geometry, "vectors")


def test_a_compiled_call_writes_into_a_slice_of_a_concatenation():
    rng = np.random.default_rng(0)
    x, w, bias = (random_array(rng, s, "float16") for s in ((2, 32, 9, 11), (24, 32, 3, 3), (24,)))
    joined = db.zeros((2, 40, 9, 11), dtype="float16", layout="NHWC")
    operands = [db.asarray(each).to(layout="NHWC") for each in (x, w)]
    keywords = {"padding": 1, "bias": bias, "activation": "silu"}
    fast = db.compile(lambda x, w: db.conv2d(x, w, **keywords, out=joined[:, 16:]).ndim)
    with db.options(engine="direct"):
        fast(*operands)
        assert ENGINE in fast.explain(*operands)
    assert_conv(joined[:, 16:], x, w, **keywords)
    assert not joined[:, :16].numpy().any()
