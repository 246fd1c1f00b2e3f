"""Calls that repeat, and so find their plans, blocks and variant packs cached."""

import itertools

import numpy as np
import pytest

import dnnbind as db
from dnnbind.bindings import cuda
from tests.helpers.support import every_operation, hold_up, needs_cudnn, script_output

OFTEN = 5


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu"])
def test_they_read_fresh_values(activation, layout, dtype, device):
    inputs = [db.empty((2, 16, 9, 9), dtype=dtype, layout=layout) for _ in range(2)]
    w = db.full((16, 16, 2, 2), 1, dtype=dtype)
    for step in range(OFTEN):
        y = db.conv2d(inputs[step % 2].fill(step), w, activation=activation)
        assert (y.numpy() == 64 * step).all()


@pytest.mark.gpu
def test_a_plan_follows_the_stream_and_can_be_captured():
    x, w = (db.full((16, 16, n, n), 1, dtype="float16", layout="NHWC") for n in (9, 2))
    plan, stream = db.plan(db.conv2d, x, w), db.Stream()
    y, workspace = plan(x, w), db.empty(plan.workspace_bytes, dtype="uint8")
    for _ in range(OFTEN):
        plan(x, w, out=y, workspace=workspace)
    hold_up(stream)
    plan(x.fill(2, stream=stream), w, out=y, workspace=workspace)
    assert np.unique(y).tolist() == [128]
    with cuda.Graph(lambda: plan(x, w, out=y, workspace=workspace), stream) as graph:
        x.fill(3)
        graph.launch(stream)
        assert np.unique(y).tolist() == [192]


def test_like_layers_share_a_plan_but_not_their_operands(device):
    image = db.full((1, 16, 11, 13), 1, dtype="float16", layout="NHWC")
    filters = [db.full((16, 16, 1, 1), n / 16, dtype="float16", layout="NHWC") for n in (2, 1, 3)]
    for _ in range(OFTEN):
        x = image
        for w in filters:
            x = db.conv2d(x, w, residual=x)
        assert np.unique(x).tolist() == [3 * 2 * 4]


def test_different_plans_may_run_on_the_same_addresses(device):
    """cuDNN's engines give wrong values with a variant pack that another plan has run."""
    x, w, out = (db.empty(64, dtype="float64") for _ in range(3))
    for width, dtype in itertools.product(range(3, 9), ("float64", "float32", "float16")):
        image, taps, y = (
            db.Tensor.from_ptr(each.ptr, (1, 1, 1, n), dtype, device=device)
            for each, n in ((x, width), (w, 2), (out, width - 1))
        )
        with db.options(engine="cudnn"):
            db.conv2d(image.fill(width), taps.fill(2), out=y)
        assert set(y.numpy().flat) == {4 * width}


def test_every_operation_reads_fresh_values(device):
    rng, x, picks = np.random.default_rng(0), db.empty((40, 4)), db.asarray([3, 1])
    for _ in range(OFTEN):
        every_operation(x.fill(1), picks)
    results = every_operation(x.fill(values := rng.random((40, 4), "float32")), picks)
    with db.options(device="cpu"):
        expected = every_operation(db.asarray(values), db.asarray([3, 1]))
    for result, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, exact, rtol=1e-4, atol=1e-5)


def test_each_call_has_its_own_scalar(device):
    x, out = db.full(4, 1), db.empty(4)
    for number in (0.0, -0.0, 2.0, np.nan):
        db.divide(x, number, out=out)
        with np.errstate(divide="ignore"):
            np.testing.assert_array_equal(out, 1 / np.full(4, number))


WARM = """
    import sys
    import dnnbind as db
    from tests.helpers import injection
    spy, _ = injection.start()
    x, w = (db.empty(s, dtype="float16", layout="NHWC") for s in ((1, 32, 8, 8), (32, 32, 3, 3)))
"""


@needs_cudnn
@pytest.mark.parametrize(
    ("call", "most"),
    [("db.conv2d(x, w, padding=1)", 9), ("db.add(x, x)", 9), ("db.max_pool(x, 2)", 9)],
)
def test_a_warm_call_runs_few_functions_and_no_finalizer(call, most):
    """An interrupt that lands in a finalizer is lost."""
    code = f"""
    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("dnnbind"):
            print(frame.f_code.co_name)
    for profile in (None, None, note):
        sys.setprofile(profile)
        {call}
        sys.setprofile(None)
    """
    functions = script_output(WARM + code).split()
    assert "dispatch" in functions
    assert functions[-1] == "run", "nothing runs when the result is dropped"
    assert len(functions) <= most, functions


@needs_cudnn
def test_a_loop_makes_no_native_calls_but_its_launches():
    code = """
    def lap():
        for size in range(8, 200):
            db.add(y := db.conv2d(db.empty((1, 32, 8, size), dtype="float16", layout="NHWC"), w), y)
    lap(), lap()
    names = set()
    spy.fails = names.add
    lap()
    print(*sorted(names))
    """
    names = script_output(WARM + code).split()
    assert names == ["cuCtxGetCurrent", "cuLaunchKernelEx", "cudnnBackendExecute"]


@pytest.mark.gpu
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


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["db.conv2d(x, w)", "db.add(x, x)"])
def test_a_launch_that_blocks_on_a_full_queue_lets_a_host_callback_run(call):
    pytest.importorskip("cupy")
    code = f"""
        import time, cupy
        import dnnbind as db
        x, w = db.full((1, 32, 8, 8), 1), db.full((32, 32, 1, 1), 1)
        {call}
        cupy.cuda.Stream.null.launch_host_func(time.sleep, 0.5)
        for _ in range(5000):
            y = {call}
        print(y.numpy().min() > 1)
    """
    assert script_output(code, DNNBIND_DEVICE="cuda") == "True"
