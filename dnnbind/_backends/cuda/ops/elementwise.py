"""Elementwise problems. The driver copies and fills dense memory, so that needs no compiler."""

from __future__ import annotations

from dnnbind._backends.cuda.planning.launch_list import LaunchList, operand_slices
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind.bindings.cuda._api import cu

_MEMSETS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}


def elementwise(launches: LaunchList, problem: ElementwiseProblem) -> None:
    """Append a memcpy, a memset or a kernel. Only a memcpy may have an operand on the host."""
    *inputs, result = operand_slices(*problem.inputs, problem.result)
    spec, call = problem.result, launches.gpu.context.call

    def memcpy(pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
        call(cu.cuMemcpyAsync, pointers[1], pointers[0], spec.nbytes, stream)

    def memset(pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
        call(getattr(cu, _MEMSETS[spec.dtype.itemsize]), *pointers, *scalars, spec.size, stream)

    if problem.is_copy and spec.same_block(problem.inputs[0]):
        launches.add(memcpy, *inputs, result)
    elif problem.is_fill and spec.is_dense and spec.dtype.itemsize in _MEMSETS:
        launches.add(memset, result)
    else:
        launches.elementwise(problem.expression, inputs, result)
