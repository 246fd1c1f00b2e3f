"""Batch normalization."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.elementwise import elementwise_kernel
from dnnbind._backends.cuda.jit.launch import template
from dnnbind._backends.cuda.planning.launch_list import Steps, operand_places
from dnnbind._core.problems.base import BatchNormProblem


def batch_norm(steps: Steps, problem: BatchNormProblem) -> None:
    """Append one elementwise pass, for which the cache serves the vectors."""
    *inputs, result = operand_places(problem.x, *problem.vectors, problem.result)
    vectors = (vector.along_channels(problem.x.shape) for vector in problem.vectors)
    row, specs = template("standardize", problem.has_scale), (problem.result, problem.x, *vectors)
    kernel = elementwise_kernel(steps.compiler, row, specs, constant="d")
    steps.add(kernel, result, *inputs, scalars=slice(1))
