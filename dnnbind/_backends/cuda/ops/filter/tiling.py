"""How a filter's axes become the rows, columns and other axes of tile.cuh, and the tile's size."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from dnnbind._backends.cuda.jit.indexing import Axes, divider
from dnnbind._backends.cuda.jit.launch import (
    MAX_BORDERED_FOR_INT32,
    WARP,
    ceil_div,
    even_share,
    index_type,
    round_up,
    template,
)
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import DType
from dnnbind._core.problems.filter import BORDERS, Window
from dnnbind._core.spec import Spec

#: Up to this many innermost elements are a pixel's channels: too few for a tile's columns.
_PIXEL_CHANNELS = 8
#: What every card gives a block, less the room for weights.
SHARED_BYTES = 44 << 10
# A tile's rows begin on a sector of the result.
_COLUMN_STEP = 8


class AxisFilter(NamedTuple):
    """A window with its weights: a tuple for each addend, or else their place in memory."""

    window: Window
    weights: tuple[tuple[float, ...], ...] = ()
    first: int = 0
    stride: int = 0
    #: Where factor.cu leaves the value beyond a constant border.
    fill: int = 0


_NO_FILTER = AxisFilter(Window(-1, 1, 0, "replicate"))


class Line(NamedTuple):
    """An axis of the kernel. `strides` are those of x, y and the partial sums."""

    size: int = 1
    strides: Shape = (0, 0, 0)
    filter: AxisFilter | None = None

    @property
    def taps(self) -> int:
        return self.filter.window.taps if self.filter else 1

    def fields(self, tile: int) -> Shape:
        """Return the fields of the struct `Line`."""
        (_, taps, anchor, border), _, *place = self.filter or _NO_FILTER
        tiles, window = ceil_div(self.size, tile), (taps, anchor, BORDERS.index(border))
        return self.size, *self.strides, *window, *place, tile, tiles, divider(tiles)


class Layout(NamedTuple):
    """The axes of x, y and the partial sums, which `specs` describes."""

    specs: Sequence[Spec]
    columns: Line
    rows: Line
    outer: tuple[Line, ...]
    batch: Axes
    #: The channels that the columns include, and those that `batch` begins with instead.
    channels: int
    interleaved: int

    @property
    def lines(self) -> tuple[Line, ...]:
        return self.columns, self.rows, *self.outer

    @property
    def index_type(self) -> str:
        fits = max(line.size + line.taps for line in self.lines) < MAX_BORDERED_FOR_INT32
        return index_type(*self.specs) if fits else "int64"

    def types(self, real: DType, always_fills: bool) -> str:
        """Return the `Types` of tile.cuh."""
        x, y, _ = self.specs
        borders = (line.filter.window.border for line in self.lines if line.filter)
        fills = always_fills or "constant" in borders
        return template("Types", self.index_type, x.dtype, real, y.dtype, fills)

    @property
    def geometry(self) -> str:
        return template("Geometry", len(self.outer), self.batch.rank)


def column_axis(x: Spec) -> int:
    """Return the axis that can be filtered as a tile's columns: the innermost, but for channels."""
    inward, channels = [axis for axis in reversed(x.order) if x.shape[axis] > 1], 1
    for axis in inward:
        if x.shape[axis] > _PIXEL_CHANNELS >= channels:
            return axis
        channels *= x.shape[axis]
    return inward[0] if inward else x.order[-1]


def channel_axes(x: Spec) -> Shape:
    """Return the axes inside `column_axis`."""
    return x.order[x.order.index(column_axis(x)) + 1 :]


