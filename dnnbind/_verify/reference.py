"""What a call should give, in float64, and how far a result may lie from that."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import dnnbind as db
from dnnbind._core.dtypes import FLOATS, Array
from dnnbind._verify.calls import Call, map_arrays
from dnnbind._verify.convolutions import FORWARD

#: Relative to the largest value. TF32, at 5e-4, is far outside float32's.
TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 5e-6, "float64": 1e-13}
_TF32_TOLERANCE = 4e-3
# From so many multiply-adds on, a float32 gradient may use an FFT or Winograd engine.
_MAY_TRANSFORM, _TRANSFORM_SLACK = 1 << 26, 10
# About the largest of the standard normal values that `beta` multiplies.
_START_SCALE = 4
_PAD_MODES = {
    "constant": "constant",
    "replicate": "edge",
    "reflect": "symmetric",
    "reflect101": "reflect",
    "wrap": "wrap",
}

#: Computes ``operation(**arguments)`` for float64 operands, and returns NumPy arrays.
Evaluator = Callable[..., Any]


class Expected(NamedTuple):
    """A call's results, and the magnitude to which errors are relative."""

    values: tuple[Array, ...]
    scale: float


def on_the_cpu(operation: Callable[..., Any], **arguments: Any) -> Any:
    """The `Evaluator` that needs no other library."""
    with db.options(device="cpu"):
        result = operation(**arguments)
    return (
        tuple(map(np.asarray, _present(result)))
        if isinstance(result, tuple)
        else np.asarray(result)
    )


def expected(call: Call, evaluate: Evaluator = on_the_cpu) -> Expected:
    """Return the results in float64. The evaluator gets no epilogue and no border mode."""
    arguments = map_arrays(_widened, call.arrays) | call.keywords
    if call.operation is db.filter2d:
        return Expected((_filtered(evaluate, **arguments),), call.least_scale)
    is_layer = call.operation in (*FORWARD, db.conv_transpose)
    bias, residual, activation = (
        arguments.pop(name, None) if is_layer else None
        for name in ("bias", "residual", "activation")
    )
    beta = arguments.pop("beta", 0)
    result = evaluate(call.operation, **arguments)
    first, *others = _present(result)
    terms = [first]
    if bias is not None:
        terms.append(bias.reshape(-1, *[1] * (first.ndim - 2)))
    if residual is not None:
        terms.append(residual)
    total: Any = sum(terms[1:], first)
    scale = max(call.least_scale, *(float(abs(_real(term)).max()) for term in terms))
    if beta:
        total, scale = total + beta * _widened(call.start), scale + _START_SCALE
    if activation:
        total = evaluate(db.activation, x=total, name=activation)
    return Expected((total, *others), scale)


def tolerance(call: Call, dtype: str, tf32: bool = False) -> float:
    """Return the largest relative error that is allowed."""
    if dtype != "float32":
        return TOLERANCE[dtype]
    bound = _TF32_TOLERANCE if tf32 else TOLERANCE[dtype]
    if call.start is not None and "dy" in call.arrays:
        multiply_adds = call.arrays["dy"].size * call.arrays.get("w", call.start)[0].size
        bound *= _TRANSFORM_SLACK if multiply_adds >= _MAY_TRANSFORM else 1
    return bound


def relative_error(result: Any, wanted: Expected, dtype: str) -> float:
    """Return the largest error. A NaN, or a wrong shape, dtype or index, is an infinite one."""
    worst, results = 0.0, _present(result)
    if len(results) != len(wanted.values):
        return math.inf
    for i, (actual, values) in enumerate(zip(map(np.asarray, results), wanted.values, strict=True)):
        is_exact = values.dtype.kind in "bi"
        # A batch's statistics are the only results in the type of the sums.
        floats = (dtype, "float32") if i and dtype != "float64" else (dtype,)
        if actual.shape != values.shape or actual.dtype.name not in (
            [values.dtype.name] if is_exact else floats
        ):
            return math.inf
        with np.errstate(all="ignore"):  # a wrong result may hold any bits
            error = float(abs(_real(actual) - values).max())
        if math.isnan(error) or (is_exact and error):
            return math.inf
        scale = max(wanted.scale, float(abs(values).max())) if i and not is_exact else wanted.scale
        worst = max(worst, error / scale)
    return worst


def _present(result: Any) -> list[Any]:
    """Return a call's results, without the gaps for gradients that it lacks."""
    return [each for each in result if each is not None] if isinstance(result, tuple) else [result]


def _real(array: Array) -> Array:
    return array.astype(np.float64)


def _widened(array: Any) -> Array:
    return np.asarray(array, np.float64 if array.dtype.name in FLOATS else None)


def _filtered(
    evaluate: Evaluator, image: Array, kernel: Array, border: str, value: float, dtype: str
) -> Array:
    """Pad each channel and convolve it, which any evaluator can."""
    planes = image.astype(np.float64).transpose(2, 0, 1)[:, None]
    margins = [(0, 0), (0, 0), *((taps // 2, (taps - 1) // 2) for taps in kernel.shape)]
    mode: Any = _PAD_MODES[border]
    fill: Any = {"constant_values": value} if border == "constant" else {}
    sums: Array = evaluate(db.conv2d, x=np.pad(planes, margins, mode, **fill), w=kernel[None, None])
    return sums[:, 0].transpose(1, 2, 0)
