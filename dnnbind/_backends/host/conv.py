"""Convolution on BLAS: each tile of the output is one product with its unfolded input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnbind._backends.base import Route
from dnnbind._backends.host.elementwise import ACTIVATIONS
from dnnbind._core.arguments import Shape
from dnnbind._core.buffer import Queue
from dnnbind._core.conv import ConvProblem
from dnnbind._core.dtypes import Array, compute_dtype
from dnnbind._core.view import View

# A tile's temporaries should stay in the cache, unless that leaves BLAS too few columns.
_CACHED_BYTES = 2 << 20
_MOST_BYTES = 32 << 20
_ENOUGH_COLUMNS = 1024
# With fewer adjacent channels than this, unfolding along rows copies longer runs.
_ENOUGH_CHANNELS = 16


class HostConv(Route):
    """Works in float32 or float64, in memory bounded by the tile and one copy of the filter."""

    engine = "host im2col"

    def __init__(self, problem: ConvProblem) -> None:
        self._problem = problem
        self._dtype = compute_dtype(problem.x.dtype)
        self._channels_last = problem.x.channels_last and problem.w.shape[1] >= _ENOUGH_CHANNELS
        self._positions = (problem.result.shape[0], *problem.result.shape[2:])
        self._tile = self._choose_tile()

    def explain(self) -> list[str]:
        return [f"route: NumPy, as {self._dtype} matrix products over output tiles of {self._tile}"]

    def _choose_tile(self) -> Shape:
        """Halve the outermost axis of (batch, *spatial) until a tile is small enough."""
        problem, tile = self._problem, [max(n, 1) for n in self._positions]
        window, taps = problem.geometry.window(problem.w.shape[2:]), math.prod(problem.w.shape[2:])
        while (columns := math.prod(tile)) > 1:
            axes = zip(tile[1:], problem.geometry.stride, window, strict=True)
            patch = tile[0] * math.prod((n - 1) * s + k for n, s, k in axes)
            items = problem.x.shape[1] * (patch + columns * taps) + problem.w.shape[0] * columns
            limit = _CACHED_BYTES if columns > _ENOUGH_COLUMNS else _MOST_BYTES
            if items * self._dtype.itemsize <= limit:
                break
            axis = next(axis for axis, n in enumerate(tile) if n > 1)
            tile[axis] = -(-tile[axis] // 2)
        return tuple(tile)

    def run(self, views: Sequence[View], queue: Queue, workspace: int) -> None:
        problem = self._problem
        if not problem.result.size:
            return
        arrays = dict(zip(problem.operands, (view.numpy() for view in views), strict=True))
        filters = self._filter_matrices(arrays["w"])
        cuts = [
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(self._positions, self._tile, strict=True)
        ]
        with np.errstate(all="ignore"):
            for images, *box in itertools.product(*cuts):
                where = (images, slice(None), *box)
                values = self._correlate(self._patch(arrays["x"][images], tuple(box)), filters)
                if problem.bias:
                    values += arrays["bias"].astype(self._dtype).reshape(-1, *[1] * len(box))
                if problem.residual:
                    values += arrays["residual"][where].astype(self._dtype, copy=False)
                if problem.activation:
                    values = ACTIVATIONS[problem.activation](values)
                _assign(arrays["result"][where], values)

    def _filter_matrices(self, w: Array) -> Array:
        """Return (groups, filters per group, inputs per filter), ordered as `_correlate` needs."""
        if self._problem.geometry.flip:
            w = np.flip(w, tuple(range(2, w.ndim)))
        if self._channels_last:
            w = np.moveaxis(w, 1, -1)
        groups = self._problem.geometry.groups
        shape = (groups, len(w) // groups, math.prod(w.shape[1:]))
        return np.require(w, self._dtype, ["C", "A"]).reshape(shape)

    def _patch(self, x: Array, box: tuple[slice, ...]) -> Array:
        """Return the padded input that a box of outputs reads, as (N, C, ...)."""
        inputs, geometry = self._problem.geometry.crop(box, x.shape[2:], self._problem.w.shape[2:])
        source = x[:, :, *inputs]
        size = geometry.padded(source.shape[2:])
        if self._channels_last:
            patch = np.moveaxis(np.zeros((len(x), *size, x.shape[1]), self._dtype), -1, 1)
        else:
            patch = np.zeros((*x.shape[:2], *size), self._dtype)
        axes = zip(geometry.padding, source.shape[2:], strict=True)
        patch[:, :, *(slice(before, before + n) for (before, _), n in axes)] = source
        return patch

    def _correlate(self, patch: Array, filters: Array) -> Array:
        """Return the unpadded correlation of a patch, as (N, K, ...)."""
        geometry, rank = self._problem.geometry, patch.ndim - 2
        groups, _, depth = filters.shape
        windows: Any = np.lib.stride_tricks.sliding_window_view(
            patch.reshape(len(patch), groups, patch.shape[1] // groups, *patch.shape[2:]),
            geometry.window(self._problem.w.shape[2:]),
            axis=tuple(range(3, 3 + rank)),
        )
        steps = geometry.stride + geometry.dilation
        windows = windows[..., *(slice(None, None, step) for step in steps)]
        positions, taps = (0, *range(3, 3 + rank)), range(3 + rank, 3 + 2 * rank)
        shape = [windows.shape[axis] for axis in positions]
        count = math.prod(shape)
        if not self._channels_last:
            columns = windows.transpose(1, 2, *taps, *positions).reshape(groups, depth, count)
            return np.asarray(filters @ columns).reshape(-1, *shape).swapaxes(0, 1)
        rows = windows.transpose(1, *positions, *taps, 2).reshape(groups, count, depth)
        products: Array = rows @ filters.swapaxes(1, 2)
        return np.moveaxis(products.swapaxes(0, 1).reshape(*shape, -1), -1, 1)


def _assign(target: Array, values: Array) -> None:
    if target.shape[1] >= _ENOUGH_CHANNELS:
        target[...] = values
        return
    # NumPy's inner loop follows the target, which may be only a few channels long.
    for channel in range(target.shape[1]):
        target[:, channel] = values[:, channel]
