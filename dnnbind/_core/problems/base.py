"""The work that back ends are given: validated, frozen, and free of addresses.

Numbers that may change from call to call, such as a factor, are not part of a problem. A route
gets them as *scalars*, in the order that the problem's docstring names them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from dnnbind._core.arguments import Shape
from dnnbind._core.spec import Spec


@dataclass(frozen=True)
class Problem:
    """A route gets the views of the inputs in the order of their fields, then the results'."""

    #: The fields that describe results.
    outputs: ClassVar[tuple[str, ...]] = ("result",)
    #: Whether a result may be the very memory of an input, element for element.
    works_in_place: ClassVar[bool] = False

    @property
    def results(self) -> tuple[Spec, ...]:
        return tuple(getattr(self, name) for name in self.outputs)

    @property
    def accumulates(self) -> bool:
        """Whether the results' old content is read."""
        return False

    def writing_to(self, results: Sequence[Spec]) -> Self:
        """Return the same work for results of other strides or alignment."""
        changes: dict[str, Any] = dict(zip(self.outputs, results, strict=True))
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class ElementwiseProblem(Problem):
    """One row of the elementwise table, on inputs that are broadcast to the result's shape."""

    works_in_place = True

    operation: str
    inputs: tuple[Spec, ...]
    result: Spec
    #: The position of the scalar among the operation's arguments, if it has one.
    scalar_at: int | None


@dataclass(frozen=True)
class ActivationProblem(Problem):
    """An activation of `x`, or with `dy` its gradient."""

    works_in_place = True

    name: str
    dy: Spec | None
    x: Spec
    result: Spec


@dataclass(frozen=True)
class BatchNormProblem(Problem):
    """The vectors are the mean and the variance, then any scale, then any bias. Scalar: eps."""

    works_in_place = True

    x: Spec
    vectors: tuple[Spec, ...]
    result: Spec
    has_scale: bool


@dataclass(frozen=True)
class MatmulProblem(Problem):
    """``result = alpha * a @ b + bias + beta * result``, with leading axes broadcast."""

    a: Spec
    b: Spec
    bias: Spec | None
    result: Spec
    has_alpha: bool
    has_beta: bool

    @property
    def accumulates(self) -> bool:
        return self.has_beta

    @property
    def has_product(self) -> bool:
        """Whether `a` and `b` count. As in BLAS, they do not where alpha is 0."""
        return self.has_alpha and self.a.shape[-1] > 0

    @property
    def matrices(self) -> tuple[Spec, Spec, Spec]:
        """`a`, `b` and the result over the same leading axes. Vectors become columns."""
        b, result = (
            spec if len(spec.shape) > 1 else spec.restrided((*spec.shape, 1), (*spec.strides, 0))
            for spec in (self.b, self.result)
        )
        batch = result.shape[:-2]
        return (
            self.a.broadcast(batch + self.a.shape[-2:]),
            b.broadcast(batch + b.shape[-2:]),
            result,
        )


class Piece(NamedTuple):
    """A copy of one input into the result, starting `offset` bytes in."""

    source: Spec
    target: Spec
    offset: int


@dataclass(frozen=True)
class CopyProblem(Problem):
    """A result that is made of one copy from each input."""

    inputs: tuple[Spec, ...]
    result: Spec

    @property
    def pieces(self) -> list[Piece]:
        raise NotImplementedError


@dataclass(frozen=True)
class ConcatProblem(CopyProblem):
    """The inputs, one after another along an axis."""

    axis: int

    @property
    def pieces(self) -> list[Piece]:
        starts = itertools.accumulate((spec.shape[self.axis] for spec in self.inputs), initial=0)
        stride = self.result.strides[self.axis]
        return [
            Piece(spec, *self.result.part(spec.shape, start * stride))
            for spec, start in zip(self.inputs, starts, strict=False)
        ]


@dataclass(frozen=True)
class TileProblem(CopyProblem):
    """One input, repeated along each of the result's axes."""

    repeats: Shape

    @property
    def pieces(self) -> list[Piece]:
        (given,), result = self.inputs, self.result
        source = given.broadcast((1,) * (len(self.repeats) - len(given.shape)) + given.shape)
        axes = []  # of size, source stride and target stride
        for i, size in enumerate(source.shape):
            axes.append((self.repeats[i], 0, result.strides[i] * size))
            axes.append((size, source.strides[i], result.strides[i]))
        shape, reads, writes = (tuple(axis[k] for axis in axes if axis[0] != 1) for k in range(3))
        return [Piece(given.restrided(shape, reads), result.restrided(shape, writes), 0)]


@dataclass(frozen=True)
class TakeProblem(Problem):
    """The entries of `a` at `indices` along an axis. Indices end up clamped to that axis."""

    a: Spec
    indices: Spec
    result: Spec
    axis: int
    #: Whether a negative index counts from the end.
    wraps: bool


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


@dataclass(frozen=True)
class DecodeProblem(Problem):
    """Corners from anchors and their deltas. Scalars: scale, shift and limit, each for x and y."""

    delta: Spec
    anchors: Spec
    result: Spec


@dataclass(frozen=True)
class IouProblem(Problem):
    """The intersection over union of each box of `a` with each of `b`."""

    a: Spec
    b: Spec
    result: Spec


@dataclass(frozen=True)
class NmsProblem(Problem):
    """Greedy suppression above a threshold. The first `count` entries of `kept` are written."""

    outputs = ("kept", "count")

    corners: Spec
    scores: Spec
    classes: Spec | None
    kept: Spec
    count: Spec
