"""dnnbind's own kernel for large dense layers, which fuses any activation. It needs Hopper."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.launch import KernelLaunch, ceil_div, template
from dnnbind._backends.cuda.ops.linear.base import LinearCandidate
from dnnbind._backends.cuda.ops.linear.staging import Operands, Staging
from dnnbind._backends.cuda.planning.candidate import Built
from dnnbind._backends.cuda.planning.launch_list import LaunchList
from dnnbind._core.dtypes import is_half
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.linear import LinearProblem
from dnnbind.bindings.cuda._driver import DeviceProperties
from dnnbind.bindings.cuda._tensor_map import TensorMaps

_HOPPER = 90
# As in gemm_sm90a.cu.
_THREADS, _COLUMNS, _SLAB, _DEPTH, _ROW_BYTES = 384, 128, 64, 64, 128
_STAGES_BYTES, _OTHER_BYTES = 192 << 10, 33 << 10
_VECTOR = 8
_MAX_SIZE = 2**30


def objection(problem: LinearProblem, gpu: DeviceProperties) -> str | None:
    """Return why the kernel cannot take a problem, if it cannot."""
    if gpu.capability != _HOPPER or not is_half(problem.x.dtype):
        return "takes only float16 and bfloat16, on Hopper"
    if any(size % _VECTOR for size in problem.w.shape):
        return f"needs both sizes of w in multiples of {_VECTOR}"
    rows = problem.result.size // problem.w.shape[0]
    if max(rows, *problem.w.shape, tiles(problem, 1)) > _MAX_SIZE:
        return "counts rows, columns and tiles in 32 bits"
    return None


def tiles(problem: LinearProblem, slabs: int) -> int:
    """Return how many tiles of that height cover the result."""
    columns = problem.w.shape[0]
    return ceil_div(problem.result.size // columns, slabs * _SLAB) * ceil_div(columns, _COLUMNS)


class Gemm(LinearCandidate):
    """The kernel, with tiles of so many `slabs` of 64 rows."""

    def __init__(self, problem: LinearProblem, slabs: int) -> None:
        super().__init__(problem)
        self._slabs = slabs

    def __str__(self) -> str:
        return f"direct wgmma kernel, {self._slabs * _SLAB}x{_COLUMNS} tiles"

    def add(self, launches: LaunchList, given: Operands) -> Built:
        problem, height, gpu = self._problem, self._slabs * _SLAB, launches.gpu
        x, w, bias, residual, y = staging = Staging.of(launches, given, aligned=True)
        (rows, depth), columns = x.spec.shape, w.spec.shape[0]
        activation = self._activation()
        stages = _STAGES_BYTES // ((height + _COLUMNS) * _ROW_BYTES)
        epilogue = (bias or y).spec.dtype, bool(bias), bool(residual), activation.name
        name = template("linear", x.spec.dtype, *epilogue, self._slabs, stages)
        counts = ceil_div(depth, _DEPTH), ceil_div(rows, height), ceil_div(columns, _COLUMNS)
        launch = KernelLaunch(
            launches.compiler("ops/linear/gemm_sm90a.cu", name, activation.source),
            min(tiles(problem, self._slabs), gpu.properties.multiprocessors),
            (rows, columns, *counts, (residual or y).spec.strides[0], y.spec.strides[0], 0),
            _THREADS,
            scalars="24x128s128s",
            shared_bytes=_STAGES_BYTES + _OTHER_BYTES,
        ).bind(len(staging))
        x_map = TensorMaps(gpu.context, x.spec, (height, _DEPTH)).at
        w_map = TensorMaps(gpu.context, w.spec, (_COLUMNS, _DEPTH)).at

        def run(pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
            launch(pointers, stream, (x_map(pointers[0]), w_map(pointers[1])))

        launches.add(run, *(each or y for each in staging))
        return staging.finish(launches, given, str(self), None)
