"""Sorting."""

from __future__ import annotations

from dnnbind._backends.cuda.jit.launch import Launch, ceil_div, index_type, power_of_two, template
from dnnbind._backends.cuda.planning.launch_list import Place, Steps, operand_places
from dnnbind._core.dtypes import DType, as_dtype
from dnnbind._core.problems.base import SortProblem
from dnnbind._core.spec import packed_spec

_FEWEST_PLACES, _MOST_PLACES = 512, 2048
_DIGITS = 256
# A thread's share of a tile, as far as shared memory allows.
_BYTES_PER_THREAD = 128
# Below this many elements, smaller tiles put more of the GPU to work.
_SMALL_SORT, _SMALL_TILE_ITEMS = 1 << 18, 4
# Up to this many tiles in a row, summing their counts is not worth a launch.
_FEW_TILES = 32


def sort(steps: Steps, problem: SortProblem) -> None:
    """Sort along the last axis, by way of row-major copies where the operands are not."""
    a, *results = operand_places(problem.a, problem.values, problem.indices)
    values, indices = map(steps.row_major, results)
    add_sort(steps, a, values, indices, problem.descending)
    steps.copy(results[0], values)
    steps.copy(results[1], indices)


def add_sort(steps: Steps, a: Place, values: Place, indices: Place, descending: bool) -> None:
    """Append the sorting of `a` into row-major `values` and `indices`."""
    a = steps.copy(steps.row_major(a), a)
    length = a.spec.shape[-1]
    rows, padded = a.spec.size // length, power_of_two(length)
    if padded > _MOST_PLACES:
        _add_radix_passes(steps, a, values, indices, descending)
        return
    places = max(padded, _FEWEST_PLACES)
    kernel = steps.compiler("ops/sort.cu", template("sort_short", a.spec.dtype, padded, places))
    blocks, sizes = ceil_div(rows, places // padded), (rows, length, descending)
    steps.add(Launch(kernel, blocks, sizes, threads=places // 2), a, values, indices)


def _add_radix_passes(
    steps: Steps, a: Place, values: Place, indices: Place, descending: bool
) -> None:
    dtype, index = a.spec.dtype, as_dtype(index_type(a.spec))
    length, rows = a.spec.shape[-1], a.spec.size // a.spec.shape[-1]
    items = _BYTES_PER_THREAD // power_of_two(dtype.itemsize + index.itemsize)
    items = _SMALL_TILE_ITEMS if a.spec.size < _SMALL_SORT else items
    tiles = ceil_div(length, _DIGITS * items)
    summed = tiles > _FEW_TILES
    counts, totals = (
        steps.scratch(packed_spec((rows, n, _DIGITS), index, None)) for n in (tiles, 1)
    )
    source = a, a
    for byte, target in enumerate(_targets(steps, values, indices, index)):
        grids = {template("count_digits", dtype, index, items): tiles}
        if summed:
            grids[template("sum_counts", index)] = _DIGITS
        grids[template("move_digits", dtype, index, target[1].spec.dtype, items, summed)] = tiles
        for name, blocks in grids.items():
            sizes = length, tiles, 8 * byte, descending
            launch = Launch(
                steps.compiler("ops/sort.cu", name), rows * blocks, sizes, threads=_DIGITS
            )
            steps.add(launch, *source, *target, counts, totals)
        source = target


def _targets(
    steps: Steps, values: Place, indices: Place, index: DType
) -> list[tuple[Place, Place]]:
    """Return where each pass writes values and indices: two pairs in turn, and last the results."""
    passes, spare_indices = values.spec.dtype.itemsize, indices.spec.packed(None, index)
    pairs = []
    if passes > 1:
        pairs.append((steps.scratch(values.spec.packed(None)), steps.scratch(spare_indices)))
    if passes > 2:
        pairs.append((values, steps.scratch(spare_indices)))
    return [pairs[turn % 2] for turn in range(passes - 1)] + [(values, indices)]
