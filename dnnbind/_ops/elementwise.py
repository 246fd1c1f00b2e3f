"""Arithmetic, element by element."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from dnnbind._core.arguments import is_number, real
from dnnbind._core.dtypes import BOOL, FLOAT32
from dnnbind._core.problems.base import ElementwiseProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._ops.checks import check_floats, common_shape, result_spec
from dnnbind._tensor.literals import is_literal, literal_array

_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}


def add(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a + b``, with NumPy's broadcasting.

    The arrays share one dtype: float16, bfloat16, float32 or float64. Either operand may be a
    number instead, which is applied in float32, or in float64 for float64. Half types are computed
    in float32. The result has the memory order of the first operand of its rank, and `out` may be
    an operand.

    >>> db.add([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0]).tolist()
    [[11.0, 22.0], [13.0, 24.0]]
    """
    return _binary("add", a, b, out, stream)


def subtract(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a - b``, by the rules of `add`.

    >>> db.subtract(1, [0.25, 2.0]).tolist()
    [0.75, -1.0]
    """
    return _binary("subtract", a, b, out, stream)


def multiply(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a * b``, by the rules of `add`.

    >>> per_row = db.asarray([2.0, 10.0])[:, None]
    >>> db.multiply([[1.0, 2.0], [3.0, 4.0]], per_row).tolist()
    [[2.0, 4.0], [30.0, 40.0]]
    """
    return _binary("multiply", a, b, out, stream)


def divide(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a / b``, by the rules of `add`. Dividing by zero gives an infinity or NaN.

    >>> db.divide([1.0, 1.0], [4.0, 0.0]).tolist()
    [0.25, inf]
    """
    return _binary("divide", a, b, out, stream)


def power(a: Any, exponent: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a ** exponent``, by the rules of `add`.

    As in PyTorch, the numbers 0.5 and -0.5 take a square root, so they give NaN for -inf.

    >>> db.power([4.0, 9.0], 0.5).tolist()
    [2.0, 3.0]
    """
    return _binary("power", a, exponent, out, stream, "exponent")


def differs(a: Any, b: Any) -> Any:
    """Return ``a != b`` for arrays of one shape and of any one dtype."""
    return dispatch(_describe_differs, {"a": a, "b": b}, None, None, None)


def _binary(name: str, a: Any, b: Any, out: Any, stream: Any, second: str = "b") -> Any:
    if is_number(b) and not (is_number(a) and _claim(a) < _claim(b)):
        operand, array, at, number = "a", a, 1, b
    elif is_number(a):
        operand, array, at, number = second, b, 0, a
    else:
        return dispatch(_describe, {"a": a, second: b}, (name, name, None), out, stream)
    scalar = real("a number", number)
    if out is None and is_literal(array) and _claim(number):
        array = literal_array(array, FLOAT32)  # integers too, as they would be in one list with it
    if name == "power" and at == 1 and scalar in _ROOTS:
        return dispatch(_describe, {operand: array}, (name, _ROOTS[scalar], None), out, stream)
    return dispatch(_describe, {operand: array}, (name, name, at), out, stream, (scalar,))


def _claim(number: Any) -> int:
    """Rank two numbers, one of which must stand for the array: a typed float, a float, the rest."""
    if isinstance(number, numbers.Integral | np.bool_):
        return 0
    return 2 if isinstance(number, np.generic) else 1


def _describe(specs: dict[str, Spec], arguments: tuple[str, str, int | None]) -> ElementwiseProblem:
    name, operation, scalar_at = arguments
    check_floats(name, specs)
    inputs = tuple(specs.values())
    shape = common_shape("shapes", *(spec.shape for spec in inputs))
    return ElementwiseProblem(operation, inputs, result_spec(shape, *inputs), scalar_at)


def _describe_differs(specs: dict[str, Spec], arguments: None) -> ElementwiseProblem:
    a, b = specs.values()
    return ElementwiseProblem("differs", (a, b), a.packed(a.device, BOOL), None)
