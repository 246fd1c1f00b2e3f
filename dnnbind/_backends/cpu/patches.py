"""Patches: padded copies of the input that a tile of a convolution's outputs reads.

Along each axis a patch is one run of the padded input, unless the stride or the dilation leaves
that run mostly unread. The patch then holds only what each tap reads, one tap after another. So no
patch is larger than its tile's im2col matrix.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dnnbind._backends.cpu.borders import extend
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import Array, accumulator_dtype
from dnnbind._core.problems.conv import ConvProblem

#: Images, all channels, then a range along each spatial axis.
Box = tuple[slice, ...]

_MAX_ITEMS = 1 << 23


class PatchAxis(NamedTuple):
    """One spatial axis of a patch: output `i` reads tap `t` at ``i * stride + t * dilation``."""

    outputs: int
    taps: int
    stride: int
    dilation: int

    @property
    def window(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def length(self) -> int:
        return (self.outputs - 1) * self.stride + self.window

    def under_tap(self, tap: int, origin: int = 0) -> range:
        """Return the position that a tap reads for each output."""
        first = origin + tap * self.dilation
        return range(first, first + self.outputs * self.stride, self.stride)

    def under_output(self, output: int, origin: int = 0) -> range:
        """Return the position that an output reads for each tap."""
        first = origin + output * self.stride
        return range(first, first + self.window, self.dilation)

    def compacted(self) -> PatchAxis:
        """Return the shorter of this axis and the one that has a run of its own for each tap."""
        by_tap = PatchAxis(self.outputs, self.taps, 1, self.outputs)
        return by_tap if by_tap.length < self.length else self


class Patch(NamedTuple):
    """Values as (N, C, ...), and where the outputs read them."""

    values: Array
    axes: list[PatchAxis]


def input_axes(problem: ConvProblem, outputs: Shape) -> list[PatchAxis]:
    """Return how so many outputs read the padded input itself."""
    geometry = problem.geometry
    return list(map(PatchAxis, outputs, problem.w.shape[2:], geometry.stride, geometry.dilation))


def patch_shape(problem: ConvProblem, tile: Shape) -> Shape:
    """Return the shape of the patch for a tile of (images, *spatial) outputs."""
    lengths = (axis.compacted().length for axis in input_axes(problem, tile[1:]))
    return (tile[0], problem.x.shape[1], *lengths)


def patch_fits(problem: ConvProblem, tile: Shape) -> bool:
    """Tell whether a tile's patch is small, or at least not much larger than the filter."""
    return math.prod(patch_shape(problem, tile)) <= max(_MAX_ITEMS, 2 * problem.w.size)


def padded_patch(problem: ConvProblem, x: Array, box: Box, channels_last: bool = False) -> Patch:
    """Return the padded, widened input that a box of outputs reads."""
    x, dtype = x[box[0]], accumulator_dtype(x.dtype)
    axes = input_axes(problem, box_size(box))
    compacted = [axis.compacted() for axis in axes]
    size = [axis.length for axis in compacted]
    if channels_last:
        values = np.moveaxis(np.zeros((len(x), *size, x.shape[1]), dtype), -1, 1)
    else:
        values = np.zeros((*x.shape[:2], *size), dtype)
    starts = zip(box[2:], axes, problem.geometry.padding, strict=True)
    origins = [cut.start * axis.stride - before for cut, axis, (before, _) in starts]
    if problem.border != "constant" or problem.value:  # an image's, which has no stride to compact
        extend(values, x, (0, 0, *origins), [problem.border] * x.ndim, problem.value)
        return Patch(values, compacted)
    for copy in itertools.product(*map(_copies, compacted, axes, origins, x.shape[2:])):
        targets, sources = zip(*copy, strict=True)
        values[:, :, *targets] = x[:, :, *sources]
    return Patch(values, compacted)


def box_size(box: Box) -> Shape:
    """Return a box's spatial size."""
    return tuple(cut.stop - cut.start for cut in box[2:])


def inside(positions: range, size: int) -> range:
    """Return the indices of those positions that lie in [0, size)."""
    first, stop = (-((positions.start - edge) // positions.step) for edge in (0, size))
    return range(max(first, 0), min(stop, len(positions)))


def as_slice(positions: range) -> slice:
    """Return the slice that takes these positions, none of which is negative."""
    return slice(positions.start, positions.stop, positions.step)


def _copies(
    patch: PatchAxis, source: PatchAxis, origin: int, size: int
) -> Iterator[tuple[slice, slice]]:
    """Yield (slice of the patch, slice of the input): as few as fill all but the padding."""
    if patch == source:
        runs = [(range(patch.length), range(origin, origin + patch.length))]
    elif patch.taps <= patch.outputs:
        runs = [(patch.under_tap(t), source.under_tap(t, origin)) for t in range(patch.taps)]
    else:
        outputs = range(patch.outputs)
        runs = [(patch.under_output(i), source.under_output(i, origin)) for i in outputs]
    for targets, sources in runs:
        if kept := inside(sources, size):
            yield as_slice(targets[as_slice(kept)]), as_slice(sources[as_slice(kept)])
