"""The one problem that back ends get for a convolution, its gradients and its transpose."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from dnnbind._core.geometry import Geometry
from dnnbind._core.problems import Problem
from dnnbind._core.spec import Spec

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "silu", "gelu")


class Direction(enum.Enum):
    """Which tensor of ``y = conv(x, w)`` is computed, or its gradient, and from which two."""

    FORWARD = ("x", "w", "y")
    #: A transposed convolution is this too.
    DATA = ("y", "w", "x")
    FILTER = ("x", "y", "w")

    def __init__(self, first: str, second: str, target: str) -> None:
        self.inputs = first, second
        self.target = target


@dataclass(frozen=True)
class ConvProblem(Problem):
    """``result = activation(sums + bias + residual)``, or ``result = sums + beta * result``.

    The result is the direction's target. A transposed convolution's `x` may go on further than the
    windows of `y` reach.
    """

    direction: Direction
    x: Spec
    w: Spec
    y: Spec
    geometry: Geometry
    bias: Spec | None = None
    residual: Spec | None = None
    activation: str | None = None
    has_beta: bool = False
    #: Whether it serves training, where speed counts for more than the last bits do.
    is_gradient: bool = False

    def __str__(self) -> str:
        return f"{self.direction.target} among x {self.x}, w {self.w} and y {self.y}"

    @property
    def operands(self) -> dict[str, Spec]:
        """The tensors that it has, in the order of a route's views."""
        names = *self.direction.inputs, "bias", "residual", self.direction.target
        return {name: spec for name in names if (spec := getattr(self, name))}

    def label(self, name: str) -> str:
        """Return a word for a tensor that is right whichever public function was called."""
        if name == self.direction.target:
            return "the result"
        if name == "y":
            return "the input" if self.direction is Direction.DATA else "dy"
        return name

    @property
    def first(self) -> Spec:
        """The operand whose layout the work follows."""
        return self.operands[self.direction.inputs[0]]

    @property
    def result(self) -> Spec:
        return self.operands[self.direction.target]

    @property
    def results(self) -> tuple[Spec, ...]:
        return (self.result,)

    def writing_to(self, results: Sequence[Spec]) -> Self:
        changes: dict[str, Any] = {self.direction.target: results[0]}
        return dataclasses.replace(self, **changes)

    @property
    def accumulates(self) -> bool:
        return self.has_beta

    @property
    def products(self) -> int:
        """How many multiplications it takes, those with padding included."""
        return self.y.size * math.prod(self.w.shape[1:])

    @property
    def has_products(self) -> bool:
        """Whether any sum has a term that is not padding."""
        return bool(self.x.size and self.w.size and self.y.size)

    @property
    def has_epilogue(self) -> bool:
        return bool(self.bias or self.residual or self.activation or self.has_beta)

    @property
    def is_depthwise(self) -> bool:
        return self.geometry.groups > 1 and self.w.shape[1] == 1
