"""A convolution as the forward correlations that the direct kernel computes.

A flip, and dgrad's swap of input and output channels, only change the filter's strides. A strided
dgrad is one correlation per *phase*: the positions of its result that are equal modulo the stride.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from dnnbind._backends.cuda.jit.launch import ceil_div
from dnnbind._core.problems.conv import ConvProblem, Direction


class Strides(NamedTuple):
    """The memory stride of one axis in each tensor."""

    x: int = 0
    w: int = 0
    residual: int = 0
    y: int = 0


class Line(NamedTuple):
    """One spatial axis: output `i` reads input ``origin + i * stride + tap * dilation``."""

    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    origin: int = 0
    mem_strides: Strides = Strides()
    #: The offsets of the first tap in the filter and of the first output in the result.
    w_start: int = 0
    y_start: int = 0


class Correlation(NamedTuple):
    """One launch's work. The lines are in the input's memory order, outermost first."""

    problem: ConvProblem
    depth: Line
    rows: Line
    columns: Line

    @property
    def lines(self) -> tuple[Line, Line, Line]:
        return self.depth, self.rows, self.columns

    @property
    def taps(self) -> int:
        """The taps of one depth slice of the filter."""
        return self.rows.taps * self.columns.taps

    @property
    def is_interleaved(self) -> bool:
        return self.problem.first.channels_last and self.problem.first.shape[1] > 1

    @property
    def is_one_row(self) -> bool:
        return len(self.problem.x.shape) == 3

    @property
    def group_inputs(self) -> int:
        return self.problem.first.shape[1] // self.problem.geometry.groups

    @property
    def group_outputs(self) -> int:
        return self.problem.result.shape[1] // self.problem.geometry.groups

    @property
    def w_strides(self) -> tuple[int, ...]:
        """The filter's strides between groups, outputs, inputs, and along each line."""
        w, forward = self.problem.w, self.problem.direction is Direction.FORWARD
        group = w.strides[0] * (w.shape[0] // self.problem.geometry.groups)
        channels = w.strides[:2] if forward else w.strides[1::-1]
        return group, *channels, *(line.mem_strides.w for line in self.lines)


def correlations(problem: ConvProblem) -> list[Correlation]:
    """Return correlations that together write each output once. A phase may have no taps."""
    axes = [list(_phases(problem, axis)) for axis in problem.first.order if axis > 1]
    unused = [Line()] * (3 - len(axes))
    return [Correlation(problem, *unused, *lines) for lines in itertools.product(*axes)]


def _phases(problem: ConvProblem, axis: int) -> Iterator[Line]:
    geometry, x, w, y = problem.geometry, problem.first, problem.w, problem.result
    stride, dilation = geometry.stride[axis - 2], geometry.dilation[axis - 2]
    before, taps = geometry.padding[axis - 2][0], w.shape[axis]
    dilation = dilation if taps > 1 else 1  # meaningless for one tap, and may be huge
    base = Strides(*(spec.strides[axis] for spec in (x, w, problem.residual or y, y)))
    first_tap = (taps - 1) * base.w if geometry.flip else 0
    base = base._replace(w=-base.w) if geometry.flip else base
    if problem.direction is Direction.FORWARD:
        sizes = x.shape[axis], y.shape[axis], taps
        yield Line(*sizes, stride if y.shape[axis] > 1 else 1, dilation, -before, base, first_tap)
        return
    common = math.gcd(stride, dilation)
    mem_strides = Strides(base.x, -stride // common * base.w, stride * base.y, stride * base.y)
    for phase in range(min(stride, y.shape[axis])):
        reaching = (tap for tap in range(stride) if (phase + before - tap * dilation) % stride == 0)
        used = range(next(reaching, taps), taps, stride // common)
        last = used[-1] if used else 0
        sizes = x.shape[axis], ceil_div(y.shape[axis] - phase, stride), len(used)
        origin = (phase + before - last * dilation) // stride
        starts = first_tap + last * base.w, phase * base.y
        yield Line(*sizes, 1, dilation // common, origin, mem_strides, *starts)
