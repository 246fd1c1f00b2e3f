"""The schemas of elementwise operations, whose operands may be arrays, lists or numbers.

A number is one of the call's scalars, so it needs neither an upload nor a new plan. What it means
depends on the arrays' dtype, and each kind of operation has its class for that.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnbind._core.arguments import is_number_type, real
from dnnbind._core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    compute_dtype,
    convert,
    is_float8,
)
from dnnbind._core.elementwise.expression import Expression, Input, Scalar, apply
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.operands import dtype_of
from dnnbind._dispatch.schema import EXACT, FLOAT, MASK, NUMBER, DTypeRule, Operation
from dnnbind._ops.checks import common_shape, result_spec
from dnnbind._tensor.literals import (
    exact_array,
    exact_integer,
    integer_range,
    is_literal,
    is_literal_type,
    literal_array,
    literal_dtype,
)

#: The first four arguments of `dispatch`: a schema, and its arrays, arguments and scalars.
Call = tuple[Operation, Any, Any, Any]
#: What each operand is, as one of the letters below.
Form = str

# A mask has a dtype of its own. The other operands have the data's.
_ARRAY, _LIST, _MASK, _NUMBER = "almn"
#: The forms of one array and one number, with the number's position.
_ARRAY_AND_NUMBER = {_NUMBER + _ARRAY: 0, _ARRAY + _NUMBER: 1}


class Elementwise:
    """An operation whose result has the data's dtype. Numbers and lists are converted to that.

    Args:
        name: As errors call it.
        rule: The data's dtypes.
        operands: Their names.
        build: Makes the expression from a leaf for each operand. By default it is the row `name`.
    """

    #: How many of the first operands are masks.
    _masks = 0

    def __init__(
        self,
        name: str,
        rule: DTypeRule,
        operands: Sequence[str] = ("a", "b"),
        build: Callable[..., Expression] | None = None,
    ) -> None:
        self._name, self._rule, self._operands = name, rule, operands
        self._build = build or functools.partial(apply, name)
        self._schemas: dict[Form, Operation] = {}
        #: The schema for arrays alone.
        self.arrays = self._schema((_MASK * self._masks).ljust(len(operands), _ARRAY))

    def bind(self, out: Any, *operands: Any) -> Call:
        """Return the call on these operands."""
        form = _form_of(*map(type, operands))
        if form in _ARRAY_AND_NUMBER:  # a shortcut for the commonest calls
            at = _ARRAY_AND_NUMBER[form]
            array = operands[1 - at]
            scalar, dtype = self._number(self._operands[at], operands[at], dtype_of(array))
            return self._schemas.get(form) or self._schema(form), (array,), (dtype,), (scalar,)
        if _NUMBER in form or _LIST in form:
            return self._bind_literals(form, operands, out)
        return self.arrays, operands, (), ()

    def _bind_literals(self, form: Form, operands: Sequence[Any], out: Any) -> Call:
        if not form.strip(_NUMBER) and not self._masks:
            form = _with_one_array(operands)
        data = self._data_dtype(form[self._masks :], operands[self._masks :], out)
        final, arrays, dtypes, scalars = "", [], [], []
        for name, kind, operand in zip(self._operands, form, operands, strict=True):
            if len(final) < self._masks:
                arrays.append(operand if kind == _ARRAY else literal_array(operand, BOOL))
                final += _MASK
            elif kind == _NUMBER:
                scalar, dtype = self._number(name, operand, data)
                scalars.append(scalar)
                dtypes.append(dtype)
                final += _NUMBER
            else:
                arrays.append(self._list(name, operand, data) if kind == _LIST else operand)
                final += _MASK if kind == _LIST and arrays[-1].dtype != data else _ARRAY
        return self._schemas.get(final) or self._schema(final), arrays, (*dtypes,), (*scalars,)

    def _data_dtype(self, form: Form, operands: Sequence[Any], out: Any) -> DType:
        """Return the first array's dtype, or else the one that lists and numbers suggest."""
        if _ARRAY in form:
            return dtype_of(operands[form.index(_ARRAY)])
        if _LIST not in form and isinstance(first := max(operands, key=_priority), np.generic):
            return dtype_of(first)
        if out is not None and not is_literal(out):
            return dtype_of(out)
        pairs = zip(form, operands, strict=True)
        return literal_dtype(*(each if kind == _LIST else _zero_like(each) for kind, each in pairs))

    def _number(self, name: str, number: Any, data: DType) -> tuple[Any, DType]:
        """Return a number as a scalar, and that scalar's dtype."""
        if self._takes_as_integers(data):
            return exact_integer(name, number, data), data
        return _rounded(real(name, number), data), data

    def _list(self, name: str, literal: Any, data: DType) -> Array:
        """Return a list as an array. With another dtype than `data` it is taken as it is."""
        if self._takes_as_integers(data):
            return exact_array(name, literal, data)
        # For float8, the error must name the array, not the list.
        return literal_array(literal, FLOAT32 if is_float8(data) else data)

    def _takes_as_integers(self, data: DType) -> bool:
        """A dtype that the rule refuses does not count, so that the error is about the array."""
        return self._rule is not FLOAT and data.kind in ("iu" if self._rule is NUMBER else "biu")

    def _schema(self, form: Form) -> Operation:
        kinds = dict(zip(self._operands, form, strict=True))
        rules = {n: MASK if k == _MASK else self._rule for n, k in kinds.items() if k != _NUMBER}
        scalars: dict[str, type] = {name: float for name in kinds if name not in rules}
        describe = functools.partial(self._describe, form)
        operation = Operation(self._name, describe, rules, scalars=scalars)
        return self._schemas.setdefault(form, operation)

    def _describe(self, form: Form, *given: Any) -> ElementwiseProblem:
        """`given` is the arrays' specs, and then the scalars' dtypes."""
        count = len(form) - form.count(_NUMBER)
        specs, scalars = enumerate(given[:count]), enumerate(given[count:])
        leaves: list[Expression] = []
        for kind in form:
            position, each = next(scalars if kind == _NUMBER else specs)
            dtype = each if kind == _NUMBER else each.dtype
            leaves.append((Scalar if kind == _NUMBER else Input)(position, compute_dtype(dtype)))
        # The last operand has the data's dtype, unless the result is bool.
        return problem_for(self._build(*leaves), given[:count], dtype)


