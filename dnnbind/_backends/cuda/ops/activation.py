"""Activations on their own, and their gradients."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.elementwise import elementwise_kernel, epilogue_kernel
from dnnbind._backends.cuda.jit.launch import template
from dnnbind._backends.cuda.planning.launch_list import Steps, operand_places
from dnnbind._core.problems.base import ActivationProblem


def activation(steps: Steps, problem: ActivationProblem) -> None:
    """Append the epilogue of a convolution without other terms, or its gradient."""
    *inputs, result = operand_places(problem.dy, problem.x, problem.result)
    if problem.dy:
        row = template("gradient_of", f"activation::{problem.name}")
        kernel = elementwise_kernel(steps.compiler, row, (problem.result, problem.dy, problem.x))
    else:
        kernel = epilogue_kernel(steps.compiler, problem.result, [problem.x], problem.name)
    steps.add(kernel, result, *inputs)
