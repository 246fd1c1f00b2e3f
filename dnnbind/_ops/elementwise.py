"""Arithmetic, element by element."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import numpy as np

from dnnbind._core.arguments import is_number_type, real
from dnnbind._core.dtypes import BOOL, FLOAT32
from dnnbind._core.elementwise.expression import Scalar, apply, inputs_for
from dnnbind._core.elementwise.table import TABLE
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import ANY, FLOAT, Operation
from dnnbind._ops.checks import common_shape, result_spec
from dnnbind._tensor.literals import is_literal, literal_array
from dnnbind._tensor.tensor import Tensor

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
    if type(a) is Tensor is type(b):
        return dispatch(_ADD.arrays, (a, b), (), (), out, stream)
    return dispatch(*_ADD.bind(a, b, out), out, stream)


def subtract(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a - b``, by the rules of `add`.

    >>> db.subtract(1, [0.25, 2.0]).tolist()
    [0.75, -1.0]
    """
    if type(a) is Tensor is type(b):
        return dispatch(_SUBTRACT.arrays, (a, b), (), (), out, stream)
    return dispatch(*_SUBTRACT.bind(a, b, out), out, stream)


def multiply(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a * b``, by the rules of `add`.

    >>> per_row = db.asarray([2.0, 10.0])[:, None]
    >>> db.multiply([[1.0, 2.0], [3.0, 4.0]], per_row).tolist()
    [[2.0, 4.0], [30.0, 40.0]]
    """
    if type(a) is Tensor is type(b):
        return dispatch(_MULTIPLY.arrays, (a, b), (), (), out, stream)
    return dispatch(*_MULTIPLY.bind(a, b, out), out, stream)


def divide(a: Any, b: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a / b``, by the rules of `add`. Dividing by zero gives an infinity or NaN.

    >>> db.divide([1.0, 1.0], [4.0, 0.0]).tolist()
    [0.25, inf]
    """
    if type(a) is Tensor is type(b):
        return dispatch(_DIVIDE.arrays, (a, b), (), (), out, stream)
    return dispatch(*_DIVIDE.bind(a, b, out), out, stream)


def power(a: Any, exponent: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``a ** exponent``, by the rules of `add`.

    As in PyTorch, the numbers 0.5 and -0.5 take a square root, so they give NaN for -inf.

    >>> db.power([4.0, 9.0], 0.5).tolist()
    [2.0, 3.0]
    """
    if type(a) is Tensor is type(exponent):
        return dispatch(_POWER.arrays, (a, exponent), (), (), out, stream)
    return dispatch(*_POWER.bind(a, exponent, out), out, stream)


def differs(a: Any, b: Any) -> Any:
    """Return ``a != b`` for arrays of one shape and of any one dtype."""
    return dispatch(_DIFFERS, (a, b), (), (), None, None)


class _Binary:
    """The schemas of a binary operation: for two arrays, and for a number on either side."""

    def __init__(self, name: str, second: str = "b") -> None:
        def with_number(array: str, number: str) -> Operation:
            return Operation(name, _describe_with_number, {array: FLOAT}, scalars={number: float})

        self._name, operands = name, dict.fromkeys(("a", second), FLOAT)
        self.arrays = Operation(name, functools.partial(_describe, name), operands)
        self._number_first, self._number_second = with_number(second, "a"), with_number("a", second)

    def bind(self, a: Any, b: Any, out: Any) -> tuple[Operation, Any, Any, Any]:
        """Return the schema for these operands, and its arrays, arguments and scalars."""
        name, is_first, is_second = self._name, is_number_type(type(a)), is_number_type(type(b))
        if is_second and not (is_first and _array_priority(a) < _array_priority(b)):
            operation, array, position, number = self._number_second, a, 1, b
        elif is_first:
            operation, array, position, number = self._number_first, b, 0, a
        else:
            return self.arrays, (a, b), (), ()
        scalar = real("a number", number)
        if out is None and is_literal(array) and _array_priority(number):
            array = literal_array(array, FLOAT32)  # integers too, as in one list with the number
        function = _ROOTS.get(scalar, "power_by_scalar") if name == "power" and position else name
        return operation, (array,), (function, position), (scalar,)


def _array_priority(number: Any) -> int:
    """Rank which of two numbers acts as the array: a NumPy float, then a float, then the rest."""
    if isinstance(number, numbers.Integral | np.bool_):
        return 0
    return 2 if isinstance(number, np.generic) else 1


def _describe(row: str, a: Spec, b: Spec) -> ElementwiseProblem:
    result = result_spec(common_shape("shapes", a.shape, b.shape), a, b)
    return ElementwiseProblem.of(apply(row, *inputs_for(a, b)), [a, b], result)


def _describe_with_number(a: Spec, row: str, position: int) -> ElementwiseProblem:
    """`position` is the number's among the arguments of that row of the table, if it takes two."""
    leaves = inputs_for(a)
    if TABLE[row].arity == 2:
        leaves.insert(position, Scalar(0, leaves[0].dtype))
    return ElementwiseProblem.of(apply(row, *leaves), [a], result_spec(a.shape, a))


def _describe_differs(a: Spec, b: Spec) -> ElementwiseProblem:
    return ElementwiseProblem(
        apply("not_equal", *inputs_for(a, b)), (a, b), a.packed(a.device, BOOL)
    )


_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE = map(_Binary, ("add", "subtract", "multiply", "divide"))
_POWER = _Binary("power", "exponent")
_DIFFERS = Operation("differs", _describe_differs, {"a": ANY, "b": ANY})
