"""Corrections to cuDNN's ranking of engines, which hold only where `cards.is_measured`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from dnnbind._backends.cuda.cudnn.lowering import StagingPlan
from dnnbind._backends.cuda.jit.compile import WORTH_COMPILING
from dnnbind._backends.cuda.planning.candidate import LazyList
from dnnbind._core.dtypes import FLOAT32, FLOAT64, is_half
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind.bindings.cudnn._engines import Engine, engines
from dnnbind.bindings.cudnn._generated import NumericalNote as Note
from dnnbind.bindings.cudnn._graph.graph import OperationGraph

#: This engine takes nearly any graph, and can be 15 times slower than another.
GENERIC_ENGINE = 0

_NEAR_THE_TOP = 5
_LONG_SUM, _VERY_LONG_SUM = 768, 16384
_SOME_FILTERS, _MANY_CHANNELS = 32, 128
_LARGE_RESULT = 1 << 21
# The float32 engine's `tiling`s, and the sizes of result for which each is the fastest.
_SMALLEST_TILE, _NEEDS_SMALLEST_TILES = (12, 0), 810_000
_LARGEST_TILE, _FILLS_LARGEST_TILES, _LARGEST_TILE_FILTERS = (4, 0), 5_500_000, 64


def prefers_channels_first(problem: ConvProblem) -> bool:
    """Tell whether repacking to NCHW pays.

    For a float64 gradient, and a float32 dgrad to one channel, cuDNN's engines in NHWC are generic
    or convert the layout more slowly than dnnbind does. They take up to 2.8 times as long.
    """
    if problem.direction is Direction.FORWARD or problem.is_depthwise:
        return False
    to_one_channel = problem.direction is Direction.DATA and problem.x.shape[1] == 1
    slow = problem.x.dtype == FLOAT64 or (problem.x.dtype == FLOAT32 and to_one_channel)
    return slow and problem.multiply_adds >= WORTH_COMPILING


def ranked(graph: OperationGraph, staging: StagingPlan) -> Iterable[Engine]:
    """Return cuDNN's ranking of the engines, with one perhaps moved up. It is read lazily."""
    problem, ranking = staging.problem, engines(graph)
    if problem.x.dtype == FLOAT32 and problem.direction is Direction.FORWARD:
        return _with_fitting_tile(ranking, graph, problem)
    if not is_half(problem.x.dtype):
        return _with_large_tiles(ranking, graph) if _wants_large_tiles(problem) else ranking
    listed = LazyList(ranking)
    top = itertools.islice(listed, _NEAR_THE_TOP)
    if problem.geometry.groups == 1:
        best = _dense(top, problem)
    else:
        special = problem.is_depthwise and staging.variant.channels_last
        best = _depthwise(top, problem) if special else None
    return itertools.chain([best] if best else [], (each for each in listed if each is not best))


def _with_fitting_tile(
    ranking: Iterator[Engine], graph: OperationGraph, problem: ConvProblem
) -> Iterator[Engine]:
    """Without tensor cores, cuDNN often picks a tile that is up to 2.6 times as slow as another.

    A small result needs the smallest tile to fill the GPU, and a large result the largest.
    """
    size, filters = problem.y.size, problem.w.shape[0]
    large = size >= _FILLS_LARGEST_TILES and filters >= _LARGEST_TILE_FILTERS
    if problem.geometry.groups > 1 or not (large or size <= _NEEDS_SMALLEST_TILES):
        yield from ranking
    for engine in ranking:
        if engine.notes or engine.has_only_workspace_knob:
            yield engine
            continue
        rest = LazyList(itertools.chain([engine], ranking))
        if engine.tiling:
            tiling = _LARGEST_TILE if large else _SMALLEST_TILE
            every = itertools.chain(rest, engines(graph, fallback=True))
            fitting = (e for e in every if e.index == engine.index and e.tiling == tiling)
            yield from itertools.islice(fitting, 1)
        yield from rest


def _wants_large_tiles(problem: ConvProblem) -> bool:
    filters, channels, *_ = problem.w.shape
    large = filters >= _MANY_CHANNELS and 2 * channels >= _MANY_CHANNELS
    dense = problem.direction is Direction.FILTER and problem.geometry.groups == 1
    return large and dense and problem.x.dtype == FLOAT32 and problem.terms >= _VERY_LONG_SUM


def _with_large_tiles(ranking: Iterator[Engine], graph: OperationGraph) -> Iterator[Engine]:
    """One fallback engine for wgrad is split-K, and up to 2.6 times as fast for a large filter.

    That engine goes behind those that use tensor cores or transforms.
    """
    split_k = (e for e in engines(graph, fallback=True) if e.notes == {Note.NONDETERMINISTIC})
    for engine in ranking:
        if not (engine.notes & {Note.TENSOR_CORE, Note.FFT} or engine.has_only_workspace_knob):
            yield from itertools.chain(itertools.islice(split_k, 1), [engine], ranking)
            return
        yield engine
    yield from itertools.islice(split_k, 1)


def _dense(top: Iterable[Engine], problem: ConvProblem) -> Engine | None:
    """For small layers cuDNN puts older engines first.

    But for long sums over a window, one that uses clusters is up to 1.3 times as fast. For
    gradients, that holds only with many channels.
    """
    filters, channels, *taps = problem.w.shape
    forward = problem.direction is Direction.FORWARD
    wide = filters >= _SOME_FILTERS if forward else min(filters, channels) >= _MANY_CHANNELS
    if wide and math.prod(taps) > 1 and problem.terms >= _LONG_SUM:
        return next((engine for engine in top if engine.uses_clusters), None)
    return None


def _depthwise(top: Iterable[Engine], problem: ConvProblem) -> Engine | None:
    """For a large dgrad, cuDNN may put first the engine that compiles at run time.

    Where a precompiled one also ranks above the generic engine, it is up to 1.7 times as fast.
    """
    if problem.direction is not Direction.DATA or problem.x.size < _LARGE_RESULT:
        return None
    special = itertools.takewhile(lambda engine: engine.index != GENERIC_ENGINE, top)
    return next((each for each in special if not (each.notes or each.compiles_at_run_time)), None)
