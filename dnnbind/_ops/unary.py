"""Mathematical functions of one array, element by element."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dnnbind._core.arguments import integer
from dnnbind._core.elementwise.expression import Constant, apply, inputs_for
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import EXACT, FLOAT, NUMBER, Operation
from dnnbind._ops.elementwise_schemas import Elementwise, problem_for
from dnnbind._tensor.literals import integer_range


def abs(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the absolute values, for any dtype but float8. The lowest integer stays as it is.

    >>> db.abs([-2, 3]).tolist()
    [2, 3]
    """
    return dispatch(*_ABS.bind(out, a), out, stream)


def negative(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``-a``, for floats and integers. Unsigned integers wrap round.

    >>> db.negative([0.0, -1.5]).tolist()
    [-0.0, 1.5]
    """
    return dispatch(*_NEGATIVE.bind(out, a), out, stream)


def sign(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return -1, 0 or 1 in the dtype of `a`, for floats and integers. NaN stays NaN.

    >>> db.sign([-2.5, -0.0, 3.0]).tolist()
    [-1.0, 0.0, 1.0]
    """
    return dispatch(*_SIGN.bind(out, a), out, stream)


def sqrt(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the square roots of floats. That of a negative value is NaN.

    >>> db.sqrt([4.0, -1.0]).tolist()
    [2.0, nan]
    """
    return dispatch(*_SQRT.bind(out, a), out, stream)


def rsqrt(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``1 / sqrt(a)``, for floats.

    >>> db.rsqrt([4.0, 0.0]).tolist()
    [0.5, inf]
    """
    return dispatch(*_RSQRT.bind(out, a), out, stream)


def reciprocal(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``1 / a``, for floats.

    >>> db.reciprocal([4.0, -0.0]).tolist()
    [0.25, -inf]
    """
    return dispatch(*_RECIPROCAL.bind(out, a), out, stream)


def exp(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return e to the power of `a`, for floats.

    >>> db.exp([0.0, -np.inf]).tolist()
    [1.0, 0.0]
    """
    return dispatch(*_EXP.bind(out, a), out, stream)


def expm1(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``exp(a) - 1`` for floats, without losing the digits of a small `a`.

    >>> db.expm1([0.0, -np.inf]).tolist()
    [0.0, -1.0]
    """
    return dispatch(*_EXPM1.bind(out, a), out, stream)


def log(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the natural logarithms of floats. That of a negative value is NaN.

    >>> db.log([1.0, 0.0]).tolist()
    [0.0, -inf]
    """
    return dispatch(*_LOG.bind(out, a), out, stream)


def log1p(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return ``log(1 + a)`` for floats, without losing the digits of a small `a`.

    >>> db.log1p([0.0, -1.0]).tolist()
    [0.0, -inf]
    """
    return dispatch(*_LOG1P.bind(out, a), out, stream)


def erf(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the error function of floats.

    >>> db.erf([0.0, -np.inf]).tolist()
    [0.0, -1.0]
    """
    return dispatch(*_ERF.bind(out, a), out, stream)


def sin(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the sines of floats, which are in radians.

    >>> db.sin([0.0, np.inf]).tolist()
    [0.0, nan]
    """
    return dispatch(*_SIN.bind(out, a), out, stream)


def cos(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the cosines of floats, which are in radians.

    >>> db.cos([0.0, np.inf]).tolist()
    [1.0, nan]
    """
    return dispatch(*_COS.bind(out, a), out, stream)


def tan(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the tangents of floats, which are in radians.

    >>> db.tan([0.0, np.inf]).tolist()
    [0.0, nan]
    """
    return dispatch(*_TAN.bind(out, a), out, stream)


def arcsin(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the inverse sines of floats, in [-pi/2, pi/2]. Outside [-1, 1] they are NaN.

    >>> db.arcsin([0.0, 2.0]).tolist()
    [0.0, nan]
    """
    return dispatch(*_ARCSIN.bind(out, a), out, stream)


def arccos(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the inverse cosines of floats, in [0, pi]. Outside [-1, 1] they are NaN.

    >>> db.arccos([1.0, 2.0]).tolist()
    [0.0, nan]
    """
    return dispatch(*_ARCCOS.bind(out, a), out, stream)


def arctan(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the inverse tangents of floats, in [-pi/2, pi/2].

    >>> db.arctan([0.0, np.nan]).tolist()
    [0.0, nan]
    """
    return dispatch(*_ARCTAN.bind(out, a), out, stream)


def sinh(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the hyperbolic sines of floats.

    >>> db.sinh([0.0, -np.inf]).tolist()
    [0.0, -inf]
    """
    return dispatch(*_SINH.bind(out, a), out, stream)


def cosh(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the hyperbolic cosines of floats.

    >>> db.cosh([0.0, -np.inf]).tolist()
    [1.0, inf]
    """
    return dispatch(*_COSH.bind(out, a), out, stream)


def arcsinh(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the inverse hyperbolic sines of floats.

    >>> db.arcsinh([0.0, -np.inf]).tolist()
    [0.0, -inf]
    """
    return dispatch(*_ARCSINH.bind(out, a), out, stream)


def arccosh(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the inverse hyperbolic cosines of floats. Below 1 they are NaN.

    >>> db.arccosh([1.0, 0.0]).tolist()
    [0.0, nan]
    """
    return dispatch(*_ARCCOSH.bind(out, a), out, stream)


def arctanh(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Return the inverse hyperbolic tangents of floats. Outside [-1, 1] they are NaN.

    >>> db.arctanh([0.0, 1.0, 2.0]).tolist()
    [0.0, inf, nan]
    """
    return dispatch(*_ARCTANH.bind(out, a), out, stream)


def floor(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Round down, in the dtype of `a`. Integers and bool are copied.

    >>> db.floor([-1.5, 1.5]).tolist()
    [-2.0, 1.0]
    """
    return dispatch(*_FLOOR.bind(out, a), out, stream)


def ceil(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Round up, in the dtype of `a`. Integers and bool are copied.

    >>> db.ceil([-1.5, 1.5]).tolist()
    [-1.0, 2.0]
    """
    return dispatch(*_CEIL.bind(out, a), out, stream)


def trunc(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Round towards zero, in the dtype of `a`. Integers and bool are copied.

    >>> db.trunc([-1.5, 1.5]).tolist()
    [-1.0, 1.0]
    """
    return dispatch(*_TRUNC.bind(out, a), out, stream)


def round(a: Any, decimals: int = 0, *, out: Any = None, stream: Any = None) -> Any:
    """Round to so many decimals, half to even, in the dtype of `a`.

    As in NumPy, floats are scaled by a power of ten, rounded and scaled back. Integers change only
    for negative `decimals`, and are exact. The power must fit the type that `a` is computed in.

    >>> db.round([0.5, 1.5, -2.5]).tolist(), db.round([149, 250], -2).tolist()
    ([0.0, 2.0, -2.0], [100, 200])
    """
    return dispatch(_ROUND, (a,), (integer("decimals", decimals),), (), out, stream)


def _describe_round(a: Spec, decimals: int) -> ElementwiseProblem:
    (x,) = inputs_for(a)
    is_float, digits = x.dtype.kind == "f", max(decimals, -decimals)
    if not decimals or (decimals > 0 and not is_float):
        return problem_for(apply("round", x), [a], a.dtype)
    most = int(math.log10(np.finfo(x.dtype).max if is_float else integer_range(x.dtype)[1]))
    if digits > most:
        raise ValueError(
            f"decimals must be at least {-most}{f' and at most {most}' * is_float} for {a.dtype}, "
            f"not {decimals}"
        )
    row = "round_to_fraction" if decimals > 0 else "round_to_multiple"
    power = Constant(float(10**digits) if is_float else 10**digits, x.dtype)
    return problem_for(apply(row, x, power), [a], a.dtype)


_ABS, _FLOOR, _CEIL, _TRUNC = (
    Elementwise(name, EXACT, ["a"]) for name in ("abs", "floor", "ceil", "trunc")
)
_NEGATIVE, _SIGN = (Elementwise(name, NUMBER, ["a"]) for name in ("negative", "sign"))
_SQRT, _RSQRT, _RECIPROCAL, _EXP, _LOG, _ERF, _SIN, _COS = (
    Elementwise(name, FLOAT, ["a"])
    for name in ("sqrt", "rsqrt", "reciprocal", "exp", "log", "erf", "sin", "cos")
)
_EXPM1, _LOG1P, _TAN, _ARCSIN, _ARCCOS, _ARCTAN = (
    Elementwise(name, FLOAT, ["a"])
    for name in ("expm1", "log1p", "tan", "arcsin", "arccos", "arctan")
)
_SINH, _COSH, _ARCSINH, _ARCCOSH, _ARCTANH = (
    Elementwise(name, FLOAT, ["a"]) for name in ("sinh", "cosh", "arcsinh", "arccosh", "arctanh")
)
_ROUND = Operation("round", _describe_round, {"a": EXACT})
