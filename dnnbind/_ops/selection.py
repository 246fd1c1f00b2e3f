"""Operations that choose each element from one of their operands."""

from __future__ import annotations

from typing import Any

from dnnbind._core.elementwise.expression import Expression, apply
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import EXACT
from dnnbind._ops.elementwise_schemas import Clip, Elementwise, Selection


def maximum(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the larger of each pair, by the rules of `add`; it takes bool too.

    NaN on either side gives NaN. Of 0.0 and -0.0, either may be returned.

    >>> db.maximum([-1.0, 2.0, np.nan], 0).tolist()
    [0.0, 2.0, nan]
    """
    return dispatch(*_MAXIMUM.bind(out, a, b), out, stream)


def minimum(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the smaller of each pair, by the rules of `maximum`.

    >>> db.minimum([1, 5], [3, 2]).tolist()
    [1, 2]
    """
    return dispatch(*_MINIMUM.bind(out, a, b), out, stream)


def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``minimum(maximum(a, a_min), a_max)``. `min` and `max` are other names for the bounds.

    A bound is an array, a number or ``None``. An integer bound that no element can reach may be
    outside the dtype's range.

    >>> db.clip([-5, 3, 9], 0, 6).tolist(), db.clip([-5, 3, 9], max=[0, 1, 2]).tolist()
    ([0, 3, 6], [-5, 1, 2])
    """
    low, high = _bound("min", a_min, min), _bound("max", a_max, max)
    bounds = [bound for bound in (low, high) if bound is not None]
    return dispatch(*_CLIPS[low is not None, high is not None].bind(out, a, *bounds), out, stream)


def where(condition: Any, x: Any, y: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return `x` where `condition` is true, and `y` elsewhere. All three broadcast.

    `condition` has any dtype, and all but zero is true. `x` and `y` share one dtype, and may be
    numbers as for `add`. Two Python numbers give the dtype that a list of them would have.

    >>> db.where([True, False], [1.0, 2.0], -np.inf).tolist()
    [1.0, -inf]
    """
    return dispatch(*_WHERE.bind(out, condition, x, y), out, stream)


def _bound(name: str, first: Any, second: Any) -> Any:
    if first is not None and second is not None:
        raise ValueError(f"a_{name} and {name} are the same bound; pass only one of them")
    return second if first is None else first


def _between(a: Expression, low: Expression, high: Expression) -> Expression:
    return apply("minimum", apply("maximum", a, low), high)


_MAXIMUM, _MINIMUM = Elementwise("maximum", EXACT), Elementwise("minimum", EXACT)
#: By whether there is a lower bound, and an upper one.
_CLIPS = {
    (False, False): Clip("clip", EXACT, ("a",), lambda a: a),
    (True, False): Clip("clip", EXACT, ("a", "a_min"), lambda *pair: apply("maximum", *pair)),
    (False, True): Clip("clip", EXACT, ("a", "a_max"), lambda *pair: apply("minimum", *pair)),
    (True, True): Clip("clip", EXACT, ("a", "a_min", "a_max"), _between),
}
_WHERE = Selection("where", ("condition", "x", "y"))
