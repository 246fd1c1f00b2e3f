"""One launch of separable.cu: which passes it can take, and with what tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnnbind._backends.cuda.jit.compile import at_best_occupancy
from dnnbind._backends.cuda.jit.launch import (
    WARP,
    KernelLaunch,
    ceil_div,
    float_fields,
    template,
)
from dnnbind._backends.cuda.ops.filter.tiling import (
    SHARED_BYTES,
    AxisFilter,
    Layout,
    Line,
    ThreadShape,
    Tiling,
    arrange,
    channel_axes,
    column_axis,
)
from dnnbind._backends.cuda.ops.filter.work import Work
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList
from dnnbind._core.spec import Spec

#: The most weights that a launch's parameters hold.
TAPS_PER_LAUNCH = 256
# A filter up to this long is unrolled whole, and a longer one in chunks. A branch for each tap
# keeps all inputs in registers, so skipping zeros halves that.
_UNROLLED_TAPS, _CHUNK = 48, 16
# The rows are filtered for the halo columns too, which must not cost more than a second launch.
_MAX_HALO = 128
# The unfinished sums of an output along the depth, which take registers. With more, a second launch
# is faster.
_MAX_UNFINISHED = 8
_MAX_ADDENDS = 3
_COLUMNS, _DEPTH_COLUMNS, _STORING_THREADS = 256, 64, 256
_RESIDENT_THREADS = 1024


class Fused(NamedTuple):
    """The passes of one launch, in the order in which they are applied."""

    rows: AxisFilter | None = None
    columns: AxisFilter | None = None
    depth: AxisFilter | None = None

    @property
    def addends(self) -> int:
        return max((len(each.weights) for each in self if each), default=1) or 1

    @property
    def unfinished(self) -> int:
        """The sums that each output keeps from plane to plane."""
        return self.addends * (self.depth.window.taps - 1) if self.depth else 0


def fuse(passes: Sequence[AxisFilter], x: Spec, work: Work) -> list[Fused]:
    """Share some passes among launches, keeping their order."""
    launches: list[Fused] = []
    for each in passes:
        if launches and (longer := _extended(launches[-1], each, x, work)):
            launches[-1] = longer
        else:
            is_columns = each.window.axis == column_axis(x)
            launches.append(Fused(columns=each) if is_columns else Fused(rows=each))
    return launches or [Fused()]


def takes_at_once(fused: Fused, work: Work) -> bool:
    """Tell whether a launch has room for its several addends."""
    is_short = all(each.window.taps <= _UNROLLED_TAPS for each in fused if each)
    taps = fused.addends * sum(each.window.taps for each in fused if each)
    return (
        is_short and taps <= TAPS_PER_LAUNCH and fused.addends <= _MAX_ADDENDS and not work.is_small
    )


def _extended(fused: Fused, next_pass: AxisFilter, x: Spec, work: Work) -> Fused | None:
    axis, taps, inner = next_pass.window.axis, next_pass.window.taps, channel_axes(x)
    used = [each.window for each in fused if each]
    if fused.depth or any(w.taps > TAPS_PER_LAUNCH // 2 or w.axis in inner for w in used):
        return None
    if axis == column_axis(x):
        halo = (taps - 1) * math.prod(x.shape[each] for each in inner)
        return fused._replace(columns=next_pass) if halo < _MAX_HALO else None
    longer = fused._replace(depth=next_pass)
    if work.is_small or axis in inner or longer.unfinished > _MAX_UNFINISHED:
        return None
    layout = arrange([x] * 3, fused.columns, fused.rows, [next_pass], merges_channels=True)
    is_short = all(w.taps <= _UNROLLED_TAPS for w in used)
    return longer if is_short and layout.columns.size >= WARP and layout.rows.size > 1 else None


def add_launch(
    launches: LaunchList,
    fused: Fused,
    work: Work,
    x: BufferSlice,
    y: BufferSlice,
    partial: BufferSlice | None,
) -> None:
    """Append ``y = fused(x) + partial``."""
    specs, depth = (x.spec, y.spec, (partial or y).spec), [fused.depth] if fused.depth else []
    layout = arrange(specs, fused.columns, fused.rows, depth, merges_channels=not work.is_small)
    full = _full_tile(layout, work, fused.addends)
    most_threads = full.threads(2 * _STORING_THREADS)

    lines = layout.rows, layout.columns, layout.outer[0]
    room = TAPS_PER_LAUNCH // (2 if fused.rows and fused.columns else 1)
    taps = [_taps(line, work, room) for line in lines]
    weights = [np.zeros((fused.addends, max(each[-1], 1)), work.real) for each in taps]
    for table, each in zip(weights, fused, strict=True):
        if each and each.weights:
            table[:, : each.window.taps] = each.weights
    name = functools.partial(
        template,
        "separable",
        layout.types(work.real, always_fills=work.is_small),
        full.shape_type,
        layout.geometry,
        template("Weights", work.real, fused.addends, *(template("Taps", *t) for t in taps)),
        "FACTORS" if work.is_factored else "OPERAND" if work.memory else "PARAMETERS",
        work.memory.spec.dtype if work.memory else work.real,
        work.skips_zeros,
        most_threads,
    )
    kernel, resident = at_best_occupancy(
        lambda blocks: launches.compiler("ops/filter/separable.cu", name(blocks)),
        _RESIDENT_THREADS // most_threads,
    )
    tiling = _with_depth(full.fitted(), resident * launches.gpu.properties.multiprocessors)
    fields = [partial is not None, *float_fields([work.value]), *tiling.fields]
    launch = KernelLaunch(
        kernel,
        tiling.blocks,
        fields + float_fields(np.concatenate(weights, None)),
        tiling.threads(most_threads),
        shared_bytes=tiling.shared_bytes,
    )
    launches.add(launch, x, work.memory or x, partial or y, y)


def _taps(line: Line, work: Work, room: int) -> tuple[int, int, int]:
    """Return the arguments of `Taps` in tile.cuh."""
    if not line.filter:
        return 0, 0, 0
    if work.is_small:
        return 1, 0, room
    if line.taps > (_UNROLLED_TAPS // 2 if work.skips_zeros else _UNROLLED_TAPS):
        return _CHUNK, line.taps % _CHUNK, room
    return 0, line.taps, line.taps


def _full_tile(layout: Layout, work: Work, addends: int) -> Tiling:
    """Return the tile for an array that is large enough. Only this shapes the compiled kernel."""
    width = 1 if work.is_small else 16 // work.real.itemsize
    taps = layout.rows.taps, layout.columns.taps

    def tiling(height: int, columns: int) -> Tiling:
        shape = ThreadShape(height, 1, width, height // width)
        rows = height * (_STORING_THREADS // columns)
        return Tiling(layout, shape, work.real, rows, columns, *taps, planes=addends)

    if layout.rows.size == 1 and not layout.rows.filter:
        shape, columns = ThreadShape(1, width, width, 1), _STORING_THREADS * width
        return Tiling(layout, shape, work.real, 1, columns, *taps, planes=addends)
    if work.is_small:
        return tiling(4, _COLUMNS)
    if layout.outer[0].filter:
        options = [tiling(h * width, _DEPTH_COLUMNS) for h in (2, 1)]
    else:
        heights = (h * width for h in (4, 2, 1) if h == 1 or h * width < 2 * layout.rows.size)
        options = [tiling(height, _COLUMNS) for height in heights]
    return next((each for each in options if each.shared_bytes <= SHARED_BYTES), options[-1])


def _with_depth(tiling: Tiling, resident_blocks: int) -> Tiling:
    """Cut the depth into as many parts as run at once, since each reads its halo again."""
    depth = tiling.layout.outer[0]
    others = tiling.blocks // depth.size
    parts = max(resident_blocks // others, 1)
    return tiling._replace(depth=max(ceil_div(depth.size, parts), depth.taps - 1))
