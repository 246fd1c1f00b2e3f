"""Running a problem's candidates on scratch tensors, to time them and to compare their results."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np

from dnnbind._backends.cuda.jit.compile import Compiler
from dnnbind._backends.cuda.jit.launch import KernelLaunch
from dnnbind._backends.cuda.planning.candidate import Built
from dnnbind._core.dtypes import FLOAT32, UINT8, Array, accumulator_dtype
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, packed_spec
from dnnbind._core.view import View
from dnnbind.bindings import cuda
from dnnbind.bindings.cuda._api import cu

# The noise repeats after this many values. It is a prime, so that no two rows are alike.
_PERIOD = 262_139
# The result starts as these bytes, which are a small, finite number in every type.
_FILLER = 0x3C
# What queueing a call takes the host, until that is measured; and the most that is waited for.
_USUAL_LAUNCH_SECONDS, _MAX_LAUNCH_SECONDS = 1e-4, 2e-3
# By how much of the largest value two right results may differ.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2, "float32": 2e-4, "float64": 1e-10}
_COMPARED_AT_ONCE = 1 << 18


class Harness:
    """Random operands that lie as a problem's do, results and a workspace. The GPU is current."""

    def __init__(
        self,
        problem: Problem,
        workspace_bytes: int,
        allocate: Callable[[Spec], View],
        stream: int,
        compiler: Compiler,
    ) -> None:
        self._problem = problem
        self._allocate = allocate
        self._stream = stream
        hold = KernelLaunch(compiler("planning/hold.cu", "hold"), 1, (), threads=1, scalars="q")
        self._hold = hold.bind(pointers=0)
        self._events = cuda.Event(), cuda.Event()
        self._launch_seconds: dict[Built, float] = {}
        specs = [*problem.operands.values(), packed_spec((workspace_bytes,), UINT8, None)]
        self._memory, self._pointers = zip(*map(self._room, specs), strict=True)
        count = len(specs) - 1 - len(problem.results)
        inputs, self._results = self._memory[:count], self._memory[count:-1]
        for seed, view in enumerate(inputs):
            self._fill(view, noise(view.spec, seed, max(problem.terms, 1) if seed == 1 else 0))
        self._clear_results()

    def microseconds(self, built: Built, calls: int) -> float:
        """Return the GPU's time for one call. The stream is held until all calls are queued."""
        if built not in self._launch_seconds:
            self._run(built)  # which loads its kernels
        stream, (first, last) = self._stream, self._events
        each = min(self._launch_seconds.get(built, _USUAL_LAUNCH_SECONDS), _MAX_LAUNCH_SECONDS)
        self._hold((), stream, (int(1e9 * (calls + 1) * 1.5 * each),))
        start = time.perf_counter()
        first.record(stream)
        for _ in range(calls):
            self._run(built)
        last.record(stream)
        self._launch_seconds[built] = (time.perf_counter() - start) / calls
        return 1e3 * first.elapsed_ms(last) / calls

    def results(self, built: Built) -> list[Array]:
        """Return all the memory of a candidate's results, with any gaps."""
        self._clear_results()
        self._run(built)
        arrays = [np.empty(view.spec.shape, view.spec.dtype) for view in self._results]
        for values, view in zip(arrays, self._results, strict=True):
            self._transfer(values.ctypes.data, view.ptr, values.nbytes)
        return arrays

    def _run(self, built: Built) -> None:
        pointers = self._pointers if built.workspace_bytes else self._pointers[:-1]
        built.run(pointers, self._stream, self._problem.sample_scalars)

    def _room(self, spec: Spec) -> tuple[View, int]:
        """Return flat memory for a spec, and an address in it that is no better aligned."""
        low, high = spec.reach
        first = -low + (spec.alignment + low) % FULL_ALIGNMENT
        count = max((first + high) // spec.dtype.itemsize, 1)
        view = self._allocate(packed_spec((count,), spec.dtype, spec.device))
        return view, view.ptr + first

    def _fill(self, view: View, values: Array) -> None:
        self._transfer(view.ptr, values.ctypes.data, done := values.nbytes)
        while more := min(done, view.spec.nbytes - done):
            cu.cuMemcpyDtoDAsync(view.ptr + done, view.ptr, more, self._stream)
            done += more

    def _clear_results(self) -> None:
        for view in self._results:
            cu.cuMemsetD8Async(view.ptr, _FILLER, view.spec.nbytes, self._stream)

    def _transfer(self, dst: int, src: int, nbytes: int) -> None:
        cu.cuMemcpyAsync(dst, src, nbytes, self._stream)
        cu.cuStreamSynchronize(self._stream)


def agree(first: Array, second: Array, tf32: bool) -> bool:
    """Tell whether two results differ by no more than rounding."""
    dtype, error, largest = first.dtype, np.float64(0), np.float64(0)
    for start in range(0, len(first), _COMPARED_AT_ONCE):
        a, b = (
            v[start:][:_COMPARED_AT_ONCE].astype(accumulator_dtype(dtype)) for v in (first, second)
        )
        with np.errstate(invalid="ignore", over="ignore"):
            error = np.maximum(error, np.abs(a - b).max())  # a NaN stays
        largest = np.maximum(largest, np.abs(b).max())
    if dtype.kind in "iu":
        return bool(error <= 1)
    rounds_inputs = tf32 and dtype == FLOAT32
    tolerance = _TOLERANCES["float16" if rounds_inputs else dtype.name]
    return bool(np.isfinite(error) and error <= tolerance * largest)


def noise(spec: Spec, seed: int, terms: int) -> Array:
    """Return one period of an operand. With `terms`, sums of that many products keep their size."""
    values = np.random.default_rng(seed).uniform(-1, 1, min(spec.size, _PERIOD))
    if spec.dtype.kind not in "biu":
        return (values / math.sqrt(terms or 1)).astype(spec.dtype)
    if terms:  # a few ones among zeros
        return (values >= np.quantile(values, 1 - 1 / terms)).astype(spec.dtype)
    return (np.abs(values) * 100).astype(spec.dtype)
