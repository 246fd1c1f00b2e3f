"""Filtering each channel of an image, as a sum of its shifted copies.

Unlike BLAS, this adds in one order wherever a pixel lies, so a crop gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dnnbind._backends.base import Route, Scalars
from dnnbind._backends.host.tiles import Tiles, operand_arrays, padded_patch, store
from dnnbind._core.buffer import Queue
from dnnbind._core.conv import ImageProblem
from dnnbind._core.dtypes import FLOAT32, Array
from dnnbind._core.view import View

# Three arrays of this many values should stay in the cache.
_TILE_VALUES = 1 << 16


class HostFilter(Route):
    """For a problem whose groups have one channel in and out."""

    engine = "host shifts"

    def __init__(self, problem: ImageProblem) -> None:
        self._problem = problem
        channels = problem.y.shape[1]
        self._tiles = Tiles(
            problem.y.shape, lambda size: channels * math.prod(size) <= _TILE_VALUES
        )

    def explain(self) -> list[str]:
        return [f"route: NumPy, one product for each tap over tiles of {self._tiles.size[1:]}"]

    def run(self, views: Sequence[View], queue: Queue, workspace: int, scalars: Scalars) -> None:
        problem = self._problem
        if not problem.y.size:
            return
        arrays = operand_arrays(problem, views)
        with np.errstate(all="ignore"):
            taps = arrays["w"][:, 0].astype(FLOAT32)
            for box in self._tiles:
                (patch,) = padded_patch(problem, arrays["x"], box)
                store(problem, arrays, box, _correlate(patch, taps)[None], scalars)


def _correlate(patch: Array, taps: Array) -> Array:
    """Each plane is one long row here. The sums that run over a row's end are cut off at last."""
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
