"""How a pooling window moves over its input, and the problems that back ends get for it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnbind._core.arguments import Shape
from dnnbind._core.geometry import Padding, dilated, integers_per_axis, padding_pairs
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

# Positions within a window, and within the padded input, must fit 64 bits.
_MAX_TAPS = 2**60


class Slide(NamedTuple):
    """One spatial axis: window `i` has `taps` taps, `dilation` apart, from ``i * stride - before``.

    `before` and `after` are the padding, which the last window may overhang. Each window spans at
    least one input, but dilated taps may all miss it.
    """

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        """The length from a window's first tap to its last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def stays_inside(self) -> bool:
        return not self.before and (self.outputs - 1) * self.stride + self.span <= self.inputs


class Pooling(NamedTuple):
    """The maximum or the mean of each window. Only a maximum may be dilated."""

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

    @property
    def is_dilated(self) -> bool:
        return any(slide.dilation > 1 for slide in self.slides)

    def counted(self, slide: Slide) -> tuple[int, int]:
        """Return the half-open range of positions along an axis that a mean's divisor counts."""
        if self.counts_padding:
            return -slide.before, slide.inputs + slide.after
        return 0, slide.inputs


@dataclass(frozen=True)
class PoolProblem(Problem):
    """A window with a NaN gives NaN, and one whose taps all miss the input gives -inf."""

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
    size: Shape, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Slide, ...]:
    """Check a user's arguments against the input's spatial size, and expand them per axis."""
    if 0 in size:
        raise ValueError(f"x has the spatial size {size}, so its windows would hold nothing")
    taps = integers_per_axis("kernel_size", kernel_size, len(size), 1)
    strides = taps if stride is None else integers_per_axis("stride", stride, len(size), 1)
    dilations = integers_per_axis("dilation", dilation, len(size), 1)
    spans = dilated(taps, dilations)
    pads = padding_pairs(padding, size, spans, strides)
    window = f"kernel_size {taps}" + (f" dilated to {spans}" if spans != taps else "")
    if max(math.prod(taps), *spans) > _MAX_TAPS:
        raise ValueError(f"{window} is over the limit of 2**60 taps")
    _check_padding(padding, pads, spans, window)
    axes = zip(size, taps, strides, dilations, pads, strict=True)
    slides = tuple(_slide(*axis, ceil_mode) for axis in axes)
    if any(slide.outputs < 1 for slide in slides):
        raise ValueError(
            f"{window} is more than the input's size {size} with padding {padding!r}; "
            "add padding or use a smaller window"
        )
    return slides


def _check_padding(given: Any, pads: Padding, spans: Shape, window: str) -> None:
    """An int has PyTorch's limit. A pair, as in ONNX, need only let each window reach the input."""
    entries = given if isinstance(given, tuple) else (given,) * len(spans)
    for entry, pair, span in zip(entries, pads, spans, strict=True):
        if max(pair) > (span // 2 if isinstance(entry, int) else span - 1):
            raise ValueError(
                f"padding {given} must be at most half of {window}; "
                "or, given as (before, after) pairs, less than the whole window on each side"
            )


def _slide(
    inputs: int, taps: int, stride: int, dilation: int, padding: tuple[int, int], ceil_mode: bool
) -> Slide:
    (span,) = dilated((taps,), (dilation,))
    room = inputs + sum(padding) - span
    last = -(-room // stride) if ceil_mode else room // stride
    last = min(last, (inputs + padding[0] - 1) // stride)  # no window begins past the input's end
    # A single window's stride and a single tap's dilation mean nothing, and may be of any size.
    stride, dilation = stride if last else span, dilation if taps > 1 else 1
    return Slide(inputs, last + 1, taps, stride, dilation, *padding)
