"""Assigning the slices of a reduction or a softmax to thread groups, so that loads coalesce."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dnnbind._backends.cuda.jit.indexing import Axes, coarse_width
from dnnbind._backends.cuda.jit.launch import (
    SECTOR_BYTES,
    SMALL_PROBLEM,
    THREADS,
    ceil_div,
    floor_power_of_two,
    power_of_two,
    template,
)
from dnnbind._core.spec import FULL_ALIGNMENT, Spec

_MAX_THREADS = 1024
# The 32-bit words that a thread holds. The maximum fills half of its registers; the usual number
# saturates the memory bandwidth.
_MAX_WORDS = 32
_USUAL_WORDS = 16
# The vector width is capped so that two vectors fit a thread's registers. Across slices, each
# element also needs an accumulator of its own.
_WIDEST_ALONG, _WIDEST_ACROSS = 8, 4
# Memory moves in sectors, and fastest in whole cache lines.
_LINE_BYTES = 128
_STAGING_THREADS, _MAX_STAGING_GROUP = 128, 8
# A thread's chunks are rounded up, so that similar lengths share a kernel. A softmax computes on
# the padding too, which shows in half types and in float64: they get the finer steps.
_ITEM_COUNTS, _FINE_ITEM_COUNTS = (1, 2, 4, 8, 16, 32), (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# The group sizes of small problems, and the elements that a thread takes until those run out.
_GENERAL_SIZES, _GENERAL_ITEMS = (2, 8, 32, 128, 512), 4


class ThreadGroups(NamedTuple):
    """The template arguments of thread_groups.cuh's `ThreadGroups`, and its axes in chunks."""

    reading: str
    threads: int
    size: int
    items: int
    width: int
    kept: Axes
    sliced: Axes

    @property
    def name(self) -> str:
        return template("ThreadGroups", *self[:5])

    @property
    def blocks(self) -> int:
        return ceil_div(self.kept.size, self.threads // self.size)

    @property
    def rounds(self) -> int:
        """How many rounds of loads a group needs to get through a slice."""
        return ceil_div(self.sliced.size, self.size * self.items)


def form_thread_groups(
    kept: Axes, sliced: Axes, specs: Sequence[Spec], *, held: int
) -> ThreadGroups:
    """Choose how to read `specs`, the first operands of both axes.

    Groups grow until a whole slice of `held` operands fits their registers, if that is possible.
    """
    across = reads_across(kept, sliced)
    if kept.size * sliced.size < SMALL_PROBLEM:
        return general_groups(kept, sliced, specs[0].dtype.itemsize, held=held, across=across)
    if across or sliced.size == 1:
        return _across(kept, sliced, specs, held)
    groups = groups_along(kept, sliced, specs, held)
    itemsize = specs[0].dtype.itemsize
    if groups.width * itemsize < FULL_ALIGNMENT and _are_rows(kept, sliced, specs):
        # The copy to shared memory is vectorized whatever the length, so the reads need not be.
        _, most = _items_in_flight(itemsize, 1, held)
        if (size := _group_size(sliced, most)) <= _MAX_STAGING_GROUP:
            # The items set the shared memory too, which limits the occupancy of the shortest rows.
            counts = _FINE_ITEM_COUNTS if size == 1 else _item_counts(itemsize, held)
            items = _items(sliced, size, most, counts)
            return ThreadGroups("STAGED", _STAGING_THREADS, size, items, 1, kept, sliced)
    return groups


def reads_across(kept: Axes, sliced: Axes) -> bool:
    """Tell whether adjacent slices lie closer together than the elements of one do."""
    return 0 < abs(kept.inner_strides[0]) < abs(sliced.inner_strides[0])


def general_groups(
    kept: Axes, sliced: Axes, itemsize: int, *, held: int = 0, across: bool = False
) -> ThreadGroups:
    """Return one of a few shapes of group, without vectors, that each serve many lengths."""
    # Across slices, a block has enough groups to read whole sectors of 4-byte elements.
    fewest = SECTOR_BYTES // 4 if across else 1
    largest = (_MAX_THREADS if held else THREADS) // fewest
    enough = (size for size in _GENERAL_SIZES if size * _GENERAL_ITEMS >= sliced.size)
    size, (usual, most) = min(next(enough, largest), largest), _items_in_flight(itemsize, 1, held)
    items = _items(sliced, size, most if held else usual, (_GENERAL_ITEMS, usual, most))
    threads = max(size * fewest, THREADS)
    return ThreadGroups("ACROSS" if across else "ALONG", threads, size, items, 1, kept, sliced)


def groups_along(
    kept: Axes, sliced: Axes, specs: Sequence[Spec], held: int, *, full: bool = False
) -> ThreadGroups:
    """Return groups that read vectors along their slices. With `full`, the fewest threads do."""
    itemsize, width = specs[0].dtype.itemsize, sliced.widest_chunk(specs, _strides(kept, specs))
    width = coarse_width(width, min(FULL_ALIGNMENT // itemsize, _WIDEST_ALONG), itemsize)
    chunks, chunk_bytes = sliced.chunked(width), width * itemsize
    counts = _item_counts(itemsize, held)
    usual, most = _items_in_flight(itemsize, width, held)
    usual = most if full else usual
    # A group reads two sectors at a time, if its slice has them.
    least = min(floor_power_of_two(chunks.size), 2 * SECTOR_BYTES // chunk_bytes)
    size = min(max(_group_size(chunks, usual), least), _MAX_THREADS if held else THREADS)
    items = _items(chunks, size, most if held else usual, counts)
    return ThreadGroups("ALONG", max(size, THREADS), size, items, width, kept, chunks)


def _across(kept: Axes, sliced: Axes, specs: Sequence[Spec], held: int) -> ThreadGroups:
    itemsize, strides = specs[0].dtype.itemsize, _strides(sliced, specs)
    width = min(kept.widest_chunk(specs, strides), _WIDEST_ACROSS)
    chunks, (usual, most) = kept.chunked(width), _items_in_flight(itemsize, width, held)
    # A block's groups take adjacent slices: more of them where stores would end inside a cache
    # line.
    unaligned = held and any(stride * itemsize % _LINE_BYTES for stride in strides)
    wanted, fewest = (
        min(power_of_two(chunks.shape[0]), nbytes // (width * itemsize), THREADS)
        for nbytes in (_LINE_BYTES * (4 if unaligned else 1), SECTOR_BYTES)
    )
    threads, size = THREADS, min(_group_size(sliced, usual), THREADS // wanted)
    if held and size * usual < sliced.size:
        size = min(_group_size(sliced, most), _MAX_THREADS // fewest)
        threads = min(max(size * wanted, THREADS), _MAX_THREADS)
    items = _items(sliced, size, most if held else usual, _item_counts(itemsize, held))
    return ThreadGroups("ACROSS", threads, size, items, width, chunks, sliced)


def _items_in_flight(itemsize: int, width: int, held: int) -> tuple[int, int]:
    """Return how many chunks a thread usually has in flight, and how many it can have."""
    words = max(held, 1) * width * ceil_div(itemsize, 4)  # once widened
    return _USUAL_WORDS // words, _MAX_WORDS // words


def _group_size(sliced: Axes, items: int) -> int:
    return power_of_two(ceil_div(sliced.size, items))


def _item_counts(itemsize: int, held: int) -> Sequence[int]:
    return _FINE_ITEM_COUNTS if held and itemsize != 4 else _ITEM_COUNTS


def _items(sliced: Axes, size: int, most: int, counts: Sequence[int]) -> int:
    """Return a thread's chunks, rounded up to one of `counts`."""
    needed = min(ceil_div(sliced.size, size), most)
    return next(count for count in counts if count >= needed)


def _strides(axes: Axes, specs: Sequence[Spec]) -> list[int]:
    return [stride for row in axes.strides[: len(specs)] for stride in row]


def _are_rows(kept: Axes, sliced: Axes, specs: Sequence[Spec]) -> bool:
    """Tell whether in each operand the slices lie one after another, from an aligned address."""
    return all(
        (kept.strides[k], sliced.strides[k], spec.alignment)
        == ((sliced.size,), (1,), FULL_ALIGNMENT)
        for k, spec in enumerate(specs)
    )
