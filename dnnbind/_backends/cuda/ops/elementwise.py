"""Elementwise problems. The driver copies and fills dense memory, so that needs no compiler."""

from __future__ import annotations

import collections
import functools

from dnnbind._backends.base import Run
from dnnbind._backends.cuda.jit.elementwise import batch_kernel, entry_for
from dnnbind._backends.cuda.planning.launch_list import LaunchList, operand_slices
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.elementwise import ElementwiseBatchProblem, ElementwiseProblem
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


def batch(launches: LaunchList, problem: ElementwiseBatchProblem) -> None:
    """Append as few launches as hold the parts that share each instance of the kernel."""
    slices = operand_slices(*problem.operands.values())
    groups = collections.defaultdict(list)
    for part, slots, scalars in problem.placed():
        if part.result.size:
            entry = entry_for(part)
            read = scalars[: len(entry.instance.operation.scalars)]
            groups[entry.instance].append((entry, [slices[i] for i in slots], read))
    for group in groups.values():
        capacity = group[0][0].capacity
        for start in range(0, len(group), capacity):
            entries, operands, positions = zip(*group[start : start + capacity], strict=True)
            own = [each for row in operands for each in row]
            run = batch_kernel(launches.compiler, entries, capacity).bind(len(own))
            picked = [i for row in positions for i in row]
            launches.add(functools.partial(_with_scalars, run, picked), *own)


def _with_scalars(
    run: Run, positions: list[int], pointers: tuple[int, ...], stream: int, scalars: Scalars
) -> None:
    run(pointers, stream, tuple([scalars[i] for i in positions]))
