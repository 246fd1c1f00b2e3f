"""Tensors past 2 GiB, which cuDNN gets in pieces."""

import numpy as np
import pytest
from problems import random_problem
from support import CONVOLUTIONS, assert_conv, awkward_view

import dnnbind as db
from dnnbind._backends.cuda import split
from dnnbind._ops.dispatch import plan_cache

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("width", [20000, 32769])
def test_one_huge_image(width, layout):
    x = db.full((1, 2, 32768, width), [[[1]], [[2]]], dtype="float16", device="cuda", layout=layout)
    x[0, 1, -1, -1] = 5
    y = db.conv2d(x, np.ones((1, 2, 1, 1), "float16")).to(dtype="uint8").numpy().ravel()
    x.close()
    db.release_memory()
    assert y[-1] == 6
    assert y[:-1].min() == y[:-1].max() == 3


@pytest.mark.parametrize("seed", range(40))
def test_pieces_join_without_seams(seed, monkeypatch):
    rng, x, w, keywords = random_problem(seed)
    monkeypatch.setattr(split, "LARGEST_TENSOR", max(x.nbytes // 3, 8 * w.nbytes))
    plan_cache().cache_clear()
    with db.options(device="cuda"):
        y = CONVOLUTIONS[x.ndim - 2](
            awkward_view(rng, x, ("NCHW", "NHWC")[seed % 2]), w, **keywords
        )
    plan_cache().cache_clear()
    assert_conv(y, x, w, **keywords)
