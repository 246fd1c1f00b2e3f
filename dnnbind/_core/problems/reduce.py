"""Work along axes: reductions, softmax and sorting."""

from __future__ import annotations

from dataclasses import dataclass

from dnnbind._core.arguments import Shape
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec


@dataclass(frozen=True)
class ReduceProblem(Problem):
    """A reduction of `a` over `axes`, which a result lacks or has with size 1.

    `operation` is ``"sum"``, ``"mean"``, or ``"farthest"``: the index that needs the longest axis.
    """

    operation: str
    a: Spec
    result: Spec
    axes: Shape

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
    """The ``"argmax"`` reduction over one axis: its first NaN, else its first maximum."""

    outputs = ("result", "indices")

    indices: Spec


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
