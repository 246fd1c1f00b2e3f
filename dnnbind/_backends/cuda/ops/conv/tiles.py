"""The direct kernel's tile heuristics, from measurements on an H100.

Nothing here depends on an image's size, so a tile's compiled kernel serves all sizes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dnnbind._backends.cuda.jit.launch import ceil_div, even_share
from dnnbind._backends.cuda.ops.conv.correlation import Correlation, Line
from dnnbind._core.dtypes import FLOAT64
from dnnbind._core.problems.conv import ConvProblem, ImageProblem

# What one pass may unroll, which bounds the time to compile; and its input rows and columns.
_MAX_MULTIPLY_ADDS, _MAX_MULTIPLY_ADDS_IN_A_LOOP, _MAX_LOADS = 1600, 1100, 180
_MAX_ROWS, _MAX_COLUMNS = 22, 31
# The register budgets for one column of inputs, and for the accumulators.
_MAX_INPUTS, _MAX_SUMS = 72, 64
# Above this stride or dilation, adjacent windows overlap too little to reuse inputs.
_MAX_STRIDE_FOR_REUSE, _DILATED_OUTPUTS = 4, 2
#: The vector width, in channels, where channels are contiguous.
VECTOR = 4
_SMALL_FILTER, _MEDIUM_FILTER = 9, 25
_SHAPES = ((8, 1), (4, 2), (8, 2), (4, 4), (8, 4), (4, 1), (2, 1))
_ROW_SHAPES = ((1, 2), (1, 4), (1, 8), (1, 1))
_MAX_TILES = 4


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

    def grid(self, work: Correlation) -> tuple[int, int]:
        """Return how many tiles cover a plane of the result, down and across."""
        return ceil_div(work.rows.outputs, self.rows), ceil_div(work.columns.outputs, self.columns)

    def taps_per_pass(self, work: Correlation) -> tuple[int, int]:
        """Return the rows and the columns of the filter that one pass takes."""
        per_tap = self.sums * self.inputs
        whole = per_tap * work.taps <= _MAX_MULTIPLY_ADDS
        taps = work.taps if whole else max(_MAX_MULTIPLY_ADDS_IN_A_LOOP // per_tap, 1)
        reads = min(_MAX_INPUTS // (self.groups * self.inputs), _MAX_ROWS)
        rows = _split_taps(work.rows, self.rows, reads, taps)
        reads = min(_MAX_LOADS // self.loads_per_column(work, rows), _MAX_COLUMNS)
        return rows, _split_taps(work.columns, self.columns, reads, max(taps // rows, 1))

    def loads_per_column(self, work: Correlation, rows: int) -> int:
        """Return the load instructions for a column of inputs, in a pass of so many rows."""
        channels = self.groups * self.inputs
        vectors = channels // math.gcd(channels, VECTOR if work.is_interleaved else 1)
        return vectors * work.rows.reads(self.rows, rows)


def tiles(work: Correlation) -> list[Tile]:
    """Return the usual tile, one that gives a small problem more threads, and others to time."""
    channels = _channels(work)
    usual = _clamped(Tile(*_shape(work, *channels), *channels), work)
    shapes = _smaller(usual), *(_ROW_SHAPES if work.is_one_row else _SHAPES)
    others = [_clamped(Tile(r, c, *channels), work) for r, c in shapes]
    most = _MAX_SUMS // 2 if work.problem.first.dtype == FLOAT64 else _MAX_SUMS
    others = [tile for tile in others if tile.sums <= most]
    if isinstance(work.problem, ImageProblem):  # other rows per pass would change a crop's bits
        others = [t for t in others if t.taps_per_pass(work)[0] == usual.taps_per_pass(work)[0]]
    return list(dict.fromkeys([usual, *others]))[:_MAX_TILES]


def is_wide(problem: ConvProblem) -> bool:
    """Tell whether neighbouring threads take neighbouring groups, instead of pixels."""
    many = problem.geometry.groups > 1 and problem.result.shape[1] > 2 * VECTOR
    return many and problem.first.channels_last


def _channels(work: Correlation) -> tuple[int, int, int]:
    """Return a tile's groups, outputs and inputs."""
    wide, small = is_wide(work.problem), work.taps <= _SMALL_FILTER
    in_vectors = work.is_interleaved and work.group_inputs % VECTOR == 0
    inputs = _divisor(work.group_inputs, VECTOR if in_vectors or work.taps <= _MEDIUM_FILTER else 1)
    outputs = _divisor(work.group_outputs, VECTOR if wide else 2 * VECTOR)
    # A large filter gains more from sharing inputs among columns than from several channels.
    large = work.taps > _MEDIUM_FILTER or work.columns.taps > _SMALL_FILTER
    whole = (inputs, outputs) == (work.group_inputs, work.group_outputs)
    if not (whole and work.is_interleaved) or (large and not wide):
        return 1, outputs, inputs
    # With a stride, a tile has few outputs, which leaves registers for a whole vector.
    room = VECTOR // 2 if wide and not small and work.columns.stride == 1 else VECTOR
    return _divisor(work.problem.geometry.groups, room // max(inputs, outputs)), outputs, inputs


def _shape(work: Correlation, groups: int, outputs: int, inputs: int) -> tuple[int, int]:
    """Return a tile's rows and columns.

    More columns reuse more inputs but coalesce worse, so they suit only narrow types.
    """
    channels, small = groups * outputs, work.taps <= _SMALL_FILTER
    size = max(work.problem.first.dtype.itemsize, work.problem.result.dtype.itemsize)
    if work.is_one_row:
        if work.is_interleaved:
            return 1, 4
        long = size < 4 and not small and work.columns.stride == work.phases == 1
        return (1, 2) if channels * inputs > 1 else (1, 8) if long else (1, 4)
    if size == 8 and channels > VECTOR:
        return 2, 1
    is_depthwise = is_wide(work.problem) and outputs == inputs == 1 and work.taps <= _MEDIUM_FILTER
    if is_depthwise and size < 8 and work.columns.stride == 2:
        return 2, 4
    if size == 8 or work.columns.stride > 1 or channels > VECTOR:
        return (8, 1) if channels == 1 else (4, 1)
    if is_wide(work.problem):
        if inputs > 1 and not small:  # the weights of two columns would not fit the registers
            return 8, 1
        return (4, 4) if channels < VECTOR or (size < 4 and inputs == 1) else (4, 2)
    if channels == 1:
        if work.is_interleaved and work.group_inputs > 1:
            return 8, 1
        return (8, 2) if small and size > 1 else (8, 4)
    columns = 4 // size
    return (8, columns) if columns * channels <= 6 else (4, columns)


def _smaller(tile: Tile) -> tuple[int, int]:
    if tile.rows == 1:
        return 1, ceil_div(tile.columns, 2)
    return (4, 1) if tile.rows * tile.columns > 5 else (2, 1)


def _clamped(tile: Tile, work: Correlation) -> Tile:
    def outputs(wanted: int, line: Line, reads: int) -> int:
        if line.dilation > _MAX_STRIDE_FOR_REUSE:  # more outputs would only mean more passes
            wanted = min(wanted, _DILATED_OUTPUTS)
        return 1 if line.stride > _MAX_STRIDE_FOR_REUSE else min(wanted, reads // line.stride)

    rows = outputs(tile.rows, work.rows, _MAX_ROWS)
    return tile._replace(rows=rows, columns=outputs(tile.columns, work.columns, _MAX_COLUMNS))


def _split_taps(line: Line, outputs: int, reads: int, limit: int) -> int:
    """Return the taps per pass, split evenly over the fewest passes that meet both limits."""
    fitting = (reads - 1 - (outputs - 1) * line.stride) // line.dilation + 1
    most = max(min(max(fitting, reads // outputs), limit), 1)
    return even_share(line.taps, most)


def _divisor(count: int, limit: int) -> int:
    return max(each for each in range(1, max(limit, 1) + 1) if count % each == 0)
