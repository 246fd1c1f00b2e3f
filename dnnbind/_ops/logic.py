"""Comparisons and logic, element by element."""

from __future__ import annotations

from typing import Any

from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import EXACT, NUMBER
from dnnbind._ops.elementwise_schemas import Comparison, Elementwise, Logical, Predicate


def equal(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a == b`` as bool, with NumPy's broadcasting. NaN equals nothing.

    The arrays share one dtype. Either operand may be a number or a list instead. Beside floats, a
    Python number or a list is rounded to their dtype, so a float16 0.1 equals 0.1; a NumPy scalar
    is not. Beside integers nothing is rounded: 0.5 and 300 equal no uint8.

    >>> db.equal([1, 2, 3], 2).tolist()
    [False, True, False]
    """
    return dispatch(*_EQUAL.bind(out, a, b), out, stream)


def not_equal(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a != b``, by the rules of `equal`. NaN differs from everything.

    >>> db.not_equal([1.0, np.nan], [1.0, np.nan]).tolist()
    [False, True]
    """
    return dispatch(*_NOT_EQUAL.bind(out, a, b), out, stream)


def less(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a < b``, by the rules of `equal`.

    >>> db.less([0, 1], 0.5).tolist()
    [True, False]
    """
    return dispatch(*_LESS.bind(out, a, b), out, stream)


def less_equal(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a <= b``, by the rules of `equal`.

    >>> db.less_equal([1, 2, 3], 2).tolist()
    [True, True, False]
    """
    return dispatch(*_LESS_EQUAL.bind(out, a, b), out, stream)


def greater(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a > b``, by the rules of `equal`.

    >>> db.greater([1, 2, 3], 2).tolist()
    [False, False, True]
    """
    return dispatch(*_GREATER.bind(out, a, b), out, stream)


def greater_equal(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a >= b``, by the rules of `equal`.

    >>> db.greater_equal([1, 2, 3], 2).tolist()
    [False, True, True]
    """
    return dispatch(*_GREATER_EQUAL.bind(out, a, b), out, stream)


def isnan(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return where `a` is NaN, as bool. It takes any dtype but float8.

    >>> db.isnan([np.nan, np.inf]).tolist()
    [True, False]
    """
    return dispatch(*_ISNAN.bind(out, a), out, stream)


def logical_and(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return where both are true, as bool, with NumPy's broadcasting.

    The arrays share one dtype, and either may be a number. All but zero is true, NaN included.

    >>> db.logical_and([2, 2, 0], [1, 0, 0]).tolist()
    [True, False, False]
    """
    return dispatch(*_LOGICAL_AND.bind(out, a, b), out, stream)


def logical_or(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return where either is true, by the rules of `logical_and`.

    >>> db.logical_or([2, 2, 0], [1, 0, 0]).tolist()
    [True, True, False]
    """
    return dispatch(*_LOGICAL_OR.bind(out, a, b), out, stream)


def logical_not(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return where `a` is zero, as bool. It takes any dtype but float8.

    >>> db.logical_not([0.0, 2.0]).tolist()
    [True, False]
    """
    return dispatch(*_LOGICAL_NOT.bind(out, a), out, stream)


def bitwise_and(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a & b``, for integers and bool. Only the operator is public."""
    return dispatch(*_BITWISE_AND.bind(out, a, b), out, stream)


def bitwise_or(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a | b``, for integers and bool. Only the operator is public."""
    return dispatch(*_BITWISE_OR.bind(out, a, b), out, stream)


def bitwise_xor(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a ^ b``, for integers and bool. Only the operator is public."""
    return dispatch(*_BITWISE_XOR.bind(out, a, b), out, stream)


def left_shift(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a << b``, for integers. Only the operator is public."""
    return dispatch(*_LEFT_SHIFT.bind(out, a, b), out, stream)


def right_shift(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a >> b``, for integers. Only the operator is public."""
    return dispatch(*_RIGHT_SHIFT.bind(out, a, b), out, stream)


def invert(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``~a``, for integers and bool. Only the operator is public."""
    return dispatch(*_INVERT.bind(out, a), out, stream)


_EQUAL, _NOT_EQUAL, _LESS, _LESS_EQUAL, _GREATER, _GREATER_EQUAL = map(
    Comparison, ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
)
_ISNAN = Predicate("isnan", ["a"])
_LOGICAL_AND, _LOGICAL_OR = Logical("logical_and"), Logical("logical_or")
_LOGICAL_NOT = Logical("logical_not", ["a"])
_BITWISE_AND, _BITWISE_OR = Elementwise("bitwise_and", EXACT), Elementwise("bitwise_or", EXACT)
_BITWISE_XOR = Elementwise("bitwise_xor", EXACT)
_LEFT_SHIFT, _RIGHT_SHIFT = Elementwise("left_shift", NUMBER), Elementwise("right_shift", NUMBER)
_INVERT = Elementwise("invert", EXACT, ["a"])
