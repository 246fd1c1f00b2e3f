"""From a filter's passes to launches, with temporaries between those that cannot be fused."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from dnnbind._backends.cuda.jit.launch import KernelLaunch, float_fields, template
from dnnbind._backends.cuda.ops.filter import dense
from dnnbind._backends.cuda.ops.filter.separable import (
    TAPS_PER_LAUNCH,
    Fused,
    add_launch,
    fuse,
    takes_at_once,
)
from dnnbind._backends.cuda.ops.filter.tiling import AxisFilter, channel_axes, column_axis
from dnnbind._backends.cuda.ops.filter.work import Work, is_small
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import accumulator_dtype
from dnnbind._core.problems.conv import ImageProblem
from dnnbind._core.problems.filter import (
    ENTRY_ROUNDINGS,
    MEAN_ROUNDINGS,
    CorrelationProblem,
    Pass,
    SeparableProblem,
    Window,
    sum_dtype,
)
from dnnbind._core.spec import Spec, packed_spec

# factor.cu's verdict and two fills precede the factors.
_FACTORS_HEAD = 3


def separable(launches: LaunchList, problem: SeparableProblem) -> None:
    """Take all addends in one launch if they fit, and else one after another."""
    x, y = _with_an_axis(*operand_slices(problem.x, problem.result))
    taps = sum(each.window.taps for passes in problem.addends for each in passes)
    work = Work(sum_dtype(x.spec, y.spec), problem.value, is_small(x.spec, taps))

    def fused(filters: list[AxisFilter]) -> list[Fused]:
        return fuse(filters if work.value else _in_tile_order(filters, x.spec), x.spec, work)

    if len(problem.addends) > 1 and (filters := _side_by_side(problem.addends)):
        first, *others = fused(filters)
        if not others and takes_at_once(first, work):
            is_padded = any(len(passes) < len(filters) for passes in problem.addends)
            add_launch(launches, first, work._replace(skips_zeros=is_padded), x, y, None)
            return
    addends = [[AxisFilter(w, (weights,)) for w, weights in passes] for passes in problem.addends]
    _add_up(launches, list(map(fused, addends)), work, x, y)


def correlation(launches: LaunchList, problem: CorrelationProblem) -> None:
    """Filter with the separable kernel if the weights lie along one axis."""
    x, w, y = _with_an_axis(*operand_slices(problem.x, problem.w, problem.result))
    filters = [
        AxisFilter(window, (), (window.taps - 1) * stride, -stride)
        if problem.flip
        else AxisFilter(window, (), 0, stride)
        for window, stride in zip(problem.windows, problem.w.strides, strict=True)
        if window.taps > 1
    ] or [AxisFilter(Window(column_axis(x.spec), 1, 0, "replicate"))]
    small = is_small(x.spec, w.spec.size)
    work = Work(sum_dtype(x.spec, y.spec), problem.value, small, skips_zeros=True, memory=w)
    if len(filters) > 1:
        dense.add_launch(launches, filters, work, x, y)
    else:
        _add_up(launches, [fuse(filters, x.spec, work)], work, x, y)


def if_separable(launches: LaunchList, problem: ImageProblem) -> BufferSlice:
    """Append the factoring of an image's kernel, and two passes that run only if it succeeds.

    Returns the factors, whose first value then is not 0.
    """
    x, w, y = operand_slices(problem.x, problem.w, problem.y)
    first, second = sorted(problem.windows, key=lambda window: x.spec.order.index(window.axis))
    real, taps = accumulator_dtype(x.spec.dtype), first.taps + second.taps
    factors = launches.scratch(packed_spec((_FACTORS_HEAD + taps,), real, x.spec.device))
    kernel = launches.compiler("ops/filter/factor.cu", template("factor", w.spec.dtype, real))
    sizes = first.taps, second.taps, w.spec.strides[first.axis], w.spec.strides[second.axis]
    fields = *float_fields([problem.value]), *sizes, ENTRY_ROUNDINGS, MEAN_ROUNDINGS
    launches.add(KernelLaunch(kernel, 1, fields), w, factors)

    column = AxisFilter(first, (), _FACTORS_HEAD, 1, fill=1)
    row = AxisFilter(second, (), _FACTORS_HEAD + first.taps, 1, fill=2)
    work = Work(real, problem.value, is_small(x.spec, taps), memory=factors, is_factored=True)
    _add_up(launches, [fuse([column, row], x.spec, work)], work, x, y)
    return factors


def _with_an_axis(*slices: BufferSlice) -> list[BufferSlice]:
    return [s if s.spec.shape else s.seen_as(s.spec.restrided((1,), (1,))) for s in slices]


def _in_tile_order(filters: list[AxisFilter], x: Spec) -> list[AxisFilter]:
    """Return the order that fuses best: the rows, the columns, then outwards; channels last."""
    inner = channel_axes(x)

    def place(each: AxisFilter) -> tuple[bool, int]:
        axis = each.window.axis
        return axis in inner or x.shape[axis] == 1, -x.order.index(axis)

    ordered = sorted(filters, key=place)
    if len(ordered) > 1 and ordered[0].window.axis == column_axis(x) and not place(ordered[1])[0]:
        ordered[:2] = ordered[1], ordered[0]
    return ordered


def _side_by_side(addends: Sequence[Sequence[Pass]]) -> list[AxisFilter] | None:
    """Return a filter for each axis with every addend's weights, unless their windows differ.

    An addend that leaves an axis alone gets a 1 between zeros there.
    """
    windows = dict.fromkeys(each.window for passes in addends for each in passes)
    if len({window.axis for window in windows}) < len(windows):
        return None
    filters = []
    for window in windows:
        identity = tuple(float(tap == window.anchor) for tap in range(window.taps))
        weights = tuple(dict(passes).get(window, identity) for passes in addends)
        filters.append(AxisFilter(window, weights))
    return filters


def _add_up(
    launches: LaunchList, addends: list[list[Fused]], work: Work, x: BufferSlice, y: BufferSlice
) -> None:
    """Append each addend's launches. The last of each adds to the sum of those before."""

    @functools.cache
    def temporary(name: object) -> BufferSlice:
        return launches.scratch(x.spec.packed(x.spec.device, work.real))

    total = None
    for index, addend in enumerate(addends):
        source = x
        for step, fused in enumerate(addend):
            is_last, pieces = step == len(addend) - 1, list(_pieces(fused))
            partial = total if is_last else None
            for piece in pieces:
                is_final = is_last and index == len(addends) - 1 and piece is pieces[-1]
                if is_final or (is_last and y.spec.dtype == work.real):
                    target = y
                else:
                    target = temporary("total" if is_last else step % 2)
                add_launch(launches, piece, work, source, target, partial)
                partial = target
            source = target
        total = source


def _pieces(fused: Fused) -> Iterator[Fused]:
    """Split a pass that has more weights than a launch holds into some whose sum it is."""
    whole = fused.rows or fused.columns
    if not whole or whole.window.taps <= TAPS_PER_LAUNCH:
        yield fused
        return
    window = whole.window
    for start in range(0, window.taps, TAPS_PER_LAUNCH):
        taps = min(TAPS_PER_LAUNCH, window.taps - start)
        piece = whole._replace(
            window=window._replace(taps=taps, anchor=window.anchor - start),
            weights=tuple(weights[start : start + taps] for weights in whole.weights),
            first=whole.first + start * whole.stride,
        )
        yield Fused(rows=piece) if fused.rows else Fused(columns=piece)
