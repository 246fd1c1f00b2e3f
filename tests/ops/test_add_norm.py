"""The norm of a sum, which only compiled functions ask for, against PyTorch in float64."""

import dataclasses

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind._core.problems.norm import AddNormProblem
from tests.helpers.problems import EPS, run_problem, specs_of
from tests.helpers.support import (
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    h100_executable,
    problem_of,
    random_array,
    random_shape,
)
from tests.helpers.torch_layers import torch_norm


def check(name, arrays, keywords, has_total, place, out):
    """Compare the result and the sum. `place` puts an array on the device."""
    x, dtype = arrays["x"], arrays["x"].dtype.name
    total = (as_float64(x) + as_float64(arrays["residual"])).astype(x.dtype)
    plain = {key: array for key, array in arrays.items() if key != "residual"} | {"x": total}
    tensors = {key: place(array) for key, array in arrays.items()}
    tensors |= {"result": out(x.shape, dtype), "total": out(x.shape, dtype) if has_total else None}
    specs = {"scale": None, "bias": None} | specs_of(tensors)
    specs["residual"] = specs["residual"].broadcast(x.shape)
    norm = problem_of(getattr(db, name), **plain, **keywords).norm
    run_problem(AddNormProblem(norm=norm, **specs), tensors)
    wide = {key: torch.from_numpy(as_float64(array)) for key, array in plain.items()}
    assert_close(tensors["result"], torch_norm(name, **wide, **keywords, eps=EPS), dtype, 2)
    if has_total:
        assert_same(tensors["total"], total)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("seed", range(16))
def test_random_views(seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 4]
    name = ("layer_norm", "rms_norm", "group_norm")[seed % 3]
    shape = (int(rng.integers(1, 5)), 12, *random_shape(rng, rng.integers(1, 3), (3, 8, 13)))
    keywords = {"groups": 3, "activation": "silu"} if name == "group_norm" else {"axis": 1}
    repeated = tuple(size if rng.random() < 0.7 else 1 for size in shape)
    arrays = {"x": random_array(rng, shape, dtype), "residual": random_array(rng, repeated, dtype)}
    for key in ("scale",) if name == "rms_norm" else ("scale", "bias"):
        if rng.random() < 0.75:
            arrays[key] = random_array(rng, 12, dtype)
    placing = (lambda array: any_view(rng, array)), (lambda *kind: any_out(rng, *kind))
    check(name, arrays, keywords, rng.random() < 0.6, *placing)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    ("shape", "repeated", "dtype", "has_total"),
    [
        ((2, 197, 768), (2, 197, 768), "float16", True),
        ((8, 197, 768), (1, 197, 768), "bfloat16", True),
        ((3, 49, 96), (3, 49, 1), "float32", False),
        ((2, 100_000), (2, 100_000), "float16", True),  # too long for registers
        ((2, 100_000), (1, 100_000), "float32", False),
        ((0, 8), (1, 8), "float16", True),
    ],
)
def test_rows(shape, repeated, dtype, has_total):
    rng = np.random.default_rng(0)
    shapes = {"x": shape, "residual": repeated, "scale": shape[-1:], "bias": shape[-1:]}
    arrays = {key: random_array(rng, each, dtype) for key, each in shapes.items()}
    check(
        "layer_norm",
        arrays,
        {},
        has_total,
        db.asarray,
        lambda *kind: db.empty(kind[0], dtype=dtype),
    )


def test_the_sum_takes_a_launch_of_its_own_only_for_long_slices():
    for length, more in ((768, 0), (100_000, 1)):
        plain = problem_of(db.layer_norm, db.TensorSpec((197, length), "float16"))
        fields = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}
        fused = AddNormProblem(**fields, residual=plain.x, total=plain.result)
        assert list(fused.operands) == ["x", "residual", "result", "total"]
        assert h100_executable(fused).launches == h100_executable(plain).launches + more
