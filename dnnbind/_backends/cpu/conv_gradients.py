"""Dgrad and wgrad on BLAS: one matrix product per tile and tap.

Each matrix product pairs the outputs with the inputs that its tap reads, so no zeros are stuffed
between strided outputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from dnnbind._backends.cpu.tiles import Box, TiledConv, Tiles, padded_patch
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import Array
from dnnbind._core.problems.conv import ConvProblem, Direction

_ITEMS_PER_TILE = 1 << 20


class TapwiseGradient(TiledConv):
    """Works in float32 or float64, in memory bounded by the tile and one copy of the filter."""

    engine = "host, tap by tap"

    def __init__(self, problem: ConvProblem) -> None:
        super().__init__(problem)
        channels, filters = problem.x.shape[1], problem.y.shape[1]
        if problem.direction is Direction.DATA:
            tiled, depth = problem.x, channels + filters
        else:
            tiled, depth = problem.y, channels * math.prod(problem.geometry.stride) + filters
        self._tiles = Tiles(tiled.shape, lambda tile: depth * math.prod(tile) <= _ITEMS_PER_TILE)

    def explain(self) -> list[str]:
        return [f"route: NumPy, as {self._dtype} matrix products over tiles of {self._tiles.size}"]

    def _sums(self, arrays: Mapping[str, Array]) -> Iterator[tuple[Box, Array]]:
        if self._problem.direction is Direction.FILTER:
            yield (), self._wgrad(arrays)
            return
        filters = np.ascontiguousarray(self._by_tap(arrays["w"]), self._dtype)
        for box in self._tiles:
            yield box, self._dgrad(arrays["y"], filters, box)

    def _dgrad(self, y: Array, filters: Array, box: Box) -> Array:
        """Return the gradient of one box of the input."""
        problem, size = self._problem, tuple(cut.stop - cut.start for cut in box[2:])
        outputs, geometry = problem.geometry.readers(box[2:], y.shape[2:], problem.w.shape[2:])
        dy = y[box[0], :, *outputs]
        patch = np.zeros((problem.x.shape[1], len(dy), *geometry.padded(size)), self._dtype)
        if dy.size:
            rows = self._rows(dy)
            for tap, region in self._taps(dy.shape[2:]):
                read = patch[:, :, *region]
                read += (filters[tap].mT @ rows).reshape(read.shape)
        return patch.swapaxes(0, 1)[:, :, *geometry.inside(size)]

    def _wgrad(self, arrays: Mapping[str, Array]) -> Array:
        """Return the gradient of the whole filter."""
        sums = np.zeros(self._problem.w.shape, self._dtype)
        by_tap = self._by_tap(sums)
        for box in self._tiles:
            patch, dy = padded_patch(self._problem, arrays["x"], box), arrays["y"][box]
            rows = self._rows(dy)
            for tap, region in self._taps(dy.shape[2:]):
                by_tap[tap] += rows @ self._rows(patch[:, :, *region]).mT
        return sums

    def _by_tap(self, w: Array) -> Array:
        """Return a view as (*taps, groups, filters per group, channels per group)."""
        geometry, spatial = self._problem.geometry, tuple(range(2, w.ndim))
        w = (np.flip(w, spatial) if geometry.flip else w).transpose(*spatial, 0, 1)
        return w.reshape(*w.shape[:-2], geometry.groups, -1, w.shape[-1])

    def _rows(self, values: Array) -> Array:
        """Return (N, C, ...) as (groups, channels per group, positions)."""
        rows = np.ascontiguousarray(values.swapaxes(0, 1), self._dtype)
        return rows.reshape(self._problem.geometry.groups, -1, math.prod(rows.shape[1:]))

    def _taps(self, outputs: Shape) -> Iterator[tuple[Shape, list[slice]]]:
        """Yield each tap, and the slices of the padded input that it reads for these outputs."""
        geometry = self._problem.geometry
        for tap in np.ndindex(self._problem.w.shape[2:]):
            axes = zip(tap, geometry.dilation, geometry.stride, outputs, strict=True)
            yield tap, [slice(at * d, at * d + (n - 1) * s + 1, s) for at, d, s, n in axes]
