"""Softmax, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence

from dnnbind._backends.cuda.jit.elementwise import arithmetic_kernel, elementwise_kernel
from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import Launch, index_type, template
from dnnbind._backends.cuda.jit.thread_groups import form_teams
from dnnbind._backends.cuda.ops.reduce import add_reduction
from dnnbind._backends.cuda.planning.launch_list import Place, Steps, operand_places
from dnnbind._core.dtypes import compute_dtype
from dnnbind._core.problems.base import SoftmaxProblem


def softmax(steps: Steps, problem: SoftmaxProblem) -> None:
    """Read the inputs once if a team can hold a slice, and else twice."""
    places, axis = operand_places(problem.dy, problem.a, problem.result), problem.axis
    specs = [place.spec for place in places]
    kept = Axes.of(specs, set(range(len(problem.a.shape))) - {axis})
    teams = form_teams(kept, Axes.of(specs, {axis}), specs, held=len(specs) - 1)
    if teams.rounds > 1:
        (_long_gradient if problem.dy else _long_softmax)(steps, problem, *places)
        return
    row = template("Backward" if problem.dy else "Forward", problem.log)
    walk = index_type(*specs), teams.name, kept.rank
    kernel = steps.compiler("ops/softmax.cu", template("softmax", row, problem.a.dtype, *walk))
    sizes = *teams.kept.fields, *teams.sliced.fields
    steps.add(Launch(kernel, teams.blocks, sizes, threads=teams.threads), *places)


def _long_softmax(steps: Steps, problem: SoftmaxProblem, *places: Place) -> None:
    a, result = places
    peak, norm = _per_slice(steps, problem, a), _per_slice(steps, problem, a)
    add_reduction(steps, ("SoftmaxTotal", problem.log), a, (peak, norm), (problem.axis,))
    _finish(steps, template("normalize", problem.log), (result, a, peak, norm))


def _long_gradient(steps: Steps, problem: SoftmaxProblem, *places: Place) -> None:
    dy, y, result = places
    terms, total = dy, _per_slice(steps, problem, dy)
    if not problem.log:
        terms = steps.scratch(dy.spec.packed(None, total.spec.dtype))
        kernel = arithmetic_kernel(steps.compiler, "multiply", terms.spec, (dy.spec, y.spec), None)
        steps.add(kernel, terms, dy, y)
    add_reduction(steps, ("Sum", total.spec.dtype), terms, (total,), (problem.axis,))
    _finish(steps, template("denormalize", problem.log), (result, dy, y, total))


def _per_slice(steps: Steps, problem: SoftmaxProblem, like: Place) -> Place:
    shape = tuple(1 if axis == problem.axis else n for axis, n in enumerate(problem.a.shape))
    return steps.scratch(like.spec.packed(None, compute_dtype(problem.a.dtype), shape))


def _finish(steps: Steps, row: str, places: Sequence[Place]) -> None:
    specs = [place.spec.broadcast(places[0].spec.shape) for place in places]
    steps.add(elementwise_kernel(steps.compiler, row, specs), *places)
