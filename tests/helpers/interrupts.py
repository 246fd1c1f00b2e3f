"""Interrupt a scenario at each line of dnnbind in turn, and see that its next run is right.

``python -m tests.helpers.interrupts SCENARIO INTERRUPTION`` always uses the mock driver, which sees
a missing event that a GPU would usually get away with. It prints how many lines it tried.
"""

import faulthandler
import itertools
import linecache
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import dnnbind as db
from dnnbind._dispatch.plan import plan_cache
from dnnbind._runtime import transfer
from tests.helpers import mock_driver
from tests.helpers.races import RaceDetectingDriver

# Of the lines of a scenario, a seeded sample of this size is tried. The warm path is tried whole.
_MAX_LINES = {"cold": 300}


class Work:
    """The scenarios, with their own streams and their own operands but for the weights."""

    def __init__(self, mock, weights):
        self.mock, (self.w, self.filters) = mock, weights
        self.streams = db.Stream(), db.Stream()
        self.x, self.out = db.empty((4, 4)), db.empty((4, 4))
        self.image = db.empty((1, 32, 8, 8), dtype="float16", layout="NHWC")
        self.values = itertools.count(1)

    def warm(self):
        """Buffers and both libraries' handles change streams, and blocks are used again."""
        (a, b), value = self.streams, next(self.values)
        self.x.fill(value, stream=a)
        y = self.on(b, db.matmul, self.x, self.w)
        self.on(a, db.matmul, y, self.w, out=self.out)
        del y
        db.empty((4, 4), stream=b).fill(-1)
        for stream in (a, b):
            self.on(stream, db.conv2d, self.image, self.filters)
        self.on(a, db.add, self.image, self.image)
        assert (self.out.numpy() == 16 * value).all()

    def rewrite_weights(self):
        """It races with any reader that the weights have lost track of."""
        self.w.fill(1, stream=self.streams[0])

    def cold(self):
        plan_cache().clear()
        transfer.executables.clear()
        self.warm()

    def options(self):
        with db.options(stream=self.streams[0]), db.options(tf32=True):
            self.x.fill(1)

    def capture(self):
        db.capture(lambda x: db.matmul(x, self.w), self.x)(stream=self.streams[0])

    def on(self, stream, operation, *args, **keywords):
        result = operation(*args, **keywords, stream=stream)
        own = [each.ptr for each in self.streams]
        assert next(on for _, on in reversed(self.mock.launches) if on in own) == stream.ptr
        return result


def run_with(action, line, scenario):
    """Call `action` before dnnbind's line of that number. Returns how many lines ran."""
    numbers = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("dnnbind"):
            return None
        # CPython delivers no signal between the end of a `with` block and its `__exit__`.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and not source.lstrip().startswith("with ") and next(numbers) == line:
            action()
        return trace

    sys.settrace(trace)
    try:
        scenario()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(numbers)


def settings():
    with db.options() as now:
        return now


def main(name, interruption):
    mock = mock_driver.install(kind=RaceDetectingDriver)
    db.configure(device="cuda")
    filters = db.empty((32, 32, 3, 3), dtype="float16", layout="NHWC")
    work, others = (Work(mock, w) for w in [(db.asarray(np.ones((4, 4), "f4")), filters)] * 2)
    scenario, before = getattr(work, name), settings()

    def ctrl_c():
        raise KeyboardInterrupt

    action = {"ctrl_c": ctrl_c, "signal_handler": others.warm}[interruption]
    for _ in range(2):
        others.warm(), work.rewrite_weights(), scenario()
    lines = range(run_with(action, -1, scenario))
    lines = random.Random(0).sample(lines, min(len(lines), _MAX_LINES.get(name, len(lines))))
    with ThreadPoolExecutor(1) as thread:
        for line in lines:
            faulthandler.dump_traceback_later(20, exit=True)
            run_with(action, line, scenario)
            assert (settings(), mock.capturing) == (before, set()), line
            work.rewrite_weights()
            thread.submit(work.warm).result()  # which hangs on any lock that is still held
            scenario()
            work.rewrite_weights()
            assert not mock.races, line
    print(len(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
