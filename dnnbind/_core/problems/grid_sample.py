"""Sampling an image at the points of a grid."""

from __future__ import annotations

from dataclasses import dataclass

from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

#: By mode, the pixels that a point takes along each axis.
TAPS = {"linear": 2, "nearest": 1, "cubic": 4}
#: In the order of `Padding` in grid_sample.cu.
PADDING_MODES = ("zeros", "border", "reflection")
#: Coordinates are clipped to this, so that every position is finite in float32.
FARTHEST = 2**40


@dataclass(frozen=True)
class GridSampleProblem(Problem):
    """`grid` is (N, ..., axes), with the coordinate of the last axis of `x` first. NaN is -1.

    A coordinate `g` lies at the pixel ``(g + 1) * (span / 2) + start``. The span is the axis's
    length and the start -0.5; or with `align_corners`, one less and 0. Each step is rounded, so
    that all devices choose the same pixels.
    """

    x: Spec
    grid: Spec
    result: Spec
    mode: str
    padding_mode: str
    align_corners: bool

    @property
    def taps(self) -> int:
        return TAPS[self.mode]
