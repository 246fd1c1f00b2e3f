"""The gated dense layer, and each candidate of a dense layer on a GPU, against float64."""

import math

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind._backends.cuda.ops.linear.tiles import TILES
from dnnbind._core.problems.linear import GatedLinearProblem, LinearProblem
from tests.helpers.problems import candidates_of, forced, run_problem, specs_of, with_pitch
from tests.helpers.support import (
    ACTIVATIONS,
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    random_array,
    random_shape,
)


def random_layer(rng, rows, depth, columns, dtype, words):
    """Return a layer's inputs. A "gate" has a row for each image, and a "full" one for each row."""
    x = random_array(rng, (*rows, depth), dtype)
    w = (rng.normal(size=(columns, depth)) / math.sqrt(depth or 1)).astype(x.dtype)
    arrays = {"x": x, "w": w}
    if "bias" in words:
        arrays["bias"] = random_array(rng, columns, "float32" if "wide" in words else dtype)
    if "residual" in words:
        arrays["residual"] = random_array(rng, (*rows, columns), dtype)
    if "gate" in words:
        shape = x.shape if "full" in words else (*rows[:-1], 1, depth)
        arrays["gate"] = rng.random(shape).astype(x.dtype)
    return arrays


def exact(arrays, activation):
    wide = {name: as_float64(array) for name, array in arrays.items()}
    x = as_float64((wide["x"] * wide.get("gate", 1)).astype(arrays["x"].dtype))
    total = x @ wide["w"].T + wide.get("bias", 0) + wide.get("residual", 0)
    return ACTIVATIONS[activation](torch.from_numpy(total))


def problem_on(tensors, activation):
    specs = {"bias": None, "residual": None} | specs_of(tensors)
    if "gate" not in specs:
        return LinearProblem(**specs, activation=activation)
    specs["gate"] = specs["gate"].broadcast(specs["x"].shape)
    return GatedLinearProblem(**specs, activation=activation)


def check_candidates(arrays, activation, padding, wanted):
    """Run each candidate with that in its name twice, between rows of NaN that must stay."""
    expected, dtype = exact(arrays, activation), arrays["x"].dtype
    tensors = {name: with_pitch(array, padding)[0] for name, array in arrays.items()}
    tensors["result"], base = with_pitch(np.full(expected.shape, np.nan, dtype), padding)
    problem = problem_on(tensors, activation)
    chosen = [each for each in candidates_of(problem) if wanted(str(each))]
    if not chosen:
        pytest.skip("this GPU has no such candidate")
    for candidate in chosen:
        executable, results = forced(problem, candidate), []
        for _ in range(2):
            base[...] = np.nan
            run_problem(problem, tensors, executable)
            results.append(np.array(base.numpy()))
        result, beside = np.split(results[0], [expected.shape[-1]], -1)
        assert_close(result, expected, dtype.name, 2)
        assert np.isnan(as_float64(beside)).all()
        assert_same(*results)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("seed", range(12))
def test_a_gate_on_random_views(seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 4]
    rows, sizes = random_shape(rng, rng.integers(1, 4)), random_shape(rng, 2, (1, 3, 8, 24, 66))
    words = ["gate", *(word for word in ("bias", "residual", "full") if rng.random() < 0.5)]
    arrays, activation = random_layer(rng, rows, *sizes, dtype, words), (None, "silu")[seed % 3 > 0]
    tensors = {name: any_view(rng, array) for name, array in arrays.items()}
    tensors["result"] = any_out(rng, (*rows, sizes[1]), dtype)
    run_problem(problem_on(tensors, activation), tensors)
    assert_close(tensors["result"], exact(arrays, activation), dtype, 2)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 8, 8), (3, 0, 8), (3, 8, 0)])
def test_a_gate_on_empty_arrays(rows, depth, columns):
    rng = np.random.default_rng(0)
    arrays = random_layer(rng, (2, rows), depth, columns, "float16", "bias gate")
    tensors = {name: db.asarray(array) for name, array in arrays.items()}
    tensors["result"] = db.empty((2, rows, columns), dtype="float16")
    run_problem(problem_on(tensors, "relu"), tensors)
    assert_close(tensors["result"], exact(arrays, "relu"), "float16")


# The shapes of a case share one kernel for each tile. The longest depth goes round every ring.
CASES = {
    "vectors": (
        ("float16", "bias", "silu", 8),
        [((1,), 8, 8), ((301,), 24, 72), ((131,), 200, 136), ((19,), 1864, 40)],
    ),
    "gate": (
        ("bfloat16", "bias wide residual gate", None, 16),
        [((7, 49), 144, 24), ((2, 196), 40, 112), ((3, 19), 1608, 32)],
    ),
    "pairs": (
        ("float16", "bias", "hardswish", 2),
        [((1,), 4, 96), ((32,), 10, 240), ((137,), 28, 104), ((5,), 1154, 6)],
    ),
    "elements": (
        ("float16", "residual gate full", "gelu", 2),
        [((2, 3), 1, 1), ((3, 45), 37, 101), ((2, 9), 1301, 7)],
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_tile(tile, case):
    (dtype, words, activation, padding), shapes = CASES[case]
    name = f"direct mma kernel, {tile} tiles"
    for shape in shapes:
        arrays = random_layer(np.random.default_rng(0), *shape, dtype, words)
        with db.options(device="cuda"):
            check_candidates(arrays, activation, padding, name.__eq__)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "words", "activation"),
    [
        ((1,), 8, 8, "float16", "bias", "silu"),
        ((9001,), 96, 904, "float16", "bias", "silu"),
        ((5, 199), 456, 264, "bfloat16", "bias residual gate", "hardswish"),
    ],
)
def test_the_other_candidates(rows, depth, columns, dtype, words, activation):
    arrays = random_layer(np.random.default_rng(0), rows, depth, columns, dtype, words)
    with db.options(device="cuda"):
        check_candidates(arrays, activation, 8, lambda name: not name.startswith("direct mma"))


@pytest.mark.gpu
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_nan_and_infinity_stay_in_their_row_and_column(tile):
    arrays = random_layer(np.random.default_rng(0), (70,), 24, 40, "float16", "bias")
    arrays["x"][3, 23], arrays["x"][69, 0], arrays["w"][39, 23] = np.nan, np.inf, np.nan
    with db.options(device="cuda"):
        check_candidates(arrays, "silu", 8, f"direct mma kernel, {tile} tiles".__eq__)
