"""Which function solves which problem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnbind._backends.base import Route, Scalars
from dnnbind._backends.cpu import (
    activation,
    batch_norm,
    boxes,
    elementwise,
    pool,
    rearrange,
    reduce,
    softmax,
    sort,
)
from dnnbind._backends.cpu import matmul as blas
from dnnbind._backends.cpu.conv import HostConv
from dnnbind._backends.cpu.conv_gradients import HostGradient
from dnnbind._backends.cpu.filter import HostFilter
from dnnbind._core.buffer import Queue
from dnnbind._core.problems import base as problems
from dnnbind._core.problems.conv import ConvProblem, Direction, ImageProblem
from dnnbind._core.problems.pool import PoolGradientProblem, PoolProblem
from dnnbind._core.view import View

_SOLVERS: dict[type[problems.Problem], Callable[[Any, Sequence[View], Scalars], None]] = {
    problems.ElementwiseProblem: elementwise.elementwise,
    problems.MatmulProblem: blas.matmul,
    problems.ActivationProblem: activation.activation,
    problems.BatchNormProblem: batch_norm.batch_norm,
    PoolProblem: pool.pool,
    PoolGradientProblem: pool.pool_gradient,
    problems.ConcatProblem: rearrange.copy_pieces,
    problems.TileProblem: rearrange.copy_pieces,
    problems.TakeProblem: rearrange.take,
    problems.ReduceProblem: reduce.reduce,
    problems.ArgmaxProblem: reduce.argmax,
    problems.SoftmaxProblem: softmax.softmax,
    problems.SortProblem: sort.sort,
    problems.DecodeProblem: boxes.decode,
    problems.IouProblem: boxes.iou,
    problems.NmsProblem: boxes.nms,
}


class _Call(Route):
    """A problem that needs no preparing."""

    engine = "host"

    def __init__(self, problem: problems.Problem) -> None:
        self._problem = problem
        self._solve = _SOLVERS[type(problem)]

    def run(self, views: Sequence[View], queue: Queue, workspace: int, scalars: Scalars) -> None:
        if views[-1].spec.size:
            with np.errstate(all="ignore"):  # as on a GPU, infinities and NaN are just results
                self._solve(self._problem, views, scalars)


def route_for(problem: problems.Problem) -> Route:
    """Return the one route that the host has for a problem."""
    if not isinstance(problem, ConvProblem):
        return _Call(problem)
    if isinstance(problem, ImageProblem) and problem.w.shape[:2] == (problem.geometry.groups, 1):
        return HostFilter(problem)
    return HostConv(problem) if problem.direction is Direction.FORWARD else HostGradient(problem)
