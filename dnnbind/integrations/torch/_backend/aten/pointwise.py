"""Arithmetic, comparisons and activations. Operands are promoted as in PyTorch."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

import dnnbind as db
from dnnbind import Tensor
from dnnbind.integrations.torch._backend.aten.table import (
    HALVES,
    Call,
    aten,
    cast,
    require,
    widened,
)
from dnnbind.integrations.torch._memory import DTYPES


def _promoting(function: Callable[..., Any], *names: str) -> None:
    """Enter a function whose operands all take the result's dtype."""
    aten(*names)(lambda call, *operands: function(*(cast(x, call.dtype) for x in operands)))


def _both(name: str) -> list[str]:
    return [f"{name}.Tensor", f"{name}.Scalar"]


for _name in ("abs", "ceil", "cos", "cosh", "erf", "exp", "expm1", "floor", "log", "log1p"):
    _promoting(getattr(db, _name), _name)
for _name in ("reciprocal", "round", "rsqrt", "sin", "sinh", "sqrt", "tan", "trunc"):
    _promoting(getattr(db, _name), _name)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _promoting(getattr(db, f"arc{_name}"), f"a{_name}")
for _name in ("and", "or", "xor"):
    _promoting(getattr(operator, f"__{_name}__"), *_both(f"bitwise_{_name}"))
_promoting(operator.invert, "bitwise_not")
_promoting(db.negative, "neg")
_promoting(db.maximum, "maximum", "clamp_min", "clamp_min.Tensor")
_promoting(db.minimum, "minimum", "clamp_max", "clamp_max.Tensor")
_promoting(db.floor_divide, "floor_divide")
_promoting(db.remainder, *_both("remainder"))
_promoting(db.fmod, *_both("fmod"))
_promoting(db.power, "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
_promoting(db.logical_and, "logical_and")
_promoting(db.logical_or, "logical_or")
_promoting(db.logical_not, "logical_not")
_promoting(db.not_equal, "logical_xor")
aten("isnan")(lambda call, x: db.isnan(x))
aten("isinf")(lambda call, x: db.equal(db.abs(x), math.inf))
aten("sign")(lambda call, x: cast(x > 0, call.dtype) - cast(x < 0, call.dtype))


def _comparing(function: Callable[..., Any], name: str) -> None:
    def example(x: Any) -> Any:
        """Only a tensor's dtype counts, and whether it has axes."""
        if not isinstance(x, Tensor):
            return x
        return torch.empty([0][: x.ndim], dtype=getattr(torch, x.dtype.name), device="meta")

    @aten(*_both(name))
    def compare(call: Call, a: Any, b: Any) -> Any:
        dtype = DTYPES[torch.result_type(example(a), example(b))]
        return function(cast(a, dtype), cast(b, dtype))


_comparing(db.equal, "eq")
_comparing(db.not_equal, "ne")
_comparing(db.less, "lt")
_comparing(db.less_equal, "le")
_comparing(db.greater, "gt")
_comparing(db.greater_equal, "ge")


def _arithmetic(function: Callable[..., Any], call: Call, a: Any, b: Any, alpha: float = 1) -> Any:
    """Beside half types, neither a wider tensor without axes nor ``b * alpha`` is rounded."""
    scalars = [x for x in (a, b) if isinstance(x, Tensor) and not x.ndim and x.dtype != call.dtype]
    dtype = "float32" if call.dtype in HALVES and (scalars or alpha != 1) else call.dtype
    a, b, alpha = (cast(each, dtype) for each in (a, b, alpha))
    return function(a, b if alpha == 1 else b * alpha).to(dtype=call.dtype)


@aten(*_both("add"))
def _add(call: Call, a: Any, b: Any, alpha: float = 1) -> Any:
    return _arithmetic(db.logical_or if call.dtype == "bool" else db.add, call, a, b, alpha)


@aten(*_both("sub"))
def _subtract(call: Call, a: Any, b: Any, alpha: float = 1) -> Any:
    return _arithmetic(db.subtract, call, a, b, alpha)


@aten(*_both("rsub"))
def _subtract_from(call: Call, a: Any, b: Any, alpha: float = 1) -> Any:
    return _arithmetic(db.subtract, call, b, a, alpha)


@aten(*_both("mul"))
def _multiply(call: Call, a: Any, b: Any) -> Any:
    return _arithmetic(db.logical_and if call.dtype == "bool" else db.multiply, call, a, b)


@aten(*_both("div"), *_both("true_divide"), "div.Tensor_mode", "div.Scalar_mode")
def _divide(call: Call, a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if not rounding_mode:
        return _arithmetic(db.divide, call, a, b)
    a, b = cast(a, call.dtype), cast(b, call.dtype)
    if rounding_mode == "floor":
        return db.floor_divide(a, b)
    if "int" in call.dtype:
        return db.floor_divide(a - db.fmod(a, b), b)
    return db.trunc(db.divide(a, b))


@aten("addcmul")
def _add_product(call: Call, x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Any:
    x, a, b = (widened(cast(each, call.dtype)) for each in (x, a, b))
    return (x + a * b * cast(value, call.dtype)).to(dtype=call.dtype)


@aten("clamp", "clamp.Tensor")
def _clamp(call: Call, x: Tensor, min: Any = None, max: Any = None) -> Any:
    return db.clip(*(cast(each, call.dtype) for each in (x, min, max)))


@aten("where.self")
def _where(call: Call, condition: Tensor, a: Any, b: Any) -> Any:
    return db.where(condition, cast(a, call.dtype), cast(b, call.dtype))


@aten(*_both("masked_fill"))
def _masked_fill(call: Call, x: Tensor, mask: Tensor, value: Any) -> Any:
    return _where(call, mask, value, x)


# ---- Activations

for _name in ("sigmoid", "tanh", "silu", "mish", "hardsigmoid", "hardswish"):
    _promoting(lambda x, name=_name: db.activation(x, name), _name)
_promoting(lambda x: db.maximum(x, 0) if x.dtype.kind in "iu" else db.activation(x, "relu"), "relu")


@aten("gelu")
def _gelu(call: Call, x: Tensor, *, approximate: str = "none") -> Any:
    return db.activation(x, "gelu_tanh" if approximate == "tanh" else "gelu")


@aten("hardtanh")
def _hardtanh(call: Call, x: Tensor, low: float = -1, high: float = 1) -> Any:
    return db.activation(x, "relu6") if (low, high) == (0, 6) else _clamp(call, x, low, high)


@aten("leaky_relu")
def _leaky_relu(call: Call, x: Tensor, slope: float = 0.01) -> Any:
    return db.activation(x, ("leaky_relu", slope))


@aten("_prelu_kernel")
def _prelu(call: Call, x: Tensor, slopes: Tensor) -> Any:
    return db.where(x > 0, x, x * slopes)


@aten("elu")
def _elu(call: Call, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    require(input_scale == 1, "an input_scale of 1")
    result = db.activation(x, ("elu", alpha))
    return result if scale == 1 else result * scale


@aten("softplus")
def _softplus(call: Call, x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    require((beta, threshold) == (1, 20), "softplus's default beta and threshold")
    return db.activation(x, "softplus")


@aten("glu")
def _glu(call: Call, x: Tensor, dim: int = -1) -> Any:
    values, gates = db.split(x, sizes=[x.shape[dim] // 2] * 2, axis=dim)
    return values * db.activation(gates, "sigmoid")
