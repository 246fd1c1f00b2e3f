"""Fail each native call of a scenario in turn, and see that nothing is left behind.

``python -m tests.helpers.injection SCENARIO`` uses the GPU, or else the mock driver. It changes
dnnbind for good, hence the process of its own.
"""

import collections
import ctypes
import gc
import itertools
import json
import logging
import sys

import numpy as np
from cuda.bindings import driver, nvrtc

import dnnbind as db
from dnnbind import _backends
from dnnbind._backends.cuda.planning import autotune
from dnnbind._core import disk_cache
from dnnbind._core.spec import make_spec
from dnnbind._dispatch.plan import plan_cache
from dnnbind._runtime import transfer
from dnnbind.bindings._owner import live_handles, release_deferred
from dnnbind.bindings.cuda import _context
from dnnbind.bindings.cuda._api import cu
from tests.helpers import mock_driver

#: What ends the thing that each call makes.
ENDS = {
    "cuEventCreate": "cuEventDestroy",
    "cuGraphInstantiate": "cuGraphExecDestroy",
    "cuMemAllocFromPoolAsync": "cuMemFreeAsync",
    "cuMemPoolCreate": "cuMemPoolDestroy",
    "cuModuleLoadData": "cuModuleUnload",
    "cuStreamCreate": "cuStreamDestroy",
    "cuStreamEndCapture": "cuGraphDestroy",
    "cudnnBackendCreateDescriptor": "cudnnBackendDestroyDescriptor",
    "cudnnCreate": "cudnnDestroy",
    "cublasCreate_v2": "cublasDestroy_v2",
    "nvrtcCreateProgram": "nvrtcDestroyProgram",
}
#: These take effect although they fail, as nobody could make up for them.
UNDOING = {*ENDS.values(), "cuCtxPopCurrent", "cuStreamEndCapture"}
_SLOT = ctypes.POINTER(ctypes.c_void_p)
OUT_OF_MEMORY, OTHER, STICKY = range(3)
#: Each library's status for those three.
STATUSES = {
    "cudnn": (4004, 4000, 4000),
    "cublas": (3, 14, 13),
    "cu": tuple(map(driver.CUresult, (2, 999, 700))),
    "nvrtc": tuple(map(nvrtc.nvrtcResult, (1, 11))),
}


class Spy:
    """Lists what the libraries have handed out, and fails the calls that `fails` picks."""

    def __init__(self):
        self.live = set()
        self.ended_twice = []
        #: Takes a function's name, and returns a kind of failure or None.
        self.fails = lambda name: None

    def watching(self, name, function):
        statuses = next((s for prefix, s in STATUSES.items() if name.startswith(prefix)), None)

        def call(*args):
            failure = statuses and self.fails(name)
            if failure is None:
                return self._run(name, function, args)
            if name in UNDOING:
                result = self._run(name, function, args)
                if name == "cuStreamEndCapture" and not result[0]:
                    cu.cuGraphDestroy(result[1])
            is_bare = name.startswith(("cudnn", "cublas"))
            return statuses[failure] if is_bare else (statuses[failure], None)

        return call

    def _run(self, name, function, args):
        if name in ENDS.values():
            if (name, int(args[0])) not in self.live:
                self.ended_twice.append(name)
            self.live.discard((name, int(args[0])))
        result = function(*args)
        if name in ENDS and not (result[0] if isinstance(result, tuple) else result):
            is_returned = isinstance(result, tuple)
            made = result[1] if is_returned else ctypes.cast(args[-1], _SLOT)[0]
            self.live.add((ENDS[name], int(made)))
        return result


def start():
    """Return a spy on this process's native calls, and whether a GPU is behind them."""
    spy = Spy()
    mock_driver.intercept(spy.watching)
    try:
        is_real = not ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        is_real = False
    if not is_real:
        mock_driver.install()
    db.configure(device="cuda")
    return spy, is_real


def ones(*shape):
    return np.ones(shape, "float16")


def fused():
    """Uploads, repacking and cuDNN."""
    with db.options(engine="cudnn"):
        return db.conv2d(ones(1, 8, 4, 8)[..., ::2], ones(8, 8, 3, 3), bias=ones(8)), 73


def direct():
    """A kernel that is compiled, on a stream that waits for another."""
    x, w = db.asarray(ones(1, 1, 4), stream=db.Stream()), db.asarray(ones(1, 1, 2))
    with db.options(engine="direct"):
        y = db.conv1d(x, w, stream=db.Stream())
        del x  # which the next call frees, after both streams
        return db.conv1d(y, w), 4


def accumulated():
    """A gradient that adds to a host array."""
    out = ones(2, 2, 1)
    return db.conv_backward_filter(ones(1, 2, 4), ones(1, 2, 4), out.shape, beta=1, out=out), 5


def multiplied():
    """cuBLAS, on a stream of its own, with a bias."""
    return db.matmul(ones(3, 4), ones(4, 2), bias=ones(2), stream=db.Stream()), 5


def captured():
    return db.capture(db.conv2d, ones(1, 8, 4, 4), ones(8, 8, 1, 1))(), 8


def tuned():
    autotune._ROUNDS, autotune._MAX_FINALISTS = 1, 2  # more would only repeat the same calls
    with db.options(engine="direct", autotune=True):
        return db.conv2d(ones(1, 1, 9, 9), ones(1, 1, 2, 2)), 4


SCENARIOS = {
    each.__name__: each for each in (fused, direct, accumulated, multiplied, captured, tuned)
}


def forget(keep_kernels=True):
    """Drop all that dnnbind keeps for later calls, down to the back end."""
    plan_cache().clear()
    transfer.executables.clear()
    make_spec.cache_clear()
    gc.collect()
    db.release_memory()
    _backends._gpus.clear()
    for context in _context._contexts.values():
        context.reclaim = bool  # each handle holds its context, and that held the back end
    _context._contexts.clear()
    gc.collect()
    release_deferred()
    for entry in disk_cache.entries():
        if not (keep_kernels and entry.kind == "kernel"):
            entry.path.unlink()


def place(name):
    """Return a call's name, and the lines that led to it."""
    frame, lines = sys._getframe(), []
    while frame := frame.f_back:
        if frame.f_globals["__name__"].startswith("dnnbind"):
            lines.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
    return name, *lines


def may_fail(name, *lines):
    """Whatever failed on the way to destroying a handle would rightly leave that handle."""
    return name in ENDS.values() or not any(line.startswith("_release:") for line in lines)


def main(scenario):
    spy, is_real = start()
    logging.disable()

    def run(fails=lambda name: None):
        spy.fails = fails
        try:
            result, expected = scenario()
            assert (np.asarray(result) == expected).all() or not is_real
        finally:
            spy.fails = lambda name: None

    run()  # which does what happens only once in a process
    forget(keep_kernels=scenario is not direct)
    gc.freeze()  # for quick collections
    places, outcomes = {}, collections.Counter()
    run(lambda name: places.setdefault(place(name)))
    for target, kind in itertools.product(places, (OUT_OF_MEMORY, OTHER)):
        if not may_fail(*target):
            continue
        forget(keep_kernels=not target[0].startswith("nvrtc"))
        due, expected = {target: kind}, MemoryError if kind == OUT_OF_MEMORY else db.DnnbindError
        try:
            run(lambda name, due=due: due.pop(place(name), None) if due else None)
            outcomes["not reached" if due else "survived"] += 1
        except expected:
            outcomes["raised"] += 1
        run()
        forget()
        assert (spy.live, spy.ended_twice, live_handles()) == (set(), [], {}), (target, spy.live)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(SCENARIOS[sys.argv[1]])
