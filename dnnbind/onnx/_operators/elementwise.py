"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from operator import and_, invert, or_, xor
from typing import Any, Literal

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.casts import converted
from dnnbind.onnx._operators.table import Operand, Own, Precision, operator
from dnnbind.onnx._values import computable, is_integer, widened

_UNARY: dict[str, Callable[..., Any]] = {
    "Abs": db.abs,
    "Acos": db.arccos,
    "Acosh": db.arccosh,
    "Asin": db.arcsin,
    "Asinh": db.arcsinh,
    "Atan": db.arctan,
    "Atanh": db.arctanh,
    "BitwiseNot": invert,
    "Ceil": db.ceil,
    "Cos": db.cos,
    "Erf": db.erf,
    "Floor": db.floor,
    "Log": db.log,
    "Log1p": db.log1p,
    "Neg": db.negative,
    "Not": db.logical_not,
    "Round": db.round,
    "Sign": db.sign,
    "Sin": db.sin,
    "Sqrt": db.sqrt,
    "Tan": db.tan,
}
_UNBOUNDED: dict[str, Callable[..., Any]] = {
    "Cosh": db.cosh,
    "Exp": db.exp,
    "Expm1": db.expm1,
    "Reciprocal": db.reciprocal,
    "Sinh": db.sinh,
}
#: Each joins any number of operands, from the left.
_BINARY: dict[str, Callable[..., Any]] = {
    "Add": db.add,
    "And": db.logical_and,
    "BitwiseAnd": and_,
    "BitwiseOr": or_,
    "BitwiseXor": xor,
    "Equal": db.equal,
    "Greater": db.greater,
    "GreaterOrEqual": db.greater_equal,
    "Less": db.less,
    "LessOrEqual": db.less_equal,
    "Max": db.maximum,
    "Min": db.minimum,
    "Mul": db.multiply,
    "Or": db.logical_or,
    "Sub": db.subtract,
    "Sum": db.add,
    "Xor": db.not_equal,
}


def _unary(function: Callable[..., Any], x: Tensor) -> Any:
    return function(x)


def _binary(function: Callable[..., Any], *operands: Operand) -> Any:
    if len(operands) > 2:  # two numbers must not meet, which would lose their dtype
        operands = (*sorted(operands, key=lambda each: not isinstance(each, Tensor)),)
    return functools.reduce(function, operands)


for _name, _function in (_UNARY | _UNBOUNDED).items():
    _precision = Precision.WIDE if _name in _UNBOUNDED else Precision.FOLLOWS
    operator(_name, precision=_precision)(functools.partial(_unary, _function))
for _name, _function in _BINARY.items():
    operator(_name)(functools.partial(_binary, _function))


@operator("Mean")
def _mean(*operands: Tensor) -> Any:
    total = functools.reduce(db.add, map(widened, operands))
    return (total / len(operands)).to(dtype=operands[0].dtype)


@operator("Div")
def _divide(a: Operand, b: Operand) -> Any:
    if is_integer((a if isinstance(a, Tensor) else b).dtype):  # towards zero
        return (a - db.fmod(a, b)) // b
    return db.divide(a, b)


@operator("Mod")
def _modulo(a: Operand, b: Operand, *, fmod: Literal[0, 1]) -> Any:
    return db.fmod(a, b) if fmod else db.remainder(a, b)


@operator("Pow", precision=Precision.WIDE)
def _power(x: Tensor, y: Operand) -> Any:
    """The exponent may have another type. The result has that of `x`."""
    is_tensor = isinstance(y, Tensor)
    if is_integer(x.dtype) and (is_integer(y.dtype) if is_tensor else isinstance(y, int)):
        if not is_tensor or y.dtype == x.dtype:
            return db.power(x, y)
        return converted(db.power(converted(x, "int64"), converted(y, "int64")), x.dtype)
    if not is_integer(x.dtype) and (not is_tensor or y.dtype == x.dtype):
        return db.power(x, y)
    wide = db.power(x.to(dtype="float64"), y.to(dtype="float64") if is_tensor else y)
    return converted(wide, x.dtype)


@operator("BitShift")
def _shift(x: Operand, y: Operand, *, direction: Literal["LEFT", "RIGHT"]) -> Any:
    return x << y if direction == "LEFT" else x >> y


@operator("Clip")
def _clip(x: Tensor, min: Operand = None, max: Operand = None) -> Any:
    return db.clip(x, min, max)


@operator("Where")
def _where(condition: Own, x: Operand, y: Operand) -> Any:
    return db.where(condition, x, y)


@operator("IsNaN")
def _is_nan(x: Tensor) -> Any:
    return db.isnan(computable(x))


@operator("IsInf")
def _is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Any:
    x = computable(x)
    below, above = db.equal(x, -math.inf), db.equal(x, math.inf)
    return (below & bool(detect_negative)) | (above & bool(detect_positive))