def arrange(
    specs: Sequence[Spec],
    columns: AxisFilter | None,
    rows: AxisFilter | None,
    outer: Sequence[AxisFilter],
    merges_channels: bool,
) -> Layout:
    """Return the layout in which the unfiltered axes make up what is missing, and the batch."""
    x, filters = specs[0], [each for each in (columns, rows, *outer) if each]
    free = set(range(len(x.shape))) - {each.window.axis for each in filters}

    def line_of(each: AxisFilter) -> Line:
        axis = each.window.axis
        return Line(x.shape[axis], tuple(spec.strides[axis] for spec in specs), each)

    inner, channels, interleaved = set(channel_axes(x)), 1, 1
    if columns:
        across, pixels = line_of(columns), _lines(specs, inner | {columns.window.axis})
        if merges_channels and inner <= free and len(pixels) == 1:
            channels, free = pixels[0].size // across.size, free - inner
            across = pixels[0]._replace(filter=columns)
        else:
            interleaved = math.prod(x.shape[axis] for axis in inner & free)
    rest = _lines(specs, free)
    if not columns:
        if len(rest) > 1 and rest[0].size <= _PIXEL_CHANNELS < rest[1].size:
            interleaved = rest[0].size
        across = rest.pop(interleaved > 1) if rest else Line()
    long = (i for i, line in enumerate(rest) if line.size > _PIXEL_CHANNELS)
    if rows:
        down = line_of(rows)
    else:
        down = Line() if (found := next(long, None)) is None else rest.pop(found)
    rest += [Line()] * (1 - len(rest))
    batch = Axes(tuple(n.size for n in rest), tuple(zip(*(n.strides for n in rest), strict=True)))
    others = tuple(map(line_of, outer)) or (Line(),)
    return Layout(specs, across, down, others, batch, channels, math.gcd(interleaved, batch.size))


def _lines(specs: Sequence[Spec], only: Container[int]) -> list[Line]:
    """Collapse some axes as far as possible, innermost first."""
    axes = Axes.of(specs, only)
    lines = map(Line, axes.shape, zip(*axes.strides, strict=True))
    return [line for line in lines if line.size > 1]


class ThreadShape(NamedTuple):
    """As `Shape` in tile.cuh."""

    height: int
    lanes: int
    width: int
    rows: int


class Tiling(NamedTuple):
    """A block's tile. The extra rows are staged below it, and the taps are those of one step."""

    layout: Layout
    shape: ThreadShape
    real: DType
    rows: int
    columns: int
    row_taps: int
    column_taps: int
    extra_rows: int = 0
    #: The planes that are staged at once, and those that a block walks through.
    planes: int = 1
    depth: int = 1

    def fitted(self) -> Tiling:
        """Share the columns evenly among the tiles, and give a narrower tile more rows."""
        across, down = self.layout.columns.size, self.layout.rows.size
        columns = round_up(even_share(across, self.columns), _COLUMN_STEP)
        step = self.shape.rows if self.extra_rows else self.shape.height
        rows = min(self.rows * self.columns // columns // step * step, round_up(down, step))
        tiling = self._replace(columns=columns, rows=rows)
        while tiling.rows > step and tiling.shared_bytes > SHARED_BYTES:
            tiling = tiling._replace(rows=tiling.rows - step)
        return tiling

    @property
    def staged_columns(self) -> int:
        return self.columns + (self.column_taps - 1) * self.layout.channels

    @property
    def staged_rows(self) -> int:
        return round_up(self.rows + self.extra_rows, self.shape.height)

    @property
    def mapped_rows(self) -> int:
        return round_up(self.staged_rows + self.row_taps - 1, 4)

    @property
    def pitch(self) -> int:
        return round_up(self.staged_columns, 4)

    @property
    def shared_bytes(self) -> int:
        offsets = self.mapped_rows * np.dtype(self.layout.index_type).itemsize
        return offsets + self.planes * self.staged_rows * self.pitch * self.real.itemsize

    @property
    def storing_threads(self) -> int:
        return self.rows // self.shape.rows * self.columns // self.shape.width

    def threads(self, most: int) -> int:
        """Return enough threads to stage the tile at once, if `most` allows that."""
        items = self.staged_rows // self.shape.height * self.staged_columns
        staging = min(ceil_div(items, self.shape.lanes), most)
        return round_up(max(staging, self.storing_threads), WARP)

    @property
    def _tiles(self) -> list[tuple[Line, int]]:
        sizes = self.columns, self.rows, *[self.depth] * len(self.layout.outer)
        return list(zip(self.layout.lines, sizes, strict=True))

    @property
    def blocks(self) -> int:
        return self.layout.batch.size * math.prod(ceil_div(n.size, t) for n, t in self._tiles)

    @property
    def shape_type(self) -> str:
        return template("Shape", *self.shape, self.layout.channels)

    @property
    def fields(self) -> list[int]:
        """The fields of the struct `Geometry`."""
        fields = [field for line, tile in self._tiles for field in line.fields(tile)]
        for size in self.layout.interleaved, self.staged_columns, self.columns // self.shape.width:
            fields += size, divider(size)
        return [*fields, self.staged_rows, self.mapped_rows, self.pitch, *self.layout.batch.fields]
