"""Softmax, and its gradient."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import KernelLaunch, index_type, template
from dnnbind._backends.cuda.jit.thread_groups import form_thread_groups
from dnnbind._backends.cuda.ops.reduce import add_reduction
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import accumulator_dtype
from dnnbind._core.elementwise.expression import apply, inputs_for
from dnnbind._core.problems.reduce import SoftmaxProblem


def softmax(launches: LaunchList, problem: SoftmaxProblem) -> None:
    """Read the inputs once if a thread group can hold a slice, and else twice."""
    slices, axis = operand_slices(problem.dy, problem.a, problem.result), problem.axis
    specs = [piece.spec for piece in slices]
    kept = Axes.of(specs, set(range(len(problem.a.shape))) - {axis})
    groups = form_thread_groups(kept, Axes.of(specs, {axis}), specs, held=len(specs) - 1)
    if groups.rounds > 1:
        (_long_gradient if problem.dy else _long_softmax)(launches, problem, *slices)
        return
    operation = template("Backward" if problem.dy else "Forward", problem.log)
    indexing = index_type(*specs), groups.name, kept.rank
    kernel = launches.compiler(
        "ops/softmax.cu", template("softmax", operation, problem.a.dtype, *indexing)
    )
    sizes = *groups.kept.fields, *groups.sliced.fields
    launches.add(KernelLaunch(kernel, groups.blocks, sizes, threads=groups.threads), *slices)


def _long_softmax(launches: LaunchList, problem: SoftmaxProblem, *slices: BufferSlice) -> None:
    a, result = slices
    peak, norm = _per_slice(launches, problem, a), _per_slice(launches, problem, a)
    add_reduction(launches, ("SoftmaxTotal", problem.log), a, (peak, norm), (problem.axis,))
    x, largest, scale = inputs_for(a.spec, peak.spec, norm.spec)
    shifted = apply("subtract", x, largest)
    if problem.log:
        normalized = apply("subtract", shifted, scale)
    else:
        normalized = apply("multiply", apply("exp", shifted), scale)
    launches.elementwise(normalized, (a, peak, norm), result)


def _long_gradient(launches: LaunchList, problem: SoftmaxProblem, *slices: BufferSlice) -> None:
    dy, y, result = slices
    terms, total = dy, _per_slice(launches, problem, dy)
    if not problem.log:
        terms = launches.scratch(dy.spec.packed(None, total.spec.dtype))
        launches.elementwise(apply("multiply", *inputs_for(dy.spec, y.spec)), (dy, y), terms)
    add_reduction(launches, ("Sum", total.spec.dtype), terms, (total,), (problem.axis,))
    given, output, summed = inputs_for(dy.spec, y.spec, total.spec)
    if problem.log:
        gradient = apply("subtract", given, apply("multiply", apply("exp", output), summed))
    else:
        gradient = apply("multiply", output, apply("subtract", given, summed))
    launches.elementwise(gradient, (dy, y, total), result)


def _per_slice(launches: LaunchList, problem: SoftmaxProblem, like: BufferSlice) -> BufferSlice:
    shape = tuple(1 if axis == problem.axis else n for axis, n in enumerate(problem.a.shape))
    return launches.scratch(like.spec.packed(None, accumulator_dtype(problem.a.dtype), shape))
