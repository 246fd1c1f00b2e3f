"""What the candidates of a dense layer have in common."""

from __future__ import annotations

import abc

from dnnbind._backends.cuda.ops.linear.staging import Operands
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.launch_list import LaunchList, named_slices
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
