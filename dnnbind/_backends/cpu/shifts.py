"""A correlation of any rank, as a sum of shifted copies, a tile at a time.

Unlike BLAS, this adds in one order wherever an element lies, so a crop gives the same bits.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dnnbind._backends.cpu.borders import extend
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import Array
from dnnbind._core.layout import packed_strides
from dnnbind._core.problems.filter import Window

# Three arrays of this many bytes should stay in the cache.
_TILE_BYTES = 1 << 18
# NumPy copies this many neighbours at full speed.
_LONG_RUN = 1024
# Up to this size, copying a row costs less than a call of NumPy.
_SHORT_ROW_BYTES = 4096
# From this many equal weights on, adding neighbours in pairs takes fewer steps.
_LONG_BOX = 5
# Products are summed in groups of this many, since one long sum would round far more.
_GROUP = 64


def correlate(
    x: Array, weights: Array, windows: Sequence[Window], value: float, skips_zeros: bool
) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """Yield each box of the result with its sums, which the next box overwrites.

    `weights` has the sums' dtype, and the taps of `windows`, which may name only some axes. The
    axes of `x` should be in memory order.
    """
    taps, anchors, borders = [1] * x.ndim, [0] * x.ndim, ["constant"] * x.ndim
    for axis, count, anchor, border in windows:
        taps[axis], anchors[axis], borders[axis] = count, anchor, border
    tile, padded, steps = _tiling(x.shape, tuple(taps), _TILE_BYTES // weights.itemsize)
    flat = np.zeros((4, math.prod(padded)), weights.dtype)
    strides = [step * flat.itemsize for step in steps]
    patch, sums = (np.ndarray(padded, flat.dtype, row, 0, strides) for row in flat[:2])

    # NumPy is fastest on a patch as one long row. The sums that wrap past a row's end are waste.
    shifts = [np.arange(0, n * step, step) for n, step in zip(taps, steps, strict=True) if n > 1]
    offsets = functools.reduce(np.add.outer, shifts or [np.zeros(1, int)]).reshape(-1)
    add = _summation(flat, offsets, weights.reshape(-1), len(shifts) == 1, skips_zeros)

    for corner in itertools.product(*map(range, [0] * x.ndim, x.shape, tile)):
        sizes = [min(n, size - at) for n, size, at in zip(tile, x.shape, corner, strict=True)]
        read = tuple([slice(n + count - 1) for n, count in zip(sizes, taps, strict=True)])
        extend(patch[read], x, list(map(int.__sub__, corner, anchors)), borders, value)
        add()
        box = tuple([slice(at, at + n) for at, n in zip(corner, sizes, strict=True)])
        yield box, sums[tuple(map(slice, sizes))]


@functools.lru_cache(256)
def _tiling(shape: Shape, taps: Shape, values: int) -> tuple[Shape, Shape, Shape]:
    """Return a tile's size, and the size and the strides of its patch, which includes the halo."""
    tile = list(shape)

    def spare(axis: int) -> float:
        """Tell how long an axis is, against its halo and against what NumPy's copies want."""
        return (tile[axis] - 1) / max(4 * taps[axis] - 3, _LONG_RUN / math.prod(tile[axis + 1 :]))

    def padded() -> Shape:
        return tuple(n + count - 1 for n, count in zip(tile, taps, strict=True))

    while math.prod(tile) > values or math.prod(padded()) > 4 * max(values, math.prod(taps)):
        longest = max(range(len(tile)), key=spare)
        tile[longest] = -(-tile[longest] // 2)
    # The outermost axis has no waste, so an axis that is mostly halo goes there.
    order = sorted(range(len(tile)), key=lambda axis: 2 * taps[axis] <= tile[axis] + 2)
    return tuple(tile), padded(), packed_strides(padded(), tuple(order))


def _summation(
    flat: Array, offsets: Array, weights: Array, has_one_axis: bool, skips_zeros: bool
) -> Callable[[], object]:
    """Return what adds the weighted shifts of ``flat[0]`` into ``flat[1]``. The rest is scratch."""
    last = int(offsets[-1])
    length = flat.shape[1] - last
    if has_one_axis and len(weights) >= _LONG_BOX and weights.min() == weights.max() != 0:
        return functools.partial(_add_box, flat, weights[0], len(weights), int(offsets[1]), length)
    if skips_zeros:
        offsets, weights = offsets[weights != 0], weights[weights != 0]
    if not len(weights):
        return lambda: flat[1].fill(0)
    shifted = np.ndarray((last + 1, length), flat.dtype, flat, 0, (flat.itemsize,) * 2)
    # NumPy would add up rows of one element in pairs, which rounds differently.
    if 1 < length <= _SHORT_ROW_BYTES // flat.itemsize:
        return functools.partial(_add_short_rows, shifted, offsets, weights, *flat[1:3, :length])
    terms = [(shifted[offset], weights[i, ...]) for i, offset in enumerate(offsets.tolist())]
    return functools.partial(_add_products, terms, *flat[1:, :length])


def _add_products(
    terms: list[tuple[Array, Array]], sums: Array, product: Array, further: Array
) -> None:
    for start in range(0, len(terms), _GROUP):
        group = np.multiply(*terms[start], further if start else sums)
        for shifted, weight in terms[start + 1 : start + _GROUP]:
            np.add(group, np.multiply(shifted, weight, product), group)
        if start:
            np.add(sums, group, sums)


def _add_short_rows(
    shifted: Array, offsets: Array, weights: Array, sums: Array, further: Array
) -> None:
    """Like `_add_products`, and in its order, with a whole group in each call of NumPy."""
    for start in range(0, len(weights), _GROUP):
        products = shifted[offsets[start : start + _GROUP]]
        products *= weights[start : start + _GROUP, None]
        group = np.add.reduce(products, out=further if start else sums, initial=None)
        if start:
            np.add(sums, group, sums)


def _add_box(flat: Array, weight: float, taps: int, step: int, length: int) -> None:
    """Sum runs of 1, 2, 4, ... neighbours, and add up those that `taps` has a bit for."""
    runs, sums, spare, _ = flat
    runs *= weight
    sums, start, valid = sums[:length], 0, len(runs)
    for bit in range(taps.bit_length()):
        if bit:
            shift = step << bit - 1
            valid -= shift
            np.add(runs[:valid], runs[shift : shift + valid], spare[:valid])
            runs, spare = spare, runs
        if taps >> bit & 1:
            part = runs[start : start + length]
            np.add(sums, part, sums) if start else np.copyto(sums, part)
            start += step << bit
