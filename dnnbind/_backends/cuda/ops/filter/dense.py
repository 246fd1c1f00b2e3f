"""The launch of dense.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dnnbind._backends.cuda.jit.launch import (
    KernelLaunch,
    ceil_div,
    even_share,
    float_fields,
    template,
)
from dnnbind._backends.cuda.ops.filter.tiling import (
    SHARED_BYTES,
    AxisFilter,
    ThreadShape,
    Tiling,
    arrange,
    channel_axes,
    column_axis,
)
from dnnbind._backends.cuda.ops.filter.work import Work
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList

# The threads that store, and the most in a block: further ones only stage the halo.
_THREADS, _MOST_THREADS = 256, 352
_VECTORS, _ROWS_PER_THREAD = 32, 4
# The most of a window that a block takes at once: rows, columns, and those columns' halo.
_ROW_TAPS, _COLUMN_TAPS, _PIECE_HALO = 16, 16, 40
# A small problem's one kernel.
_SMALL_HEIGHT, _SMALL_COLUMN_TAPS = 4, 4


def add_launch(
    launches: LaunchList, filters: Sequence[AxisFilter], work: Work, x: BufferSlice, y: BufferSlice
) -> None:
    """Append the correlation with a window of two axes or more, which `filters` describes."""
    assert work.memory
    by_axis, inner = {each.window.axis: each for each in filters}, channel_axes(x.spec)
    columns = by_axis.pop(column_axis(x.spec), None)
    inward = *(axis for axis in reversed(x.spec.order) if axis not in inner), *inner
    rows, *outer = (by_axis[axis] for axis in inward if axis in by_axis)
    layout = arrange((x.spec, y.spec, y.spec), columns, rows, outer, not work.is_small)

    width, tile_rows = 16 // work.real.itemsize, _THREADS // _VECTORS * _ROWS_PER_THREAD
    row_taps = even_share(layout.rows.taps, _ROW_TAPS)
    column_taps, height = _SMALL_COLUMN_TAPS, _SMALL_HEIGHT
    if not work.is_small:
        most = min(_COLUMN_TAPS, _PIECE_HALO // layout.channels + 1)
        column_taps = even_share(layout.columns.taps, most)
        height = 4 * ceil_div(tile_rows + row_taps - 1, 8)
    shape = ThreadShape(height, 1, width, _ROWS_PER_THREAD)
    tiling = Tiling(
        layout, shape, work.real, tile_rows, _VECTORS * width, 1, column_taps, row_taps - 1
    ).fitted()
    assert tiling.shared_bytes <= SHARED_BYTES
    name = template(
        "dense",
        layout.types(work.real, always_fills=work.is_small),
        tiling.shape_type,
        layout.geometry,
        work.memory.spec.dtype,
        _ROW_TAPS,
        column_taps,
        _MOST_THREADS,
    )
    planes = math.prod(line.taps for line in layout.outer)
    launch = KernelLaunch(
        launches.compiler("ops/filter/dense.cu", name),
        tiling.blocks,
        [*float_fields([work.value]), planes, row_taps, *tiling.fields],
        tiling.threads(_MOST_THREADS),
        shared_bytes=tiling.shared_bytes,
    )
    launches.add(launch, x, work.memory, y)
