"""Tensors past 2 GiB, which cuDNN gets in pieces, and the direct kernel whole."""

import numpy as np
import pytest
from problems import KINDS, random_call, random_problem
from support import awkward_view

import dnnbind as db
from dnnbind._backends.cuda import split
from dnnbind._ops.dispatch import plan_cache

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cudnn", "auto"])
def engine(request):
    with db.options(engine=request.param):
        yield


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("width", [20000, 32769])
def test_one_huge_image(width, layout, engine):
    x = db.full((1, 2, 32768, width), [[[1]], [[2]]], dtype="float16", device="cuda", layout=layout)
    x[0, 1, -1, -1] = 5
    y = db.conv2d(x, np.ones((1, 2, 1, 1), "float16")).to(dtype="uint8").numpy().ravel()
    x.close()
    db.release_memory()
    assert y[-1] == 6
    assert y[:-1].min() == y[:-1].max() == 3


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_gradients_of_one_huge_image(layout, engine):
    shape, keywords = (1, 2, 32768, 16385), {"dtype": "float16", "device": "cuda"}
    dy = db.zeros((1, 1, *shape[2:]), layout=layout, **keywords)
    dy[0, 0, 0, 0], dy[0, 0, -1, -1] = 1, 10
    w = np.array([1, 2], "float16").reshape(1, 2, 1, 1)
    dx = db.conv_backward_data(dy, w, shape, out=db.full(shape, np.nan, layout=layout, **keywords))
    assert dx[0, :, ::32767, ::16384].tolist() == [[[1, 0], [0, 10]], [[2, 0], [0, 20]]]
    assert db.sum(dx).item() == 33
    assert db.conv_backward_filter(dx, dy, w.shape).reshape(-1).tolist() == [101, 202]
    del dx, dy
    db.release_memory()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(40))
def test_pieces_join_without_seams(seed, kind, monkeypatch):
    _, x, w, _ = random_problem(seed)
    call, layout = random_call(kind, seed), ("NCHW", "NHWC")[seed % 2]
    monkeypatch.setattr(split, "LARGEST_TENSOR", max(x.nbytes // 3, 8 * w.nbytes))
    plan_cache().cache_clear()
    with db.options(device="cuda", engine="cudnn"):
        arrays = call.arrays | {"out": call.start}
        placed = {name: awkward_view(call.rng, a, layout) for name, a in arrays.items()}
        result = call.operation(**placed, **call.keywords)
    plan_cache().cache_clear()
    call.check(result)
