"""Work along axes: reductions, scans, softmax and sorting."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from dnnbind._core.arguments import Shape
from dnnbind._core.problems.base import Problem
from dnnbind._core.reductions import REDUCTIONS, Reduction
from dnnbind._core.spec import Spec


@dataclass(frozen=True)
class ReduceProblem(Problem):
    """A reduction of `a` over `axes`, which a result lacks or has with size 1.

    `operation` names a row of `REDUCTIONS`.
    """

    operation: str
    a: Spec
    result: Spec
    axes: Shape
    ddof: int = field(default=0, kw_only=True)

    @property
    def reduction(self) -> Reduction:
        return REDUCTIONS[self.operation]

    @property
    def divisor(self) -> int:
        """What each slice's total is divided by."""
        length = math.prod(self.a.shape[axis] for axis in self.axes)
        return max(length - self.ddof, 0) if self.reduction.averages else 1

    @property
    def kept_results(self) -> tuple[Spec, ...]:
        """The results with all the axes of `a`; the reduced ones have size 1 and stride 0."""
        return tuple(self._kept(spec) for spec in self.results)

    def _kept(self, result: Spec) -> Spec:
        rank = len(self.a.shape)
        kept = [axis for axis in range(rank) if axis not in self.axes]
        own = dict(
            zip(range(rank) if len(result.shape) == rank else kept, result.strides, strict=True)
        )
        shape = tuple(n if axis in kept else 1 for axis, n in enumerate(self.a.shape))
        return result.restrided(shape, tuple(own[i] if i in kept else 0 for i in range(rank)))


@dataclass(frozen=True)
class ArgmaxProblem(ReduceProblem):
    """The ``"max_argmax"`` reduction over one axis: its first NaN, else its first maximum."""

    outputs = ("result", "indices")

    indices: Spec


@dataclass(frozen=True)
class CumsumProblem(Problem):
    """The running sums of `a` along an axis; with ``None``, of all of it in row-major order."""

    works_in_place = True

    a: Spec
    result: Spec
    axis: int | None


@dataclass(frozen=True)
class SoftmaxProblem(Problem):
    """The softmax of `a` along an axis, or its logarithm.

    With `dy` it is the gradient of that, and `a` is what the forward pass gave.
    """

    dy: Spec | None
    a: Spec
    result: Spec
    axis: int
    log: bool


@dataclass(frozen=True)
class SortProblem(Problem):
    """A stable sort along the last axis, with NaN last."""

    outputs = ("values", "indices")

    a: Spec
    values: Spec
    indices: Spec
    descending: bool


@dataclass(frozen=True)
class TopkProblem(Problem):
    """The first entries of a stable sort along an axis, in which NaN is the largest value."""

    outputs = ("values", "indices")

    a: Spec
    values: Spec
    indices: Spec
    axis: int
    largest: bool
