"""Calls that repeat often enough to be replayed as CUDA graphs."""

from unittest import mock

import numpy as np
import pytest

import dnnbind as db
from dnnbind._backends.cuda.runtime import replay
from dnnbind.bindings import cuda
from tests.helpers.support import every_operation, hold_up, script_output

pytestmark = pytest.mark.gpu

OFTEN = 3 * replay.CALLS_BEFORE_CAPTURE


@pytest.fixture
def alone(monkeypatch):
    """The test runner has threads of its own, but they never use the GPU."""
    monkeypatch.setattr(replay, "_is_only_thread", lambda: True)
    with db.options(device="cuda"):
        yield


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu"])
def test_replays_read_fresh_values(activation, layout, dtype):
    inputs = [db.empty((2, 16, 9, 9), dtype=dtype, layout=layout) for _ in range(2)]
    w = db.full((16, 16, 2, 2), 1, dtype=dtype)
    for step in range(OFTEN):
        y = db.conv2d(inputs[step % 2].fill(step), w, activation=activation)
        assert (y.numpy() == 64 * step).all()


@pytest.mark.usefixtures("alone")
def test_a_replay_follows_the_stream_and_can_be_captured():
    x, w = (db.full((16, 16, n, n), 1, dtype="float16", layout="NHWC") for n in (9, 2))
    plan, stream = db.plan(db.conv2d, x, w), db.Stream()
    y, workspace = plan(x, w), db.empty(plan.workspace_bytes, dtype="uint8")
    for _ in range(OFTEN):
        plan(x, w, out=y, workspace=workspace)
    assert plan._route._graphs
    hold_up(stream)
    plan(x.fill(2, stream=stream), w, out=y, workspace=workspace)
    assert np.unique(y).tolist() == [128]
    with cuda.Graph(lambda: plan(x, w, out=y, workspace=workspace), stream) as graph:
        x.fill(3)
        graph.launch(stream)
        assert np.unique(y).tolist() == [192]


@pytest.mark.usefixtures("alone")
def test_each_of_a_deep_networks_like_layers_is_replayed():
    image = db.full((1, 16, 11, 13), 1, dtype="float16", layout="NHWC")
    filters = [db.full((16, 16, 1, 1), 1 / 32, dtype="float16", layout="NHWC") for _ in range(35)]
    for _ in range(OFTEN):
        x = image
        for w in filters:
            x = db.conv2d(db.conv2d(db.conv2d(x, w), w), w, residual=x)
    assert len(db.plan(db.conv2d, x, w, residual=x)._route._graphs) >= len(filters)
    np.testing.assert_allclose(x.numpy(), 1.125**35, rtol=0.02)


@pytest.mark.usefixtures("alone")
def test_other_operations_are_replayed_on_fresh_values():
    rng, x, picks = np.random.default_rng(0), db.empty((40, 4)), db.asarray([3, 1])
    for _ in range(OFTEN):
        every_operation(x.fill(1), picks)
    with mock.patch.object(
        cuda.Graph, "_launch", side_effect=cuda.Graph._launch, autospec=True
    ) as launch:
        results = every_operation(x.fill(values := rng.random((40, 4), "float32")), picks)
    assert launch.call_count >= len(results)
    with db.options(device="cpu"):
        expected = every_operation(db.asarray(values), db.asarray([3, 1]))
    for result, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, exact, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("alone")
def test_a_replay_keeps_to_its_own_number():
    x, out = db.full(4, 1), db.empty(4)
    for number in (0.0, -0.0, 2.0, np.nan):
        for _ in range(OFTEN):
            db.divide(x, number, out=out)
        with np.errstate(divide="ignore"):
            np.testing.assert_array_equal(out, 1 / np.full(4, number))


def test_no_capture_breaks_another_threads_wait():
    code = """
        import threading
        import dnnbind as db

        def wait():
            while not done:
                db.synchronize()

        done, w = False, db.full((1, 1, 1, 1), 1)
        thread = threading.Thread(target=wait)
        thread.start()
        for width in range(1, 30):
            x = db.full((1, 1, 1, width), 1)
            for _ in range(100):
                db.conv2d(x, w)
        done = True
    """
    assert script_output(code, DNNBIND_DEVICE="cuda") == ""
