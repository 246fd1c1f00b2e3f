"""Ctrl-C, and signal handlers that call dnnbind."""

import ast
import sys

import pytest

from tests.helpers.support import ROOT, needs_cudnn, run_python, script_output


@needs_cudnn
@pytest.mark.parametrize(
    ("scenario", "interruption", "lines"),
    [
        ("warm", "ctrl_c", 500),
        ("cold", "ctrl_c", 300),
        ("options", "ctrl_c", 50),
        ("capture", "ctrl_c", 500),
        ("warm", "signal_handler", 500),
        ("cold", "signal_handler", 300),
    ],
)
def test_the_next_call_is_right_wherever_an_interrupt_falls(scenario, interruption, lines):
    done = run_python("-m", "tests.helpers.interrupts", scenario, interruption)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) >= lines


@needs_cudnn
def test_the_race_detector_notices_a_missing_event():
    code = """
        import dnnbind as db
        from dnnbind._core import ordering
        from tests.helpers import mock_driver, races
        mock = mock_driver.install(kind=races.RaceDetectingDriver)
        x = db.full(4, 1, device="cuda", stream=db.Stream())
        x.fill(2, stream=db.Stream())
        print(len(mock.races))
        ordering._wait = lambda *_: None
        x.fill(3, stream=db.Stream())
        print(len(mock.races))
    """
    assert script_output(code).split() == ["0", "1"]


def test_no_loop_stands_directly_under_a_lock():
    """See `ordering.locked`. Only some versions of Python would show the fault."""
    loops = ast.For, ast.While, ast.comprehension, ast.Try
    for file in (ROOT / "dnnbind").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.With) and ast.unparse(node.items[0]).endswith("lock"):
                assert not any(isinstance(each, loops) for each in ast.walk(node)), file


SIGNALLED = """
    import random, signal, time
    import numpy as np
    import dnnbind as db

    rng, streams = random.Random(0), (db.Stream(), db.Stream())
    x = db.full((4, 32, 16, 16), 1, dtype="float16", layout="NHWC")
    w = db.full((32, 32, 1, 1), 1 / 32, dtype="float16", layout="NHWC")

    def is_right(value, x=x):
        stream = streams[value % 2]
        return (db.conv2d(x.fill(value, stream=stream), w, stream=stream).numpy() == value).all()

    assert is_right(0)
"""
needs_timers = pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")


@needs_timers
def test_real_signals_are_neither_swallowed_nor_followed_by_a_wrong_result(device):
    code = """
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    swallowed = wrong = 0
    for value in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-4))
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline:
                for stream in streams:
                    db.conv2d(x, w, stream=stream)
            swallowed += 1
        except KeyboardInterrupt:
            wrong += not is_right(value)
    print(swallowed, wrong)
    """
    assert script_output(SIGNALLED + code, DNNBIND_DEVICE=device) == "0 0"


@needs_timers
def test_a_real_signal_handler_may_convolve_while_the_main_loop_does(device):
    code = """
    own, answers = db.asarray(x, copy=True), []
    def handler(*_):
        answers.append(is_right(len(answers), own) and w[:, ::2].contiguous().numpy().all())
        if len(answers) < 300:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-4, 1e-3))
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 1e-3)
    outer = []
    while len(answers) < 300:
        outer.append(is_right(len(outer) % 1000))
    print(all(answers), all(outer))
    """
    assert script_output(SIGNALLED + code, DNNBIND_DEVICE=device) == "True True"
