"""Running a convolution's routes on scratch tensors, to time them and to compare their results."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np

from dnnbind._backends.cuda.conv import Pass
from dnnbind._backends.cuda.launch import Compiler, Launch
from dnnbind._core.buffer import Queue
from dnnbind._core.conv import ConvProblem
from dnnbind._core.dtypes import FLOAT32, UINT8, Array, compute_dtype
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, packed_spec
from dnnbind._core.view import View
from dnnbind.bindings import cuda
from dnnbind.bindings.cuda._driver import cu

# The noise repeats after this many values. It is a prime, so that no two rows are alike.
_PERIOD = 262_139
# The result starts as these bytes, which are a small, finite number in every type.
_FILLER = 0x3C
_BETA = (0.5,)
# By how much of the largest value two right results may differ.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2, "float32": 2e-4, "float64": 1e-10}
_COMPARED_AT_ONCE = 1 << 18


class Trials:
    """Random operands that lie as a problem's do, a result and a workspace. The GPU is current."""

    def __init__(
        self,
        problem: ConvProblem,
        workspace_bytes: int,
        allocate: Callable[[Spec], View],
        queue: Queue,
        compiler: Compiler,
    ) -> None:
        self._problem = problem
        self._allocate = allocate
        self._queue = queue
        self._hold = Launch(compiler("hold.cu", "hold"), 1, (), threads=1, numbers="q")
        self._events = cuda.Event(), cuda.Event()
        self._launch_seconds: dict[Pass, float] = {}
        rooms = [self._room(spec) for spec in problem.operands.values()]
        workspace = (
            [self._room(packed_spec((workspace_bytes,), UINT8, None))] if workspace_bytes else []
        )
        self._memory = [view for view, _ in rooms + workspace]
        self._slots = [*(first for _, first in rooms), workspace[0][1] if workspace else 0]
        self._result = self._memory[len(rooms) - 1]
        # The second operand is scaled so that the sums are near 1.
        terms = max(problem.products // problem.result.size, 1)
        for seed, (view, _) in enumerate(rooms[:-1]):
            self._randomise(view, seed, 1 / math.sqrt(terms) if seed == 1 else 1)
        self._clear_result()

    def microseconds(self, built: Pass, calls: int) -> float:
        """Return the GPU's time for one call. It is held up until all are queued."""
        if built not in self._launch_seconds:
            self._run(built)  # which loads its kernels
            start = time.perf_counter()
            self._run(built)
            self._launch_seconds[built] = time.perf_counter() - start
        stream, (first, last) = self._queue.handle, self._events
        self._hold((), stream, (int(1e9 * (calls + 2) * self._launch_seconds[built]),))
        first.record(stream)
        for _ in range(calls):
            self._run(built)
        return 1e3 * first.elapsed_ms(last.record(stream)) / calls

    def result(self, built: Pass) -> Array:
        """Return all the memory of a route's result, with any gaps."""
        self._clear_result()
        self._run(built)
        values = np.empty(self._result.spec.shape, self._result.spec.dtype)
        self._transfer(values.ctypes.data, self._result.ptr, values.nbytes)
        return values

    @staticmethod
    def agree(first: Array, second: Array, tf32: bool) -> bool:
        """Tell whether two results differ by no more than rounding."""
        dtype, error, largest = first.dtype, np.float64(0), np.float64(0)
        for start in range(0, len(first), _COMPARED_AT_ONCE):
            a, b = (
                v[start:][:_COMPARED_AT_ONCE].astype(compute_dtype(dtype)) for v in (first, second)
            )
            with np.errstate(invalid="ignore", over="ignore"):
                error = np.maximum(error, np.abs(a - b).max())  # a NaN stays
            largest = np.maximum(largest, np.abs(b).max())
        if dtype.kind in "iu":
            return bool(error <= 1)
        rounds_inputs = tf32 and dtype == FLOAT32
        tolerance = _TOLERANCES["float16" if rounds_inputs else dtype.name]
        return bool(np.isfinite(error) and error <= tolerance * largest)

    def _run(self, built: Pass) -> None:
        built.launch(self._slots, self._queue.handle, _BETA if self._problem.has_beta else ())

    def _room(self, spec: Spec) -> tuple[View, int]:
        """Return flat memory for a spec, and an address in it that is no better aligned."""
        low, high = spec.reach
        first = -low + (spec.alignment + low) % FULL_ALIGNMENT
        view = self._allocate(
            packed_spec(((first + high) // spec.dtype.itemsize,), spec.dtype, spec.device)
        )
        return view, view.ptr + first

    def _randomise(self, view: View, seed: int, scale: float) -> None:
        spec = view.spec
        noise = np.random.default_rng(seed).uniform(-scale, scale, min(spec.size, _PERIOD))
        noise = (np.abs(noise) * 16 if spec.dtype.kind in "biu" else noise).astype(spec.dtype)
        self._transfer(view.ptr, noise.ctypes.data, done := noise.nbytes)
        while more := min(done, spec.nbytes - done):
            cu.cuMemcpyDtoDAsync(view.ptr + done, view.ptr, more, self._queue.handle)
            done += more

    def _clear_result(self) -> None:
        cu.cuMemsetD8Async(self._result.ptr, _FILLER, self._result.spec.nbytes, self._queue.handle)

    def _transfer(self, dst: int, src: int, nbytes: int) -> None:
        cu.cuMemcpyAsync(dst, src, nbytes, self._queue.handle)
        cu.cuStreamSynchronize(self._queue.handle)