class Arithmetic(Elementwise):
    """A number is not rounded to a half type, but applied in float32."""

    def _number(self, name: str, number: Any, data: DType) -> tuple[Any, DType]:
        if data.kind != "f" and self._takes_as_integers(data):
            return exact_integer(name, number, data), data
        return number if type(number) is float else real(name, number), data


class Clip(Elementwise):
    """An integer bound that no element can reach may be outside the dtype's range."""

    def _number(self, name: str, number: Any, data: DType) -> tuple[Any, DType]:
        if data.kind in "iu" and isinstance(number, numbers.Integral) and name != "a":
            low, high = integer_range(data)
            number = max(int(number), low) if name == "a_min" else min(int(number), high)
        return super()._number(name, number, data)


class Selection(Elementwise):
    """The first operand is a condition, of any dtype."""

    _masks = 1

    def __init__(self, name: str, operands: Sequence[str]) -> None:
        super().__init__(name, EXACT, operands)


class Predicate(Elementwise):
    """The result is bool, so `out` says nothing about the data's dtype."""

    def __init__(self, name: str, operands: Sequence[str] = ("a", "b")) -> None:
        super().__init__(name, EXACT, operands)

    def _data_dtype(self, form: Form, operands: Sequence[Any], out: Any) -> DType:
        if _ARRAY in form:
            return super()._data_dtype(form, operands, None)
        return literal_dtype(*(x for kind, x in zip(form, operands, strict=True) if kind == _LIST))


class Comparison(Predicate):
    """What the data's dtype cannot hold is compared in a wider one, where NumPy would do so."""

    def _number(self, name: str, number: Any, data: DType) -> tuple[Any, DType]:
        if data.kind in "biu" and isinstance(number, numbers.Integral | np.bool_):
            whole, (low, high) = int(number), integer_range(data)
            if low <= whole <= high:
                return whole, data
            return math.inf if whole > high else -math.inf, FLOAT64
        if data.kind in "biu" or (isinstance(number, np.generic) and number.dtype != data):
            return real(name, number), FLOAT64
        return super()._number(name, number, data)

    def _list(self, name: str, literal: Any, data: DType) -> Array:
        try:
            return super()._list(name, literal, data)
        except (TypeError, OverflowError) as error:
            if isinstance(error, OverflowError) and data.itemsize == 8:  # no type is wider
                raise
        if literal_dtype(literal) == INT64:
            return literal_array(literal, INT64)
        return literal_array(literal, FLOAT64)


class Logical(Predicate):
    """Numbers and lists count by their truth."""

    def _number(self, name: str, number: Any, data: DType) -> tuple[Any, DType]:
        return bool(number), BOOL

    def _list(self, name: str, literal: Any, data: DType) -> Array:
        return literal_array(literal, BOOL)


def problem_for(root: Expression, specs: Sequence[Spec], data: DType) -> ElementwiseProblem:
    """Return the problem for operands that broadcast. Its result is bool, or else `data`."""
    result = result_spec(common_shape("shapes", *(spec.shape for spec in specs)), *specs)
    dtype = BOOL if root.dtype == BOOL else data
    if result.dtype != dtype:
        result = result.packed(result.device, dtype)
    return ElementwiseProblem.of(root, specs, result)


@functools.lru_cache(256)
def _form_of(*types: type) -> Form:
    return "".join(
        _NUMBER if is_number_type(each) else _LIST if is_literal_type(each) else _ARRAY
        for each in types
    )


def _with_one_array(operands: Sequence[Any]) -> Form:
    """Return the form for numbers alone, in which the one that decides the dtype is an array."""
    ranks = list(map(_priority, operands))
    position = ranks.index(max(ranks))
    kind = _LIST if is_literal_type(type(operands[position])) else _ARRAY
    return (_NUMBER * position + kind).ljust(len(operands), _NUMBER)


def _priority(number: Any) -> tuple[int, bool]:
    """Rank floats over integers over bools, and NumPy's scalars over Python's of their kind."""
    return (bool, int, float).index(type(_zero_like(number))), isinstance(number, np.generic)


def _zero_like(number: Any) -> bool | int | float:
    if isinstance(number, bool | np.bool_):
        return False
    return 0 if isinstance(number, numbers.Integral) else 0.0


def _rounded(number: float, dtype: DType) -> float:
    """Round to a half type. The back ends round to float32 themselves."""
    return _rounded_to_half(number, dtype) if dtype.itemsize == 2 and number else number


@functools.lru_cache(256)  # which takes -0.0 for 0.0, so zeros must not come here
def _rounded_to_half(number: float, dtype: DType) -> float:
    return float(convert(np.array(number), dtype))
