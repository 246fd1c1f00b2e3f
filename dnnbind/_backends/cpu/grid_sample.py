"""Sampling at the points of a grid, a tile at a time, with the steps of grid_sample.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnnbind._backends.cpu.tiles import Tiles
from dnnbind._core.dtypes import Array, convert, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.grid_sample import FARTHEST, GridSampleProblem
from dnnbind._core.view import View

_TILE_ELEMENTS = 1 << 17


class _Tap(NamedTuple):
    """For each point, one pixel along an axis. The index is valid even if the tap is outside."""

    pixel: Array
    weight: Array
    is_inside: Array


def grid_sample(problem: GridSampleProblem, views: Sequence[View], scalars: Scalars) -> None:
    """All channels share a point's taps."""
    x, grid, result = (view.numpy() for view in views)
    pixels, channels = np.moveaxis(x, 1, -1), x.shape[1]
    for box in Tiles(result.shape, lambda size: channels * math.prod(size) <= _TILE_ELEMENTS):
        points = widen(grid[box[0], *box[2:]])
        axes = [_taps(problem, points[..., -1 - i], n) for i, n in enumerate(x.shape[2:])]
        images = np.arange(len(points)).reshape(-1, *[1] * len(axes))
        sums = _interpolated(pixels[box[0]], (images,), axes)
        result[box] = np.moveaxis(convert(sums, result.dtype), -1, 1)


def _interpolated(pixels: Array, chosen: tuple[Array, ...], axes: list[list[_Tap]]) -> Array:
    """Return the sums over `axes`, at the `chosen` indices of the axes before them."""
    if not axes:
        return widen(pixels[chosen])
    terms = []
    for tap in axes[0]:
        values = _interpolated(pixels, (*chosen, tap.pixel), axes[1:])
        values[~tap.is_inside] = 0
        terms.append(values * tap.weight[..., None])
    return sum(terms[1:], terms[0])


def _taps(problem: GridSampleProblem, coordinates: Array, length: int) -> list[_Tap]:
    positions, last = _positions(problem, coordinates, length), length - 1
    below = np.rint(positions) if problem.taps == 1 else np.floor(positions)
    first, is_cubic = below.astype(np.int64), problem.mode == "cubic"
    is_padded = problem.padding_mode != "zeros"
    if is_cubic:
        first -= 1
    elif is_padded:  # a long axis's last position may have been rounded up
        first = np.minimum(first, last)
    taps = []
    for i, weight in enumerate(_weights(problem.taps, positions - below)):
        at = first + i
        if is_cubic and problem.padding_mode == "reflection":
            edge = int(not problem.align_corners)
            at = np.where(at < 0, -at - edge, np.where(at > last, 2 * last + edge - at, at))
        pixel = at.clip(0, last)
        taps.append(_Tap(pixel, weight, (pixel == at) | (is_cubic and is_padded)))
    return taps


def _positions(problem: GridSampleProblem, coordinates: Array, length: int) -> Array:
    """Return positions in pixels, none of them far from the axis."""
    real = coordinates.dtype.type
    span, start = real(length - problem.align_corners), real(0 if problem.align_corners else -0.5)
    finite = np.where(np.isnan(coordinates), real(-1), coordinates).clip(-FARTHEST, FARTHEST)
    positions: Array = (finite + 1) * (span / 2) + start
    if problem.padding_mode == "reflection" and span:
        phases = np.fmod(abs(positions - start), 2 * span)
        positions = np.minimum(phases, 2 * span - phases) + start
    if problem.padding_mode != "zeros" and problem.mode != "cubic":
        return positions.clip(0, real(length - 1))
    return positions.clip(-3, real(length + length // 1024 + 2))


def _weights(taps: int, t: Array) -> list[Array]:
    if taps == 1:
        return [np.ones_like(t)]
    u = 1 - t
    if taps == 2:
        return [u, t]
    near, far = ((1.25 * each - 2.25) * each * each + 1 for each in (t, u))
    return [-0.75 * t * u * u, near, far, -0.75 * u * t * t]
