"""How a pooling window moves over its input, and the problems that back ends get for it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnbind._core.arguments import Shape
from dnnbind._core.geometry import integers_per_axis
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

# Positions within a window, and within the padded input, must fit 64 bits.
_MAX_TAPS = 2**60


class Slide(NamedTuple):
    """One spatial axis: window `i` covers `taps` elements from ``i * stride - padding`` on.

    Each window covers at least one input. The last window may overhang the padding.
    """

    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int

    @property
    def stays_inside(self) -> bool:
        return not self.padding and (self.outputs - 1) * self.stride + self.taps <= self.inputs


class Pooling(NamedTuple):
    """The maximum or the mean of each window."""

    is_max: bool
    slides: tuple[Slide, ...]
    #: Whether a mean's divisor counts the padding. It never counts what lies beyond that.
    counts_padding: bool

    @property
    def taps(self) -> int:
        return math.prod(slide.taps for slide in self.slides)

    @property
    def output_size(self) -> Shape:
        return tuple(slide.outputs for slide in self.slides)


@dataclass(frozen=True)
class PoolProblem(Problem):
    """A window with a NaN gives NaN."""

    x: Spec
    result: Spec
    pooling: Pooling


@dataclass(frozen=True)
class PoolGradientProblem(Problem):
    """Only max pooling has `x`. A window's last NaN wins, or else its first maximum."""

    dy: Spec
    x: Spec | None
    result: Spec
    pooling: Pooling


def slides_over(
    size: Shape, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool
) -> tuple[Slide, ...]:
    """Check a user's arguments against the input's spatial size, and expand them per axis."""
    if 0 in size:
        raise ValueError(f"x has the spatial size {size}, so its windows would hold nothing")
    taps = integers_per_axis("kernel_size", kernel_size, len(size), 1)
    pads = integers_per_axis("padding", padding, len(size), 0)
    strides = taps if stride is None else integers_per_axis("stride", stride, len(size), 1)
    if math.prod(taps) > _MAX_TAPS:
        raise ValueError(f"kernel_size {taps} is over the limit of 2**60 cells")
    if any(2 * pad > k for pad, k in zip(pads, taps, strict=True)):
        raise ValueError(f"padding {pads} must be at most half of kernel_size {taps}")
    slides = tuple(_slide(*axis, ceil_mode) for axis in zip(size, taps, strides, pads, strict=True))
    if any(slide.outputs < 1 for slide in slides):
        raise ValueError(
            f"kernel_size {taps} is more than the input's size {size} with padding {pads}; "
            "add padding or use a smaller window"
        )
    return slides


def _slide(inputs: int, taps: int, stride: int, padding: int, ceil_mode: bool) -> Slide:
    room = inputs + 2 * padding - taps
    last = -(-room // stride) if ceil_mode else room // stride
    last = min(last, (inputs + padding - 1) // stride)  # no window begins past the input's end
    # A single window's stride means nothing, and may be of any size.
    return Slide(inputs, last + 1, taps, stride if last else taps, padding)
