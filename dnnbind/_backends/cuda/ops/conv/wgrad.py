"""The candidates of the kernel for a filter's gradient, and their launches."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from dnnbind._backends.cuda.jit.indexing import divider, widest_vector
from dnnbind._backends.cuda.jit.launch import (
    KernelLaunch,
    ceil_div,
    even_share,
    power_of_two,
    round_up,
    template,
)
from dnnbind._backends.cuda.ops.conv.correlation import Correlation
from dnnbind._backends.cuda.ops.conv.pieces import store_gradient
from dnnbind._backends.cuda.ops.reduce import add_reduction
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import accumulator_dtype, is_half
from dnnbind._core.spec import packed_spec
from dnnbind.bindings.cuda._driver import DeviceProperties

_THREADS = 128
# A thread's registers for sums; and the loads of one tile, which bound the time to compile.
_MAX_SUM_BYTES, _MAX_LOADS = 256, 144
_FEW_SUMS, _MANY_SUMS = 16, 40
_MAX_ROW_TAPS, _MAX_COLUMN_TAPS = 8, 32
_MAX_LANES, _TOLERABLE_IDLE_LANES = 16, 1.15
# A block's reduction, and the launch that adds the partial gradients, in the time of a tile.
_ROUNDS_TO_STORE, _ROUNDS_TO_ADD_UP = 1.0, 2.5
_MAX_WAVES = 8


class Tile(NamedTuple):
    """A thread's share: rows and columns of `dy` at a time, for these taps of `width` pairs."""

    rows: int
    columns: int
    row_taps: int
    column_taps: int
    width: int
    #: The adjacent threads that take adjacent pairs.
    lanes: int

    @property
    def sums(self) -> int:
        return self.row_taps * self.column_taps * self.width

    @property
    def blocks_per_sm(self) -> int:
        """With many sums or values of `dy`, a thread needs more registers for loads in flight."""
        held = max(self.sums, self.rows * self.columns * self.width)
        return 4 if held <= _FEW_SUMS else 3 if held <= _MANY_SUMS else 2

    def loads(self, work: Correlation) -> int:
        """Return the load instructions for one tile of `dy`."""
        down = work.rows.reads(self.rows, self.row_taps)
        across = work.columns.reads(self.columns, self.column_taps)
        return down * across + self.rows * self.columns


