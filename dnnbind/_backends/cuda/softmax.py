"""Softmax."""

from __future__ import annotations

from dnnbind._backends.cuda.axes import Axes
from dnnbind._backends.cuda.elementwise import elementwise_kernel
from dnnbind._backends.cuda.launch import Launch, index_type, template
from dnnbind._backends.cuda.reduce import add_reduction
from dnnbind._backends.cuda.steps import Steps, operand_places
from dnnbind._backends.cuda.teams import form_teams
from dnnbind._core.dtypes import compute_dtype
from dnnbind._core.problems import SoftmaxProblem


def softmax(steps: Steps, problem: SoftmaxProblem) -> None:
    """Read the input once if a team can hold a slice, and else twice."""
    specs, axis = (problem.a, problem.result), problem.axis
    kept = Axes.of(specs, set(range(len(problem.a.shape))) - {axis})
    teams = form_teams(kept, Axes.of(specs, {axis}), specs, hold=True)
    if teams.rounds > 1:
        _in_two_passes(steps, problem)
        return
    walk = index_type(*specs), teams.name, problem.log, kept.rank
    kernel = steps.compiler("softmax.cu", template("softmax", problem.a.dtype, *walk))
    sizes = *teams.kept.fields, *teams.sliced.fields
    steps.add(Launch(kernel, teams.blocks, sizes, threads=teams.threads), *operand_places(*specs))


def _in_two_passes(steps: Steps, problem: SoftmaxProblem) -> None:
    (a, result), shape = operand_places(problem.a, problem.result), problem.a.shape
    per_slice = tuple(1 if axis == problem.axis else n for axis, n in enumerate(shape))
    summary = problem.a.packed(None, compute_dtype(problem.a.dtype), per_slice)
    peak, norm = steps.scratch(summary), steps.scratch(summary)
    add_reduction(steps, ("SoftmaxTotal", problem.log), a, (peak, norm), (problem.axis,))
    specs = result.spec, a.spec, summary.broadcast(shape), summary.broadcast(shape)
    kernel = elementwise_kernel(steps.compiler, template("normalize", problem.log), specs)
    steps.add(kernel, result, a, peak, norm)
