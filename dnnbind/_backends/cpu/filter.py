"""Filtering each channel of an image, as a sum of its shifted copies.

Unlike BLAS, this adds in one order wherever a pixel lies, so a crop gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from dnnbind._backends.cpu.tiles import Box, TiledConv, Tiles, padded_patch
from dnnbind._core.dtypes import FLOAT32, Array
from dnnbind._core.problems.conv import ImageProblem

# Three arrays of this many values should stay in the cache.
_TILE_VALUES = 1 << 16


class ShiftedFilter(TiledConv):
    """For a problem whose groups have one channel in and out."""

    engine = "host shifts"

    def __init__(self, problem: ImageProblem) -> None:
        super().__init__(problem)
        channels = problem.y.shape[1]
        self._tiles = Tiles(
            problem.y.shape, lambda size: channels * math.prod(size) <= _TILE_VALUES
        )

    def explain(self) -> list[str]:
        return [f"route: NumPy, one product for each tap over tiles of {self._tiles.size[1:]}"]

    def _sums(self, arrays: Mapping[str, Array]) -> Iterator[tuple[Box, Array]]:
        taps = arrays["w"][:, 0].astype(FLOAT32)
        for box in self._tiles:
            (patch,) = padded_patch(self._problem, arrays["x"], box)
            yield box, _correlate(patch, taps)[None]


def _correlate(patch: Array, taps: Array) -> Array:
    """Treat each plane as one long row, and finally crop the sums that wrap past a row's end."""
    (channels, height, width), (_, rows, columns) = patch.shape, taps.shape
    planes = patch.reshape(channels, -1)
    sums = np.zeros((channels, height - rows + 1, width), FLOAT32)
    run = sums.reshape(channels, -1)[:, : sums[0].size - columns + 1]
    product = np.empty_like(run)
    for r, s in np.ndindex(rows, columns):
        run += np.multiply(
            planes[:, r * width + s :][:, : run.shape[1]], taps[:, r, s, None], product
        )
    return sums[..., : width - columns + 1]
