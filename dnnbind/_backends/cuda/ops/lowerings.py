"""Which function writes the steps for which problem. Convolutions have a planner instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dnnbind._backends.cuda.jit.elementwise import arithmetic_kernel
from dnnbind._backends.cuda.ops import (
    activation,
    batch_norm,
    boxes,
    pool,
    rearrange,
    reduce,
    softmax,
    sort,
)
from dnnbind._backends.cuda.ops import matmul as blas
from dnnbind._backends.cuda.planning.launch_list import Steps, operand_places
from dnnbind._core.options import Policy
from dnnbind._core.problems import base as problems
from dnnbind._core.problems.pool import PoolGradientProblem, PoolProblem


def _elementwise(steps: Steps, problem: problems.ElementwiseProblem) -> None:
    *inputs, result = operand_places(*problem.inputs, problem.result)
    kernel = arithmetic_kernel(
        steps.compiler, problem.operation, problem.result, problem.inputs, problem.scalar_at
    )
    steps.add(kernel, result, *inputs, scalars=slice(None))


_SOLVERS: dict[type[problems.Problem], Callable[[Steps, Any], None]] = {
    problems.ElementwiseProblem: _elementwise,
    problems.ActivationProblem: activation.activation,
    problems.BatchNormProblem: batch_norm.batch_norm,
    PoolProblem: pool.pool,
    PoolGradientProblem: pool.pool_gradient,
    problems.ConcatProblem: rearrange.copy_pieces,
    problems.TileProblem: rearrange.copy_pieces,
    problems.TakeProblem: rearrange.take,
    problems.ReduceProblem: reduce.reduce,
    problems.ArgmaxProblem: reduce.reduce,
    problems.SoftmaxProblem: softmax.softmax,
    problems.SortProblem: sort.sort,
    problems.DecodeProblem: boxes.decode,
    problems.IouProblem: boxes.iou,
    problems.NmsProblem: boxes.nms,
}


def solve(
    steps: Steps, problem: problems.Problem, policy: Policy, library: Callable[[], blas.Library]
) -> Steps:
    """Fill `steps` with what solves a problem, and return them."""
    if not problem.results[-1].size:
        return steps
    if isinstance(problem, problems.MatmulProblem):
        blas.matmul(steps, problem, policy, library)
    else:
        _SOLVERS[type(problem)](steps, problem)
    return steps
