"""Every elementwise operation, once: its type rule, its CUDA C++ and its NumPy function.

An operation sees bool, integers, float32 and float64. Half types are widened when they are read.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from dnnbind._core.dtypes import Array, as_dtype, convert, widen
from dnnbind._core.elementwise.activation_rows import ACTIVATION_ROWS
from dnnbind._core.elementwise.error_function import erf
from dnnbind._core.elementwise.row import Row, TypeRule


def _round_to_fraction(x: Array, denominator: Array) -> Any:
    scaled = x * denominator
    return np.where(np.isinf(scaled), x, np.rint(scaled) / denominator)


def _round_to_multiple(x: Array, step: Array) -> Any:
    if x.dtype.kind == "f":
        return np.rint(x / step) * step
    quotient, rest = np.divmod(x, step)
    return (quotient + (rest + (quotient & 1) > step // 2)) * step


def _integer_power(base: Array, exponent: Array) -> Any:
    """NumPy refuses negative exponents. For the bases 1 and -1, only their parity matters."""
    is_negative = exponent < 0
    powers = np.power(base, np.where(is_negative, exponent & 1, exponent))
    return np.where(is_negative & (np.absolute(base) != 1), 0, powers)


def _through(dtype: str, x: Array) -> Any:
    return widen(convert(x, as_dtype(dtype)))


_arithmetic = functools.partial(Row, 2, TypeRule.ARITHMETIC)
_comparison = functools.partial(Row, 2, TypeRule.COMPARISON)
_integer = functools.partial(Row, 2, TypeRule.INTEGER)
_rounding = functools.partial(Row, 1, TypeRule.ROUNDING)
_unary = functools.partial(Row, 1, TypeRule.FLOATING)
_binary = functools.partial(Row, 2, TypeRule.FLOATING)

TABLE: dict[str, Row] = {
    "add": _arithmetic("wrapping({0}) + wrapping({1})", np.add),
    "subtract": _arithmetic("wrapping({0}) - wrapping({1})", np.subtract),
    "multiply": _arithmetic("wrapping({0}) * wrapping({1})", np.multiply),
    "floor_divide": _arithmetic("floor_division({0}, {1}).quotient", np.floor_divide),
    "remainder": _arithmetic("floor_division({0}, {1}).remainder", np.remainder),
    "fmod": _arithmetic("truncated_remainder({0}, {1})", np.fmod),
    "negative": Row(1, TypeRule.ARITHMETIC, "-wrapping({0})", np.negative),
    "sign": Row(1, TypeRule.ARITHMETIC, "{0} != {0} ? {0} : {T}(({0} > 0) - ({0} < 0))", np.sign),
    "abs": Row(1, TypeRule.ANY, "absolute_value({0})", np.absolute),
    "divide": _binary("{0} / {1}", np.divide),
    "reciprocal": _unary("1 / {0}", np.reciprocal),
    "power": _binary("pow({0}, {1})", np.power),
    # For an exponent that all threads share, so that its special cases cause no divergence.
    "power_by_scalar": _binary("uniform_power({0}, {1})", np.power),
    "integer_power": _integer("integer_power({0}, {1})", _integer_power),
    "sqrt": _unary("sqrt({0})", np.sqrt),
    "rsqrt": _unary("1 / sqrt({0})", lambda x: np.reciprocal(np.sqrt(x))),
    "divide_by_sqrt": _binary("rsqrt({1}) * {0}", lambda a, b: a / np.sqrt(b)),
    "exp": _unary("exp({0})", np.exp),
    "expm1": _unary("expm1({0})", np.expm1),
    "log": _unary("log({0})", np.log),
    "log1p": _unary("log1p({0})", np.log1p),
    "erf": _unary("erf({0})", erf),
    "sin": _unary("sin({0})", np.sin),
    "cos": _unary("cos({0})", np.cos),
    "tan": _unary("tan({0})", np.tan),
    "arcsin": _unary("asin({0})", np.arcsin),
    "arccos": _unary("acos({0})", np.arccos),
    "arctan": _unary("atan({0})", np.arctan),
    "sinh": _unary("sinh({0})", np.sinh),
    "cosh": _unary("cosh({0})", np.cosh),
    "arcsinh": _unary("asinh({0})", np.arcsinh),
    "arccosh": _unary("acosh({0})", np.arccosh),
    "arctanh": _unary("atanh({0})", np.arctanh),
    "floor": _rounding("floor({0})", np.floor),
    "ceil": _rounding("ceil({0})", np.ceil),
    "trunc": _rounding("trunc({0})", np.trunc),
    "round": _rounding("rint({0})", np.rint),
    # The second argument is a power of ten, from 10 on.
    "round_to_fraction": _binary("round_to_fraction({0}, {1})", _round_to_fraction),
    "round_to_multiple": _arithmetic("round_to_multiple({0}, {1})", _round_to_multiple),
    # What storing a value in a half type, and loading it again, makes of it.
    "as_float16": _unary("widen(convert<float16>({0}))", functools.partial(_through, "float16")),
    "as_bfloat16": _unary("widen(convert<bfloat16>({0}))", functools.partial(_through, "bfloat16")),
    "equal": _comparison("{0} == {1}", np.equal),
    "not_equal": _comparison("{0} != {1}", np.not_equal),
    "less": _comparison("{0} < {1}", np.less),
    "less_equal": _comparison("{0} <= {1}", np.less_equal),
    "greater": _comparison("{0} > {1}", np.greater),
    "greater_equal": _comparison("{0} >= {1}", np.greater_equal),
    "isnan": Row(1, TypeRule.COMPARISON, "{0} != {0}", np.isnan),
    "logical_and": Row(2, TypeRule.LOGICAL, "{0} && {1}", np.logical_and),
    "logical_or": Row(2, TypeRule.LOGICAL, "{0} || {1}", np.logical_or),
    "logical_not": Row(1, TypeRule.LOGICAL, "!{0}", np.logical_not),
    "bitwise_and": Row(2, TypeRule.BITWISE, "{0} & {1}", np.bitwise_and),
    "bitwise_or": Row(2, TypeRule.BITWISE, "{0} | {1}", np.bitwise_or),
    "bitwise_xor": Row(2, TypeRule.BITWISE, "{0} ^ {1}", np.bitwise_xor),
    "left_shift": _integer("left_shift({0}, {1})", np.left_shift),
    "right_shift": _integer("right_shift({0}, {1})", np.right_shift),
    "invert": Row(1, TypeRule.BITWISE, "is_same<{T}, bool> ? !{0} : ~{0}", np.invert),
    # NaN on either side gives NaN.
    "maximum": Row(2, TypeRule.ANY, "{0} > {1} || {0} != {0} ? {0} : {1}", np.maximum),
    "minimum": Row(2, TypeRule.ANY, "{0} < {1} || {0} != {0} ? {0} : {1}", np.minimum),
    "where": Row(3, TypeRule.SELECTION, "{0} ? {1} : {2}", np.where),
    **ACTIVATION_ROWS,
}
