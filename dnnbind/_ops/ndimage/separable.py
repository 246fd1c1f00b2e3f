"""The problem for a sum of separable filters, less the passes that need not run."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dnnbind._core.dtypes import BOOL, DType
from dnnbind._core.elementwise.expression import inputs_for
from dnnbind._core.problems.base import Problem
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.problems.filter import Pass, SeparableProblem
from dnnbind._core.spec import Spec
from dnnbind._ops.checks import result_spec


def separable(
    x: Spec, dtype: DType | None, addends: Sequence[tuple[Pass, ...]], value: float
) -> Problem:
    """Return the problem. Without any pass it is a copy, which keeps all bits of an int64."""
    result, addends = result_spec(x.shape, x, dtype=dtype), addends or [()]
    if len(addends) == 1 and not addends[0] and result.dtype != BOOL:
        return ElementwiseProblem.of(inputs_for(x)[0], [x], result)
    shortened = (passes if value else _without_unit_axes(passes, x) for passes in addends)
    return SeparableProblem(x, result, tuple(shortened), value)


def _without_unit_axes(passes: tuple[Pass, ...], x: Spec) -> tuple[Pass, ...]:
    """Smoothing along an axis of one element only scales, which another pass can do."""
    kept, factor = [], 1.0
    for window, weights in passes:
        if x.shape[window.axis] == 1 and window.border != "constant" and min(weights) > 0:
            factor *= math.fsum(weights)
        else:
            kept.append(Pass(window, weights))
    if len(kept) in (0, len(passes)):
        return passes
    *others, (window, weights) = kept
    return *others, Pass(window, tuple(factor * weight for weight in weights))
