"""What the candidates of a dense layer have in common."""

from __future__ import annotations

import abc

from dnnbind._backends.cuda.jit.codegen import Functor, functor
from dnnbind._backends.cuda.ops.linear.staging import Operands
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.launch_list import LaunchList, named_slices
from dnnbind._core.dtypes import FLOAT32
from dnnbind._core.elementwise.activations import activate_for
from dnnbind._core.elementwise.expression import Input
from dnnbind._core.problems.linear import LinearProblem


class LinearCandidate(Candidate):
    """A candidate that can also follow other launches, and read what they leave."""

    def __init__(self, problem: LinearProblem) -> None:
        self._problem = problem

    def build(self, launches: LaunchList) -> Built | str:
        return self.add(launches, named_slices(self._problem.operands))

    @abc.abstractmethod
    def add(self, launches: LaunchList, given: Operands) -> Built | str:
        """Like `build`, for operands that lie in these slices."""

    def _activation(self) -> Functor:
        """Return the activation of a float32 sum that is then rounded to a half type."""
        problem = self._problem
        return functor(activate_for(problem.x.dtype, problem.activation, Input(0, FLOAT32)), 1)
