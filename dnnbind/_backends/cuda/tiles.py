"""How the direct kernel shares its work among threads, from measurements on an H100.

Nothing here depends on an image's size, so one compiled kernel serves all sizes.
"""

from __future__ import annotations

from typing import NamedTuple

from dnnbind._backends.cuda.correlations import Correlation, Line
from dnnbind._backends.cuda.launch import ceil_div

# What one pass may unroll, and the cells that it may read down a column and along a row.
_MOST_PRODUCTS = 2400
_MOST_ROWS, _MOST_COLUMNS = 22, 31
# The registers for a column's inputs, and for the sums.
_MOST_INPUTS, _MOST_SUMS = 72, 64
# Past this stride or dilation, neighbouring windows share too little.
_FARTHEST = 4
_VECTOR = 4
_SMALL_FILTER, _MEDIUM_FILTER = 9, 25
_SHAPES = ((8, 1), (4, 2), (8, 2), (4, 4), (8, 4), (4, 1), (2, 1))
_ROW_SHAPES = ((1, 2), (1, 4), (1, 8), (1, 1))
_MOST_TILES = 4


class Tile(NamedTuple):
    """A thread's outputs: rows and columns, for `outputs` channels of each of `groups` groups."""

    rows: int
    columns: int
    groups: int
    outputs: int
    #: The channels of a group that one pass reads.
    inputs: int

    @property
    def sums(self) -> int:
        return self.rows * self.columns * self.groups * self.outputs

    def taps_per_pass(self, work: Correlation) -> tuple[int, int]:
        """Return the rows and the columns of the filter that one pass takes."""
        taps = max(_MOST_PRODUCTS // (self.sums * self.inputs), 1)
        reads = min(_MOST_INPUTS // (self.groups * self.inputs), _MOST_ROWS)
        rows = _even_share(work.rows, self.rows, reads, taps)
        return rows, _even_share(work.columns, self.columns, _MOST_COLUMNS, max(taps // rows, 1))


def tiles(work: Correlation) -> list[Tile]:
    """Return the tile that is usually fastest, then others that are worth timing."""
    usual = _usual(work)
    shapes = _ROW_SHAPES if work.is_one_row else _SHAPES
    others = (_within_reach(usual._replace(rows=r, columns=c), work) for r, c in shapes)
    most = _MOST_SUMS * 4 // max(work.problem.first.dtype.itemsize, 4)
    fitting = (tile for tile in others if tile.sums <= most)
    return list(dict.fromkeys([_within_reach(usual, work), *fitting]))[:_MOST_TILES]


def _usual(work: Correlation) -> Tile:
    x, y, all_groups = work.problem.first, work.problem.result, work.problem.geometry.groups
    taps, size = work.rows.taps * work.columns.taps, max(x.dtype.itemsize, y.dtype.itemsize)
    interleaved = x.channels_last and x.shape[1] > 1
    # With many channels, neighbouring threads take neighbouring channels instead of pixels.
    wide = interleaved and all_groups > 1 and y.shape[1] > 2 * _VECTOR
    in_vectors = interleaved and work.group_inputs % _VECTOR == 0
    inputs = _divisor(work.group_inputs, _VECTOR if in_vectors or taps <= _MEDIUM_FILTER else 1)
    outputs = _divisor(work.group_outputs, _VECTOR if wide else 2 * _VECTOR)
    room = _VECTOR if interleaved else 1
    if wide and taps > _SMALL_FILTER:
        room = 2
    elif taps > _MEDIUM_FILTER or work.columns.taps > _SMALL_FILTER:
        room = 1
    whole = (inputs, outputs) == (work.group_inputs, work.group_outputs)
    groups = _divisor(all_groups, room // max(inputs, outputs)) if whole else 1

    channels = groups * outputs
    if work.is_one_row:
        shape = 1, 4 if interleaved else 8 if channels * inputs == 1 else 2
    elif size == 8:
        shape = 8 if channels == 1 else 4 if channels <= _VECTOR else 2, 1
    elif work.columns.stride > 1 or channels > _VECTOR:
        shape = 8 if channels == 1 else 4, 1
    elif wide and inputs > 1 and taps > _SMALL_FILTER:  # two columns' weights would not fit
        shape = 8, 1
    elif wide:
        shape = 4, 4 if channels < _VECTOR or (size < 4 and inputs == 1) else 2
    elif channels == 1 and not (interleaved and work.group_inputs > 1):
        shape = 8, 4 if size == 1 or taps > _SMALL_FILTER else 2
    else:  # a row of the tile is a few words
        columns = 1 if channels == 1 else 4 // size
        shape = 8 if columns * channels <= 6 else 4, columns
    return Tile(*shape, groups, outputs, inputs)


def _within_reach(tile: Tile, work: Correlation) -> Tile:
    def outputs(wanted: int, line: Line, reads: int) -> int:
        return 1 if line.stride > _FARTHEST else min(wanted, reads // line.stride)

    rows = outputs(tile.rows, work.rows, _MOST_ROWS)
    return tile._replace(rows=rows, columns=outputs(tile.columns, work.columns, _MOST_COLUMNS))


def _even_share(line: Line, outputs: int, reads: int, limit: int) -> int:
    """Return the taps of a line for each of the fewest passes that keep within both limits."""
    fitting = (reads - 1 - (outputs - 1) * line.stride) // line.dilation + 1
    most = max(min(fitting, limit), 1) if line.dilation <= _FARTHEST else 1
    return ceil_div(line.taps, ceil_div(line.taps, most))


def _divisor(count: int, limit: int) -> int:
    return max(each for each in range(1, max(limit, 1) + 1) if count % each == 0)
