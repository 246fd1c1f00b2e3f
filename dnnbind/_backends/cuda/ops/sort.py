"""Sorting."""

from __future__ import annotations

import enum

from dnnbind._backends.cuda.jit.launch import (
    KernelLaunch,
    ceil_div,
    index_type,
    power_of_two,
    template,
)
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import DType, as_dtype
from dnnbind._core.problems.reduce import SortProblem
from dnnbind._core.spec import packed_spec

#: The slots of a block that sorts with a bitonic network.
MIN_KEYS_PER_BLOCK, MAX_KEYS_PER_BLOCK = 512, 2048
_DIGITS = 256
# The bytes of a tile per thread, as far as shared memory allows.
_BYTES_PER_THREAD = 128
# Below this many elements, smaller tiles put more of the GPU to work.
_SMALL_SORT, _SMALL_TILE_ITEMS = 1 << 18, 4
# Up to this many tiles in a row, scanning their counts is not worth a launch of its own.
_FEW_TILES = 32


class Order(enum.IntEnum):
    """As in sort.cu."""

    #: Both with NaN last.
    ASCENDING, DESCENDING = 0, 1
    #: Descending, with NaN first.
    LARGEST_FIRST = 2


def sort(launches: LaunchList, problem: SortProblem) -> None:
    """Sort along the last axis, by way of row-major copies where the operands are not."""
    a, *results = operand_slices(problem.a, problem.values, problem.indices)
    values, indices = map(launches.row_major, results)
    add_sort(launches, a, values, indices, problem.descending)
    launches.copy(results[0], values)
    launches.copy(results[1], indices)


def add_sort(
    launches: LaunchList,
    a: BufferSlice,
    values: BufferSlice,
    indices: BufferSlice,
    descending: bool,
    nan_is_largest: bool = False,
) -> None:
    """Append the sorting of `a` into row-major `values` and `indices`. By default NaN is last."""
    order = Order.LARGEST_FIRST if descending and nan_is_largest else Order(descending)
    a = launches.copy(launches.row_major(a), a)
    length = a.spec.shape[-1]
    rows, padded = a.spec.size // length, power_of_two(length)
    if padded > MAX_KEYS_PER_BLOCK:
        _add_radix_passes(launches, a, values, indices, order)
        return
    keys = max(padded, MIN_KEYS_PER_BLOCK)
    # Small sorts of several rows to a block share one kernel, whose network is not unrolled.
    fixed = 0 if a.spec.size < _SMALL_SORT and padded <= MIN_KEYS_PER_BLOCK else padded
    kernel = launches.compiler("ops/sort.cu", template("sort_short", a.spec.dtype, fixed, keys))
    blocks, sizes = ceil_div(rows, keys // padded), (rows, length, padded, order)
    launches.add(KernelLaunch(kernel, blocks, sizes, threads=keys // 2), a, values, indices)


def _add_radix_passes(
    launches: LaunchList,
    a: BufferSlice,
    values: BufferSlice,
    indices: BufferSlice,
    order: Order,
) -> None:
    dtype, index = a.spec.dtype, as_dtype(index_type(a.spec))
    length, rows = a.spec.shape[-1], a.spec.size // a.spec.shape[-1]
    items = _BYTES_PER_THREAD // power_of_two(dtype.itemsize + index.itemsize)
    items = _SMALL_TILE_ITEMS if a.spec.size < _SMALL_SORT else items
    tiles = ceil_div(length, _DIGITS * items)
    summed = tiles > _FEW_TILES
    counts, totals = (
        launches.scratch(packed_spec((rows, n, _DIGITS), index, None)) for n in (tiles, 1)
    )
    source = a, a
    for byte, target in enumerate(_targets(launches, values, indices, index)):
        grids = {template("count_digits", dtype, index, items): tiles}
        if summed:
            grids[template("sum_counts", index)] = _DIGITS
        grids[template("move_digits", dtype, index, target[1].spec.dtype, items, summed)] = tiles
        for name, blocks in grids.items():
            sizes = length, tiles, 8 * byte, order
            launch = KernelLaunch(
                launches.compiler("ops/sort.cu", name), rows * blocks, sizes, threads=_DIGITS
            )
            launches.add(launch, *source, *target, counts, totals)
        source = target


def _targets(
    launches: LaunchList, values: BufferSlice, indices: BufferSlice, index: DType
) -> list[tuple[BufferSlice, BufferSlice]]:
    """Return each pass's output values and indices: two ping-pong pairs, and last the results."""
    passes, spare_indices = values.spec.dtype.itemsize, indices.spec.packed(None, index)
    pairs = []
    if passes > 1:
        pairs.append((launches.scratch(values.spec.packed(None)), launches.scratch(spare_indices)))
    if passes > 2:
        pairs.append((values, launches.scratch(spare_indices)))
    return [pairs[turn % 2] for turn in range(passes - 1)] + [(values, indices)]
