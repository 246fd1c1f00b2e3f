"""Sharing the slices of a reduction or a softmax among threads, so that they read neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dnnbind._backends.cuda.axes import Axes
from dnnbind._backends.cuda.launch import THREADS, ceil_div, power_of_two, template
from dnnbind._core.spec import FULL_ALIGNMENT, Spec

_WARP = 32
_MOST_THREADS = 1024
# A thread's share. The first fills half of its registers; the second keeps the memory bus busy.
_MOST_WORDS = 32
_USUAL_WORDS = 16
# Across slices, each element of a chunk has a state of its own.
_WIDEST_ACROSS = 4
# Memory moves in sectors, and fastest in whole lines.
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_STAGING_THREADS, _LARGEST_STAGING_TEAM = 128, 8
_ITEM_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


class Teams(NamedTuple):
    """The template `Teams` of teams.cuh, with the axes that it walks, in chunks."""

    reading: str
    threads: int
    size: int
    items: int
    width: int
    kept: Axes
    sliced: Axes

    @property
    def name(self) -> str:
        return template("Teams", *self[:5])

    @property
    def blocks(self) -> int:
        return ceil_div(self.kept.size, self.threads // self.size)

    @property
    def rounds(self) -> int:
        """How often a team must read its items to get through a slice."""
        return ceil_div(self.sliced.size, self.size * self.items)


def form_teams(kept: Axes, sliced: Axes, specs: Sequence[Spec], *, hold: bool) -> Teams:
    """Choose how to read `specs`, the first operands of both axes.

    With `hold`, teams grow until they hold a slice in one round, if any can.
    """
    itemsize = specs[0].dtype.itemsize
    words = ceil_div(itemsize, 4)  # of a widened value
    across = 0 < abs(kept.steps[0]) < abs(sliced.steps[0]) or sliced.size == 1
    inner, outer = (kept, sliced) if across else (sliced, kept)
    width = inner.widest_chunk(specs, [s for row in outer.strides[: len(specs)] for s in row])
    width = min(width, _WIDEST_ACROSS if across else _USUAL_WORDS // 2)
    most, usual = (share // words // width for share in (_MOST_WORDS, _USUAL_WORDS))
    if across:
        kept = kept.chunked(width)
        reading = "ACROSS"
        threads, size = _across(kept, sliced.size, width * itemsize, most if hold else usual, hold)
    else:
        staged = width * itemsize < FULL_ALIGNMENT and _are_rows(kept, sliced, specs)
        sliced = sliced.chunked(width)
        reading, threads, size = "STAGED", _STAGING_THREADS, _team_size(sliced.size, most)
        if not staged or size > _LARGEST_STAGING_TEAM:
            reading = "ALONG"
            threads, size = _along(sliced.size, width * itemsize, usual, hold)
    needed = min(ceil_div(sliced.size, size), most if hold or reading == "STAGED" else usual)
    items = next(count for count in _ITEM_COUNTS if count >= needed)
    return Teams(reading, threads, size, items, width, kept, sliced)


def _team_size(chunks: int, items: int) -> int:
    return power_of_two(ceil_div(chunks, items))


def _along(chunks: int, chunk_bytes: int, items: int, hold: bool) -> tuple[int, int]:
    """Return the sizes of a block and of a team, which reads at least two sectors at a time."""
    least = min(power_of_two(chunks + 1) // 2, 2 * _SECTOR_BYTES // chunk_bytes, _WARP)
    size = min(max(_team_size(chunks, items), least), _MOST_THREADS if hold else THREADS)
    return max(size, THREADS), size


def _across(kept: Axes, length: int, chunk_bytes: int, items: int, hold: bool) -> tuple[int, int]:
    """Return the sizes of a block and of a team. A block's teams cover a line, or else a sector."""
    line, sector = (
        min(power_of_two(kept.shape[0]), nbytes // chunk_bytes, _WARP)
        for nbytes in (_LINE_BYTES, _SECTOR_BYTES)
    )
    if not hold:
        return THREADS, min(_team_size(length, items), THREADS // line)
    size = min(_team_size(length, items), _MOST_THREADS // sector)
    return min(max(size * line, THREADS), _MOST_THREADS), size


def _are_rows(kept: Axes, sliced: Axes, specs: Sequence[Spec]) -> bool:
    """Tell whether in each operand the slices lie one after another, from an aligned address."""
    return all(
        (kept.strides[k], sliced.strides[k], spec.alignment)
        == ((sliced.size,), (1,), FULL_ALIGNMENT)
        for k, spec in enumerate(specs)
    )
