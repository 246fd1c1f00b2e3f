"""dnnbind in worker processes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import dnnbind as db


@pytest.fixture
def layer(device):
    x = db.asarray(np.arange(8.0).reshape(1, 2, 1, 4), dtype="bfloat16").to(layout="NHWC")
    return x, db.full((2, 2, 1, 2), 1, dtype="bfloat16")


def assert_answer(y, device):
    assert (y.device, y.dtype.name, y.layout) == (device, "bfloat16", "NHWC")
    assert y.tolist() == [[[[10, 14, 18]]] * 2]


def test_spawned_workers(layer, device):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_answer(pool.submit(db.conv2d, *layer).result(), device)
        with pytest.raises(ValueError, match="groups"):
            pool.submit(db.conv2d, *layer, groups=3).result()


def test_dask_workers(layer, device):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
        x, w = layer
        assert_answer(client.submit(db.conv2d, client.scatter(x), w).result(), device)
