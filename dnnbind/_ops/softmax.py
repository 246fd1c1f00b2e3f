"""Softmax."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import flag, integer
from dnnbind._core.problems import SoftmaxProblem
from dnnbind._core.spec import Spec
from dnnbind._ops.checks import check_floats, resolve_axis
from dnnbind._ops.dispatch import dispatch


def softmax(
    a: Any, axis: int = -1, *, log: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Return ``exp(a) / sum(exp(a))`` along an axis, or with `log` its logarithm.

    Large values do not overflow. A slice that holds NaN or +inf, or only -inf, is all NaN. `a` is
    float16, bfloat16, float32 or float64, and the result has its dtype and memory order.

    >>> db.softmax([1000.0, -np.inf, 1000.0]).tolist()
    [0.5, 0.0, 0.5]
    """
    return dispatch(_describe, {"a": a}, (integer("axis", axis), flag("log", log)), out, stream)


def _describe(specs: dict[str, Spec], arguments: tuple[int, bool]) -> SoftmaxProblem:
    a, (axis, log) = specs["a"], arguments
    check_floats("softmax", specs)
    return SoftmaxProblem(a, a.packed(a.device), resolve_axis(axis, a), log)
