"""A convolution as the forward correlation that dnnbind's own kernels compute.

A flip, and dgrad's swap of input and output channels, only change the filter's strides. A strided
dgrad has several *phases* along an axis: the positions of its result that are equal modulo the
stride. Each phase is a correlation with some of the taps. Wgrad has fprop's geometry.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dnnbind._backends.cuda.jit.launch import MAX_BORDERED_FOR_INT32, ceil_div, index_type, template
from dnnbind._core.problems.conv import ConvProblem, Direction, ImageProblem
from dnnbind._core.spec import Spec

_MAX_TILE_OUTPUTS = 16


class Strides(NamedTuple):
    """The memory stride of one axis in each tensor."""

    x: int = 0
    w: int = 0
    residual: int = 0
    y: int = 0


class Phase(NamedTuple):
    """Output `i` reads input ``origin + i * stride + tap * dilation``. There may be no taps."""

    outputs: int = 1
    origin: int = 0
    taps: int = 1
    #: The offsets of the first tap in the filter and of the first output in the result.
    w_offset: int = 0
    y_offset: int = 0


class Line(NamedTuple):
    """One spatial axis."""

    inputs: int = 1
    phases: tuple[Phase, ...] = (Phase(),)
    stride: int = 1
    dilation: int = 1
    mem_strides: Strides = Strides()
    #: Where the filter's offsets count from: its last tap, if it is flipped.
    w_start: int = 0

    @property
    def outputs(self) -> int:
        """The most that a phase has, which the first does."""
        return self.phases[0].outputs

    @property
    def taps(self) -> int:
        """The most that a phase has, and at least 1."""
        return max(1, *(phase.taps for phase in self.phases))

    @property
    def extent(self) -> tuple[int, int, int]:
        """The fields of the struct `Extent`, for an axis with one phase."""
        (phase,) = self.phases
        return self.inputs, phase.outputs, phase.origin

    def reach(self, outputs: int, taps: int) -> int:
        """Return the length of the input under so many adjacent outputs and taps."""
        return (outputs - 1) * self.stride + (taps - 1) * self.dilation + 1

    def reads(self, outputs: int, taps: int) -> int:
        """Return how many inputs a thread loads for those."""
        return min(self.reach(outputs, taps), outputs * taps)

    def span(self, outputs: int, taps: int) -> str:
        """Return the `Span` of tensors.cuh for those."""
        overlap = self.reach(outputs, taps) <= outputs * taps
        return template("Span", outputs, taps, self.stride, self.dilation, overlap)

    @property
    def max_position(self) -> int:
        """A bound on the positions that a thread computes. Its last tile and pass overhang."""
        reach = self.reach(self.outputs + _MAX_TILE_OUTPUTS, 2 * self.taps + 1)
        return max(abs(phase.origin) for phase in self.phases) + self.inputs + reach


class Correlation(NamedTuple):
    """The lines are in the input's memory order, outermost first."""

    problem: ConvProblem
    depth: Line
    rows: Line
    columns: Line

    @classmethod
    def of(cls, problem: ConvProblem) -> Correlation:
        lines = [_line(problem, axis) for axis in problem.first.order if axis > 1]
        # An image's crop must give the same bits, and wgrad must write every tap.
        if not (isinstance(problem, ImageProblem) or problem.direction is Direction.FILTER):
            lines = [_without_idle_taps(line) for line in lines]
        return cls(problem, *[Line()] * (3 - len(lines)), *lines)

    @property
    def lines(self) -> tuple[Line, Line, Line]:
        return self.depth, self.rows, self.columns

    @property
    def phases(self) -> int:
        return math.prod(len(line.phases) for line in self.lines)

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
        return _output(self.problem).shape[1] // self.problem.geometry.groups

    @property
    def w_strides(self) -> tuple[int, ...]:
        """The filter's strides between groups, outputs, inputs, and along each line."""
        w, swapped = self.problem.w, self.problem.direction is Direction.DATA
        group = w.strides[0] * (w.shape[0] // self.problem.geometry.groups)
        channels = w.strides[1::-1] if swapped else w.strides[:2]
        return group, *channels, *(line.mem_strides.w for line in self.lines)

    @property
    def w_start_bytes(self) -> int:
        return sum(line.w_start for line in self.lines) * self.problem.w.dtype.itemsize

    @property
    def index_type(self) -> str:
        """The narrowest type for positions and offsets."""
        fits_int32 = max(line.max_position for line in self.lines) < MAX_BORDERED_FOR_INT32
        return index_type(*self.problem.operands.values()) if fits_int32 else "int64"

    def strides_of(self, name: str, spec: Spec) -> tuple[int, ...]:
        """Return the fields of the struct `Strides`, for the tensor in one role of `Strides`."""
        return *spec.strides[:2], *(getattr(line.mem_strides, name) for line in self.lines)


def _without_idle_taps(line: Line) -> Line:
    """Drop the taps that only ever meet the padding, as those of a filter wider than the image."""

    def trimmed(phase: Phase) -> Phase:
        last_origin = phase.origin + (phase.outputs - 1) * line.stride
        first = max(ceil_div(-last_origin, line.dilation), 0)
        stop = min(ceil_div(line.inputs - phase.origin, line.dilation), phase.taps)
        if first >= stop:
            return phase._replace(taps=min(phase.taps, 1))
        return phase._replace(
            origin=phase.origin + first * line.dilation,
            taps=stop - first,
            w_offset=phase.w_offset + first * line.mem_strides.w,
        )

    return line._replace(phases=tuple(map(trimmed, line.phases)))


def _output(problem: ConvProblem) -> Spec:
    return problem.x if problem.direction is Direction.DATA else problem.y


def _line(problem: ConvProblem, axis: int) -> Line:
    geometry, x, w, y = problem.geometry, problem.first, problem.w, _output(problem)
    stride, dilation = geometry.stride[axis - 2], geometry.dilation[axis - 2]
    before, taps, size = geometry.padding[axis - 2][0], w.shape[axis], y.shape[axis]
    dilation = dilation if taps > 1 else 1  # meaningless for one tap, and may be huge
    base = Strides(*(spec.strides[axis] for spec in (x, w, problem.residual or y, y)))
    w_start = (taps - 1) * base.w if geometry.flip else 0
    base = base._replace(w=-base.w) if geometry.flip else base
    if problem.direction is not Direction.DATA:
        whole = (Phase(size, -before, taps),)
        return Line(x.shape[axis], whole, stride if size > 1 else 1, dilation, base, w_start)
    common = math.gcd(stride, dilation)

    def phase(first: int) -> Phase:
        reaching = (tap for tap in range(stride) if (first + before - tap * dilation) % stride == 0)
        used = range(next(reaching, taps), taps, stride // common)
        last = used[-1] if used else 0
        sizes = ceil_div(size - first, stride), (first + before - last * dilation) // stride
        return Phase(*sizes, len(used), last * base.w, first * base.y)

    phases = tuple(map(phase, range(min(stride, size))))
    mem_strides = Strides(base.x, -stride // common * base.w, stride * base.y, stride * base.y)
    return Line(x.shape[axis], phases, 1, dilation // common, mem_strides, w_start)
