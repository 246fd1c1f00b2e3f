"""Arithmetic on two operands, element by element. Pickles of 0.1.0 name this module."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import is_number_type, real
from dnnbind._core.elementwise.expression import Expression, apply
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import FLOAT, NUMBER
from dnnbind._ops.elementwise_schemas import Arithmetic, Elementwise
from dnnbind._tensor.tensor import Tensor


def add(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a + b``, with NumPy's broadcasting.

    The arrays share one dtype, of floats or of integers. Half types are computed in float32, and
    integers wrap round. The result has the memory order of the first operand of its rank, and `out`
    may be an operand.

    Either operand may be a number instead, which is applied in float32, or in float64 for float64.
    Beside an array of integers, a number or a list must fit its dtype: a float is a `TypeError`,
    and an integer out of range an `OverflowError`.

    >>> db.add([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]).tolist()
    [[11.0, 22.0], [13.0, 24.0]]
    """
    if type(a) is Tensor is type(b):
        return dispatch(_ADD.arrays, (a, b), (), (), out, stream)
    return dispatch(*_ADD.bind(out, a, b), out, stream)


def subtract(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a - b``, by the rules of `add`.

    >>> db.subtract(1, [0.25, 2.0]).tolist()
    [0.75, -1.0]
    """
    if type(a) is Tensor is type(b):
        return dispatch(_SUBTRACT.arrays, (a, b), (), (), out, stream)
    return dispatch(*_SUBTRACT.bind(out, a, b), out, stream)


def multiply(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a * b``, by the rules of `add`.

    >>> per_row = db.asarray([2.0, 10.0])[:, None]
    >>> db.multiply([[1.0, 2.0], [3.0, 4.0]], per_row).tolist()
    [[2.0, 4.0], [30.0, 40.0]]
    """
    if type(a) is Tensor is type(b):
        return dispatch(_MULTIPLY.arrays, (a, b), (), (), out, stream)
    return dispatch(*_MULTIPLY.bind(out, a, b), out, stream)


def divide(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a / b`` for floats, by the rules of `add`. Dividing by zero gives inf or NaN.

    >>> db.divide([1.0, 1.0], [4.0, 0.0]).tolist()
    [0.25, inf]
    """
    if type(a) is Tensor is type(b):
        return dispatch(_DIVIDE.arrays, (a, b), (), (), out, stream)
    return dispatch(*_DIVIDE.bind(out, a, b), out, stream)


def power(a: Any, exponent: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a ** exponent``, by the rules of `add`.

    As in PyTorch, the numbers 0.5 and -0.5 take a square root, so they give NaN for -inf.

    Powers of integers are exact, and wrap round. With a negative exponent they are 0, unless the
    base is 1 or -1.

    >>> db.power([4.0, 9.0], 0.5).tolist()
    [2.0, 3.0]
    >>> db.power([3, 3, -1], [2, -1, -1]).tolist()
    [9, 0, -1]
    """
    if type(a) is Tensor is type(exponent):
        return dispatch(_POWER.arrays, (a, exponent), (), (), out, stream)
    operation = _POWER
    if is_number_type(type(exponent)):
        operation = _ROOTS.get(real("exponent", exponent), _POWER_BY_NUMBER)
    return dispatch(*operation.bind(out, a, exponent), out, stream)


def floor_divide(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a // b``, the quotient rounded down, by the rules of `add`.

    An integer divided by zero gives 0, and the lowest integer divided by -1 wraps round to itself.
    As in NumPy, a number is first rounded to the array's dtype.

    >>> db.floor_divide([7, -7, 7], [2, 2, 0]).tolist()
    [3, -4, 0]
    """
    return dispatch(*_FLOOR_DIVIDE.bind(out, a, b), out, stream)


def remainder(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a % b``, which has the sign of `b`, by the rules of `floor_divide`.

    Dividing by zero leaves 0 of an integer, and NaN of a float.

    >>> db.remainder([7, -7, 7], [3, 3, -3]).tolist()
    [1, 2, -2]
    """
    return dispatch(*_REMAINDER.bind(out, a, b), out, stream)


def fmod(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the remainder that has the sign of `a`, as in C, by the rules of `remainder`.

    >>> db.fmod([7, -7, 7, 7], [3, 3, -3, 0]).tolist()
    [1, -1, 1, 0]
    """
    return dispatch(*_FMOD.bind(out, a, b), out, stream)


def _power(row_for_floats: str, a: Expression, exponent: Expression) -> Expression:
    return apply(row_for_floats if a.dtype.kind == "f" else "integer_power", a, exponent)


_ADD, _SUBTRACT, _MULTIPLY = (Arithmetic(name, NUMBER) for name in ("add", "subtract", "multiply"))
_DIVIDE = Arithmetic("divide", FLOAT)
_FLOOR_DIVIDE, _REMAINDER = Elementwise("floor_divide", NUMBER), Elementwise("remainder", NUMBER)
_FMOD = Elementwise("fmod", NUMBER)

_POWER, _POWER_BY_NUMBER, _SQUARE_ROOT, _INVERSE_ROOT = (
    Arithmetic("power", NUMBER, ("a", "exponent"), build)
    for build in (
        lambda a, exponent: _power("power", a, exponent),
        lambda a, exponent: _power("power_by_scalar", a, exponent),
        lambda a, _: apply("sqrt", a),
        lambda a, _: apply("rsqrt", a),
    )
)
_ROOTS = {0.5: _SQUARE_ROOT, -0.5: _INVERSE_ROOT}
