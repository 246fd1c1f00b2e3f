"""The one problem that back ends get for a convolution, its gradients and its transpose."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from dnnbind._core.dtypes import accumulator_dtype
from dnnbind._core.elementwise.activations import Activation
from dnnbind._core.geometry import Geometry
from dnnbind._core.problems.base import Problem, Scalars
from dnnbind._core.problems.filter import Window
from dnnbind._core.spec import Spec

# Two passes pay for looking at a kernel where they take at most this share of its multiply-adds.
_SEPARABLE_SHARE = 1 / 4


class Direction(enum.Enum):
    """Which tensor of ``y = conv(x, w)``, or its gradient, is computed from the other two."""

    #: fprop.
    FORWARD = ("x", "w", "y")
    #: dgrad. A transposed convolution is this too.
    DATA = ("y", "w", "x")
    #: wgrad.
    FILTER = ("x", "y", "w")

    def __init__(self, first: str, second: str, target: str) -> None:
        self.inputs = first, second
        self.target = target


@dataclass(frozen=True)
class ConvProblem(Problem):
    """``result = activation(sums + bias + residual)``, or ``result = sums + beta * result``.

    The result is the direction's target. A transposed convolution's `x` may extend past the last
    window of `y`.
    """

    direction: Direction
    x: Spec
    w: Spec
    y: Spec
    geometry: Geometry
    bias: Spec | None = None
    residual: Spec | None = None
    activation: Activation | None = None
    has_beta: bool = False
    #: Whether this is a gradient for training, where speed matters more than the last bits do.
    is_gradient: bool = False
    #: One of `BORDERS`, and the value beyond a constant one. Only an `ImageProblem` has others.
    border: str = "constant"
    value: float = dataclasses.field(default=0.0, kw_only=True)
    #: Whether it is a step of a compiled program. Only there does a small layer's time count.
    is_compiled: bool = dataclasses.field(default=False, kw_only=True)

    def __str__(self) -> str:
        return f"{self.direction.target} among x {self.x}, w {self.w} and y {self.y}"

    @property
    def operands(self) -> dict[str, Spec]:
        """The tensors that are present, in the order of an executable's pointers."""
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
    def multiply_adds(self) -> int:
        """The total, counting taps that fall in the padding."""
        return self.y.size * math.prod(self.w.shape[1:])

    @property
    def terms(self) -> int:
        return self.multiply_adds // self.result.size

    @property
    def sample_scalars(self) -> Scalars:
        return (0.5,) if self.has_beta else ()

    @property
    def settings(self) -> tuple[object, ...]:
        return (self.geometry,)

    @property
    def has_multiply_adds(self) -> bool:
        """Whether any sum has a term that is not padding."""
        return bool(self.x.size and self.w.size and self.y.size)

    @property
    def has_epilogue(self) -> bool:
        return bool(self.bias or self.residual or self.activation or self.has_beta)

    @property
    def is_depthwise(self) -> bool:
        return self.geometry.groups > 1 and self.w.shape[1] == 1


@dataclass(frozen=True)
class ImageProblem(ConvProblem):
    """A forward pass over one image, in float32, or float64 if the image is that.

    The arrays have the shapes that `filter2d` takes; the specs are 4-D views at the same addresses.
    """

    #: Whether the result is (H, W), and not (H, W, K).
    is_flat: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether `conv2d` could ask for the same."""
        is_alike = self.x.dtype == self.w.dtype == self.y.dtype == accumulator_dtype(self.x.dtype)
        return is_alike and self.border == "constant" and not self.value

    @property
    def has_one_kernel(self) -> bool:
        """Whether each channel is filtered by itself, and all alike."""
        (filters, channels, *_), is_repeated = self.w.shape, self.w.strides[0] == 0
        return (filters, channels) == (self.geometry.groups, 1) and (filters == 1 or is_repeated)

    @property
    def may_be_separable(self) -> bool:
        """Whether a call tries to factor its kernel. The image's size has no say in that."""
        rows, columns = self.w.shape[2:]
        return self.has_one_kernel and rows + columns <= _SEPARABLE_SHARE * rows * columns

    @property
    def windows(self) -> tuple[Window, Window]:
        """The kernel's extent down and across."""
        down, across = (
            Window(a, self.w.shape[a], self.w.shape[a] // 2, self.border) for a in (2, 3)
        )
        return down, across

    @property
    def results(self) -> tuple[Spec, ...]:
        return (self.y.permuted((2, 3) if self.is_flat else (2, 3, 1)),)

    def writing_to(self, results: Sequence[Spec]) -> Self:
        return dataclasses.replace(self, y=as_batch(results[0]))


def as_batch(image: Spec) -> Spec:
    """Return an (H, W) or (H, W, C) image as (1, C, H, W)."""
    rows, columns, channels = (*image.shape, 1)[:3]
    row, column, channel = (*image.strides, 1)[:3]
    return image.restrided((1, channels, rows, columns), (0, channel, row, column))
