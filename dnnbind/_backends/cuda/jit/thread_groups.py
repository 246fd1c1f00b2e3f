"""Assigning the slices of a reduction or a softmax to thread groups, so that loads coalesce."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import (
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
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_STAGING_THREADS, _MAX_STAGING_GROUP = 128, 8
_ITEM_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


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
    if 0 < abs(kept.inner_strides[0]) < abs(sliced.inner_strides[0]) or sliced.size == 1:
        return _across(kept, sliced, specs, held)
    return _along(kept, sliced, specs, held)


def _along(kept: Axes, sliced: Axes, specs: Sequence[Spec], held: int) -> ThreadGroups:
    width = min(sliced.widest_chunk(specs, _strides(kept, specs)), _WIDEST_ALONG)
    chunks, chunk_bytes = sliced.chunked(width), width * specs[0].dtype.itemsize
    usual, most = _items_in_flight(specs[0], width, held)
    size = _group_size(chunks, most)
    if (
        chunk_bytes < FULL_ALIGNMENT
        and size <= _MAX_STAGING_GROUP
        and _are_rows(kept, sliced, specs)
    ):
        items = _items(chunks, size, most)
        return ThreadGroups("STAGED", _STAGING_THREADS, size, items, width, kept, chunks)
    # A group reads two sectors at a time, if its slice has them.
    least = min(floor_power_of_two(chunks.size), 2 * _SECTOR_BYTES // chunk_bytes)
    size = min(max(_group_size(chunks, usual), least), _MAX_THREADS if held else THREADS)
    items = _items(chunks, size, most if held else usual)
    return ThreadGroups("ALONG", max(size, THREADS), size, items, width, kept, chunks)


def _across(kept: Axes, sliced: Axes, specs: Sequence[Spec], held: int) -> ThreadGroups:
    itemsize, strides = specs[0].dtype.itemsize, _strides(sliced, specs)
    width = min(kept.widest_chunk(specs, strides), _WIDEST_ACROSS)
    chunks, (usual, most) = kept.chunked(width), _items_in_flight(specs[0], width, held)
    # A block's groups take adjacent slices: more of them where stores would end inside a cache
    # line.
    unaligned = held and any(stride * itemsize % _LINE_BYTES for stride in strides)
    wanted, fewest = (
        min(power_of_two(chunks.shape[0]), nbytes // (width * itemsize), THREADS)
        for nbytes in (_LINE_BYTES * (4 if unaligned else 1), _SECTOR_BYTES)
    )
    threads, size = THREADS, min(_group_size(sliced, usual), THREADS // wanted)
    if held and size * usual < sliced.size:
        size = min(_group_size(sliced, most), _MAX_THREADS // fewest)
        threads = min(max(size * wanted, THREADS), _MAX_THREADS)
    items = _items(sliced, size, most if held else usual)
    return ThreadGroups("ACROSS", threads, size, items, width, chunks, sliced)


def _items_in_flight(spec: Spec, width: int, held: int) -> tuple[int, int]:
    """Return how many chunks a thread usually has in flight, and how many it can have."""
    words = max(held, 1) * width * ceil_div(spec.dtype.itemsize, 4)  # once widened
    return _USUAL_WORDS // words, _MAX_WORDS // words


def _group_size(sliced: Axes, items: int) -> int:
    return power_of_two(ceil_div(sliced.size, items))


def _items(sliced: Axes, size: int, most: int) -> int:
    """Return a thread's chunks, rounded up so that similar lengths share a kernel."""
    needed = min(ceil_div(sliced.size, size), most)
    return next(count for count in _ITEM_COUNTS if count >= needed)


def _strides(axes: Axes, specs: Sequence[Spec]) -> list[int]:
    return [stride for row in axes.strides[: len(specs)] for stride in row]


def _are_rows(kept: Axes, sliced: Axes, specs: Sequence[Spec]) -> bool:
    """Tell whether in each operand the slices lie one after another, from an aligned address."""
    return all(
        (kept.strides[k], sliced.strides[k], spec.alignment)
        == ((sliced.size,), (1,), FULL_ALIGNMENT)
        for k, spec in enumerate(specs)
    )
