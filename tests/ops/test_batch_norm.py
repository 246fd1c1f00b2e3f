"""batch_norm, against PyTorch in float64."""

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.support import (
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    random_array,
    random_shape,
)

pytestmark = pytest.mark.usefixtures("device")


def random_vectors(rng, channels, dtypes):
    names = "mean", "var", "scale", "bias"
    vectors = {name: random_array(rng, channels, rng.choice(dtypes)) for name in names}
    return vectors | {"var": abs(vectors["var"])}


def assert_normalized(result, x, vectors, eps=1e-5):
    wide = {name: torch.from_numpy(as_float64(v)) for name, v in (vectors | {"x": x}).items()}
    given = map(wide.get, ("x", "mean", "var", "scale", "bias"))
    assert_close(result, torch.nn.functional.batch_norm(*given, eps=eps), x.dtype.name, 2)


@pytest.mark.parametrize("seed", range(48))
def test_random_views(seed):
    rng, dtype, eps = np.random.default_rng(seed), FLOATS[seed % 4], (1e-5, 0.5, 1e-3)[seed % 3]
    x = random_array(rng, random_shape(rng, rng.integers(2, 6), (1, 2, 3, 8, 16)), dtype)
    vectors = random_vectors(rng, x.shape[1], [dtype, "float32"][: 1 + (x.itemsize == 2)])
    for name in ("scale", "bias"):
        if rng.random() < 0.4:
            del vectors[name]
    views = {name: any_view(rng, vector) for name, vector in vectors.items()}
    out = any_out(rng, x.shape, dtype) if seed % 5 < 2 else None
    assert_normalized(db.batch_norm(any_view(rng, x), **views, eps=eps, out=out), x, vectors, eps)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", [4, 12, 64])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_half_data_keeps_its_layout_and_may_be_out(dtype, channels, layout):
    rng = np.random.default_rng(0)
    values = random_array(rng, (3, channels, 14, 12), "float16")
    x, vectors = (
        db.asarray(values, copy=True).to(layout=layout),
        random_vectors(rng, channels, [dtype]),
    )
    y = db.batch_norm(x, **vectors)
    assert y.layout == layout
    assert_normalized(y, values, vectors)
    assert_same(db.batch_norm(x, **vectors, out=x), y)


def test_a_large_mean_loses_no_precision():
    y = db.batch_norm([[1e7 + 1]], mean=[1e7], var=[9.0], scale=[0.3], eps=0)
    assert_close(y, [[0.1]], "float32")


@pytest.mark.parametrize("vector", [np.float32, list])
def test_the_vectors_may_hold_what_float16_cannot(vector):
    mean, var = vector([1e5, 0]), vector([1e10, 1e-10])
    y = db.batch_norm(np.float16([[0, 2**-14]]), mean=mean, var=var, eps=0)
    assert_close(y, [[-1, 2**-14 * 1e5]], "float16")


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty_operands(shape):
    vector = db.zeros(shape[1])
    assert db.batch_norm(db.zeros(shape), mean=vector, var=vector).shape == shape


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"x": [1.0, 2.0]}, ValueError, r"\(N, C"),
        ({"mean": [0.0]}, ValueError, r"mean must have shape \(2,\)"),
        ({"scale": [[1.0, 1.0]]}, ValueError, "scale"),
        ({"var": np.ones(2)}, TypeError, "var is float64"),
        ({"var": None}, TypeError, "both mean and var"),
        ({"bias": np.ones(2, "float16")}, TypeError, "bias is float16"),
        ({"eps": -1}, ValueError, "eps"),
        ({"eps": np.nan}, ValueError, "eps"),
        ({"eps": "1"}, TypeError, "eps"),
    ],
)
def test_bad_arguments(keywords, error, words):
    with pytest.raises(error, match=words):
        db.batch_norm(**{"x": db.zeros((3, 2)), "mean": [0.0, 0.0], "var": [1.0, 1.0]} | keywords)
