"""Corrections to cuDNN's ranking of engines, from measurements of half types on an H100."""

from __future__ import annotations

import itertools
import math

from dnnbind._backends.cuda.arrangement import Arrangement
from dnnbind._core.conv import ConvProblem, Direction
from dnnbind._core.dtypes import is_half
from dnnbind.bindings.cudnn._graph import Engine

#: It takes nearly any graph, and can be 15 times slower than another.
GENERIC_ENGINE = 0

_NEAR_THE_TOP = 5
_LONG_SUM = 768
_MANY_CHANNELS = 128
_LARGE_RESULT = 1 << 21


def ranked(engines: list[Engine], arrangement: Arrangement) -> list[Engine]:
    """Return cuDNN's ranking, perhaps with another engine moved to the front."""
    problem, top = arrangement.problem, engines[:_NEAR_THE_TOP]
    if not is_half(problem.x.dtype):
        return engines
    if problem.geometry.groups == 1:
        best = _dense(top, problem)
    else:
        special = problem.is_depthwise and arrangement.form.channels_last
        best = _depthwise(top, problem) if special else None
    return sorted(engines, key=lambda engine: engine is not best)


def _dense(top: list[Engine], problem: ConvProblem) -> Engine | None:
    """For small layers cuDNN puts older engines first.

    But for long sums over a window, one that uses clusters is up to 1.3 times as fast. For
    gradients, that holds only with many channels.
    """
    filters, channels, *taps = problem.w.shape
    terms = problem.y.size * channels * math.prod(taps) // problem.result.size
    wide = problem.direction is Direction.FORWARD or min(filters, channels) >= _MANY_CHANNELS
    if wide and math.prod(taps) > 1 and terms >= _LONG_SUM:
        return next((engine for engine in top if engine.uses_clusters), None)
    return None


def _depthwise(top: list[Engine], problem: ConvProblem) -> Engine | None:
    """For a large input's gradient, cuDNN may put first the engine that compiles at run time.

    Where a precompiled one also ranks above the generic engine, it is up to 1.7 times as fast.
    """
    if problem.direction is not Direction.DATA or problem.x.size < _LARGE_RESULT:
        return None
    special = itertools.takewhile(lambda engine: engine.index != GENERIC_ENGINE, top)
    return next((each for each in special if not (each.notes or each.compiles_at_run_time)), None)
