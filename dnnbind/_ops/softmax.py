"""Softmax, and its gradient."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import flag, integer
from dnnbind._core.problems.reduce import SoftmaxProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import FLOAT, Operation
from dnnbind._ops.checks import check_gradient, resolve_axis


def softmax(
    a: Any, axis: int = -1, *, log: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Return ``exp(a) / sum(exp(a))`` along an axis, or with `log` its logarithm.

    Large values do not overflow. A slice that holds NaN or +inf, or only -inf, is all NaN. `a` is
    float16, bfloat16, float32 or float64, and the result has its dtype and memory order.

    >>> db.softmax([1000.0, -np.inf, 1000.0]).tolist()
    [0.5, 0.0, 0.5]
    """
    return dispatch(_FORWARD, (a,), (integer("axis", axis), flag("log", log)), (), out, stream)


def softmax_backward(
    dy: Any, y: Any, axis: int = -1, *, log: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """Return the gradient of `softmax`, given its result `y` and the gradient of that.

    `axis` and `log` are those of the forward call. The result has the memory order of `dy`.

    >>> db.softmax_backward([1.0, 0.0], [0.5, 0.5]).tolist()
    [0.25, -0.25]
    """
    return dispatch(_BACKWARD, (dy, y), (integer("axis", axis), flag("log", log)), (), out, stream)


def _describe(a: Spec, axis: int, log: bool) -> SoftmaxProblem:
    return SoftmaxProblem(None, a, a.packed(a.device), resolve_axis(axis, a), log)


def _describe_gradient(dy: Spec, y: Spec, axis: int, log: bool) -> SoftmaxProblem:
    check_gradient(dy, y.shape, "y has")
    return SoftmaxProblem(dy, y, dy.packed(dy.device), resolve_axis(axis, y), log)


_FORWARD = Operation("softmax", _describe, {"a": FLOAT})
_BACKWARD = Operation("softmax_backward", _describe_gradient, {"dy": FLOAT, "y": FLOAT})
