"""A plan that cuDNN builds, and then refuses at its first execution."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

import dnnbind as db
from dnnbind._backends.cuda.cudnn.engines import EngineCandidate
from dnnbind._core.options import Policy
from dnnbind._dispatch.plan import plan_cache
from tests.helpers.random_calls import KINDS, random_call
from tests.helpers.support import (
    any_view,
    assert_conv,
    h100_executable,
    needs_cudnn,
    problem_of,
    random_array,
    script_output,
)

pytestmark = needs_cudnn

MOCK = """
    import sys, threading
    import dnnbind as db
    from tests.helpers import mock_driver
    mock = mock_driver.install()
    def empty(*shape, layout="NHWC"):
        return db.empty(shape, dtype="float16", layout=layout)
    def launches(call):
        mock.launches.clear()
        call()
        return ["cudnn" if "cudnn" in name else "kernel" for name, _ in mock.launches]
    def failure(call):
        try:
            call()
        except db.DnnbindError as error:
            return error
    x, w = empty(8, 32, 16, 16), empty(32, 32, 3, 3)
    convolve = lambda: db.conv2d(x, w)
"""


@pytest.mark.parametrize("status", [3000, 3010])
def test_the_next_candidate_runs_and_later_calls_go_straight_to_it(status):
    code = f"""
    mock.statuses += [{status}] * 3
    assert launches(convolve) == ["cudnn"] and not mock.statuses
    plan = db.plan(db.conv2d, x, w)
    lines = plan.explain().splitlines()
    assert "route: " + plan.engine in lines and "fallback: " + plan.engine in lines
    assert "declined to run with CUDNN_STATUS_NOT_SUPPORTED" in plan.explain()
    mock.statuses.append({status})
    assert failure(convolve).status == {status}, "a plan that has run is kept"
    assert launches(convolve) == ["cudnn"]
    """
    script_output(MOCK + code)


def test_a_warm_call_does_not_go_through_the_fallback():
    code = """
    convolve()
    sys.setprofile(lambda frame, *_: print(frame.f_globals["__name__"]))
    convolve()
    sys.setprofile(None)
    """
    modules = script_output(MOCK + code)
    assert "cudnn._executor" in modules
    assert "planning" not in modules


def test_another_failure_is_raised_and_the_plan_is_tried_again():
    code = """
    mock.statuses += [5000, 3010]
    assert failure(convolve).status == 5000
    assert "fallback" not in db.plan(db.conv2d, x, w).explain()
    assert launches(convolve) == ["cudnn"] and not mock.statuses
    """
    script_output(MOCK + code)


def test_if_cudnn_runs_nothing_our_kernel_does_or_the_error_lists_the_refusals():
    code = """
    mock.statuses += [3010] * 10000
    assert launches(lambda: db.conv2d(empty(1, 4, 9, 9), empty(4, 4, 3, 3))) == ["kernel"]
    for _ in range(2):
        assert isinstance(error := failure(convolve), db.NotSupportedError)
        assert "no route" in str(error) and "SHARED_MEMORY_INSUFFICIENT" in str(error)
    """
    script_output(MOCK + code)


def test_a_plan_keeps_to_the_workspace_that_it_announced():
    code = """
    x, w = (empty(*each.shape, layout="NCHW") for each in (x, w))
    plan, y = db.plan(db.conv2d, x, w), empty(8, 32, 14, 14, layout="NCHW")
    workspace = db.empty(announced := plan.workspace_bytes, dtype="uint8")
    reserved = mock.reserved
    mock.statuses.append(3010)
    for _ in range(2):
        assert launches(lambda: plan(x, w, out=y, workspace=workspace)) == ["cudnn"]
        assert (plan.workspace_bytes, mock.reserved) == (announced, reserved)
    assert announced and "fallback" in plan.explain()
    """
    script_output(MOCK + code)


def test_no_piece_runs_twice_when_a_later_one_is_refused():
    """The earlier piece has scaled its part of `out`. It lies at a border, so its plan differs."""
    code = """
    dy, dx = (empty(1, 32, 4096, 8193) for _ in range(2))
    call = lambda: db.conv_backward_data(dy, w, dx.shape, padding=1, beta=0.5, out=dx)
    mock.statuses += [0, 3010]
    assert launches(call).count("cudnn") == launches(call).count("cudnn") > 1
    assert not mock.statuses
    """
    script_output(MOCK + code)


def test_a_capture_and_other_threads_fall_back_too():
    code = """
    mock.statuses.append(3010)
    plan = db.plan(db.conv2d, x, w)
    assert launches(lambda: db.capture(plan, x, w)).count("cudnn") and not mock.statuses
    mock.statuses += [3010] * 4
    threads = [threading.Thread(target=db.conv2d, args=(x[:4], w)) for _ in range(8)]
    mock.launches.clear()
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(mock.launches) == 8
    """
    script_output(MOCK + code)


@pytest.fixture
def refusing(monkeypatch):
    """Return a function that makes cuDNN refuse to run the candidates that a predicate picks."""
    build = EngineCandidate.build

    def refuse(picks, bind=None):
        def build_refused(self, launches):
            refused = picks(self) and (lambda plan: db.check_cudnn(lambda *_: 3010))
            library = self.library._replace(bind=refused or bind or self.library.bind)
            return build(dataclasses.replace(self, library=library), launches)

        monkeypatch.setattr(EngineCandidate, "build", build_refused)
        plan_cache().clear()
        gc.collect()

    yield refuse
    plan_cache().clear()


def packed_layer(layout):
    x, w = (db.TensorSpec(s, "float16", layout) for s in ((8, 64, 28, 28), (64, 64, 3, 3)))
    return problem_of(db.conv2d, x, w)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("count", [1, 3, 9])
def test_a_replacement_fits_the_workspace_and_gets_it_only_if_it_needs_one(count, layout, refusing):
    seen, ran = [], []
    refusing(
        lambda each: seen.append(each) or (len(seen) <= count and each.engine.index != 0),
        bind=lambda plan: lambda pointers, *_: ran.append((plan.workspace_bytes, pointers)),
    )
    chosen = h100_executable(packed_layer(layout), Policy(engine="cudnn"))
    pointers = (1, 2, 3, 4)[: 3 + bool(chosen.workspace_bytes)]
    for _ in range(2):
        chosen.run(pointers, 0, ())
    (needed, given), again = ran
    assert needed <= chosen.workspace_bytes
    assert given == again[1] == pointers[: 3 + bool(needed)]


def test_the_other_candidates_are_freed_by_the_first_run_or_with_the_plan(refusing):
    seen = weakref.WeakSet()
    refusing(lambda each: seen.add(each.engine), bind=lambda plan: lambda *_: None)
    gc.disable()
    try:
        ran, unused = (h100_executable(packed_layer("NHWC")) for _ in range(2))
        ran.run((1, 2, 3, 4), 0, ())
        assert len(seen) == 1
        del unused
        assert not seen
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4000, 4008))
def test_the_values_are_right(seed, kind, refusing):
    refusing(lambda each: each.engine.rank == "choice 0" and each.engine.index != 0)
    call = random_call(kind, seed)
    with db.options(device="cuda", engine="cudnn"):
        arrays = {name: any_view(call.rng, array) for name, array in call.arrays.items()}
        for _ in range(2):
            out = any_view(call.rng, call.start)
            call.check(call.operation(**arrays, **call.keywords, out=out))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_the_generic_engine_is_right_on_a_crop(activation, layout, refusing):
    refusing(lambda each: each.engine.index != 0)
    rng = np.random.default_rng(0)
    x, w, bias = (random_array(rng, s, "float16") for s in ((2, 8, 16, 16), (8, 8, 3, 3), (8,)))
    with db.options(device="cuda", engine="cudnn"):
        image, filters = (db.asarray(each).to(layout=layout) for each in (x, w))
        y = db.conv2d(image[:, :, :12, :8], filters, bias=bias, activation=activation)
    assert_conv(y, x[:, :, :12, :8], w, bias=bias, activation=activation)