@dataclass(frozen=True)
class WgradCandidate(Candidate):
    """The kernel with one shape of tile."""

    work: Correlation
    properties: DeviceProperties
    tile: Tile

    def __str__(self) -> str:
        tile = self.tile
        taps = f"{tile.row_taps}x{tile.column_taps}"
        return f"direct, tiles of {tile.rows}x{tile.columns} for {taps} taps"

    @property
    def family(self) -> str:
        return "wgrad"

    @property
    def block_grid(self) -> tuple[int, int, int, int]:
        """The blocks of one split: tiles of taps across and down, depth taps, and sets of pairs."""
        work, tile = self.work, self.tile
        return (
            ceil_div(work.columns.taps, tile.column_taps),
            ceil_div(work.rows.taps, tile.row_taps),
            work.depth.taps,
            ceil_div(_pairs(work), tile.lanes * tile.width),
        )

    @property
    def tile_grid(self) -> tuple[int, int, int, int]:
        """The tiles of `dy`: across and down a slice, the slices, and the images."""
        work, tile = self.work, self.tile
        return (
            ceil_div(work.columns.outputs, tile.columns),
            ceil_div(work.rows.outputs, tile.rows),
            work.depth.outputs,
            work.problem.y.shape[0],
        )

    @functools.cached_property
    def splits(self) -> int:
        """How many blocks share the tiles: the number with which the last one is done soonest."""
        blocks, most = math.prod(self.block_grid), self._rounds(1)
        filling = (self._resident * waves // blocks for waves in range(1, _MAX_WAVES + 1))
        counts = (ceil_div(most, self._rounds(min(max(n, 1), most))) for n in filling)
        return min((1, *counts), key=self.duration)

    @property
    def threads(self) -> int:
        return math.prod(self.block_grid) * self.splits * _THREADS

    def duration(self, splits: int) -> float:
        """Return the time until the last block is done, in the time that a tile takes a thread."""
        waves = ceil_div(math.prod(self.block_grid) * splits, self._resident)
        return waves * (self._rounds(splits) + _ROUNDS_TO_STORE) + (splits > 1) * _ROUNDS_TO_ADD_UP

    @property
    def _resident(self) -> int:
        return self.properties.multiprocessors * self.tile.blocks_per_sm

    def _rounds(self, splits: int) -> int:
        """Return the tiles that a thread takes."""
        return ceil_div(math.prod(self.tile_grid), splits * _THREADS // self.tile.lanes)

    def build(self, launches: LaunchList) -> Built:
        launches.engine, problem = str(self), self.work.problem
        x, dy, dw = operand_slices(*problem.operands.values())
        wide = accumulator_dtype(dw.spec.dtype)
        room = launches.policy.workspace_limit // (dw.spec.size * wide.itemsize) - problem.has_beta
        splits = max(min(self.splits, room), 1)
        if splits == 1 and not problem.has_beta:
            self._add_kernel(launches, x, dy, dw, 1, 0)
            return Built.of(launches, str(self))
        partials = launches.scratch(packed_spec((splits, *dw.spec.shape), wide, None))
        sums = partials.seen_as(packed_spec(dw.spec.shape, wide, None))
        self._add_kernel(launches, x, dy, sums, splits, dw.spec.size)
        if splits > 1:
            sums = launches.scratch(sums.spec) if problem.has_beta else dw
            total = sums.seen_as(sums.spec.broadcast((1, *dw.spec.shape)))
            add_reduction(launches, ("Sum", total.spec.dtype), partials, [total], (0,))
        if problem.has_beta:
            store_gradient(launches, problem, sums, dw)
        return Built.of(launches, f"{self}, in {splits} partial sums" if splits > 1 else str(self))

    def _add_kernel(
        self,
        launches: LaunchList,
        x: BufferSlice,
        dy: BufferSlice,
        dw: BufferSlice,
        splits: int,
        split_stride: int,
    ) -> None:
        work = Correlation.of(self.work.problem.writing_to([dw.spec]))
        tiles_per_split = self._rounds(splits) * _THREADS // self.tile.lanes
        fields = [_pairs(work), math.prod(self.tile_grid), tiles_per_split, split_stride]
        fields += work.rows.taps, work.columns.taps
        counts = *self.block_grid, *self.tile_grid[:3], work.group_inputs, work.group_outputs
        fields += (n for count in counts for n in (count, divider(count)))
        fields += (n for line in work.lines for n in line.extent)
        fields += work.depth.stride, work.depth.dilation
        for name, piece in (("x", x), ("y", dy), ("w", dw)):
            fields += work.strides_of(name, piece.spec)
        kernel = launches.compiler("ops/conv/wgrad.cu", self._name())
        launch = KernelLaunch(kernel, math.prod(self.block_grid) * splits, fields, _THREADS)
        launches.add(launch, x, dy, dw._replace(offset=dw.offset + work.w_start_bytes))

    def _name(self) -> str:
        work, tile = self.work, self.tile
        return template(
            "wgrad",
            work.problem.x.dtype,
            work.index_type,
            work.rows.span(tile.rows, tile.row_taps),
            work.columns.span(tile.columns, tile.column_taps),
            tile.width,
            tile.lanes,
            _THREADS,
            tile.blocks_per_sm,
        )


def candidates(work: Correlation, properties: DeviceProperties) -> list[WgradCandidate]:
    """Return the kernel's candidates, the most promising first."""
    if work.is_one_row:
        shapes = [(1, 8), (1, 4)]
    elif work.is_interleaved:  # small filters on half data gain more from occupancy than from reuse
        light = work.taps <= _FEW_SUMS and is_half(work.problem.x.dtype)
        shapes = [(4, 2), (4, 4)] if light else [(4, 4), (4, 2)]
    else:
        shapes = [(8, 2), (4, 2)]
    tiles = (_tile(work, rows, columns, _width(work)) for rows, columns in shapes)
    return [WgradCandidate(work, properties, tile) for tile in dict.fromkeys(tiles)]


def _tile(work: Correlation, rows: int, columns: int, width: int) -> Tile:
    """Return the tile with the most taps that fit the registers, and at most these outputs."""
    sums = _max_sums(work) // width
    row_taps = _even_part(work.rows.taps, _MAX_ROW_TAPS)
    column_taps = _even_part(work.columns.taps, min(sums // row_taps, _MAX_COLUMN_TAPS))
    tile = Tile(rows, columns, row_taps, column_taps, width, _lanes(work, width))
    while tile.loads(work) > _MAX_LOADS:
        longer = "rows" if tile.rows > tile.columns else "columns"
        tile = tile._replace(**{longer: getattr(tile, longer) // 2})
    return tile


def _pairs(work: Correlation) -> int:
    return math.prod(work.problem.w.shape[:2])


def _max_sums(work: Correlation) -> int:
    return _MAX_SUM_BYTES // accumulator_dtype(work.problem.x.dtype).itemsize


def _width(work: Correlation) -> int:
    """Return how many pairs a thread takes: the widest vector that leaves room for all the taps."""
    x, dy = work.problem.x, work.problem.y
    if work.group_inputs * work.group_outputs > 1:
        return 1
    widths = (4, 2, 1) if x.dtype.itemsize < 8 else (2, 1)
    widest = next((width for width in widths if width * work.taps <= _max_sums(work)), 2)
    return math.gcd(widest, widest_vector(x, 1), widest_vector(dy, 1))


def _lanes(work: Correlation, width: int) -> int:
    """Return the most lanes that leave few idle in the last set, if channels are contiguous."""
    vectors = _pairs(work) // width if work.problem.y.channels_last or work.is_interleaved else 1
    lanes = min(power_of_two(vectors), _MAX_LANES)
    wasteful = round_up(vectors, lanes) > _TOLERABLE_IDLE_LANES * vectors
    return lanes // 2 if wasteful and lanes == _MAX_LANES else lanes


def _even_part(taps: int, most: int) -> int:
    return even_share(taps, most)
