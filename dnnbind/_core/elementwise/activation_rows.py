"""The elementwise table's rows for the activations and their gradients."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from dnnbind._core.dtypes import Array
from dnnbind._core.elementwise.error_function import erfc
from dnnbind._core.elementwise.row import Row, TypeRule

# The tanh form of GELU is x * sigmoid(FACTOR * (x + CUBE * x**3)).
_TANH_GELU_FACTOR, _TANH_GELU_CUBE = math.sqrt(8 / math.pi), 0.044715


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _sigmoid_slope(x: Array) -> Any:
    tail = np.exp(-abs(x))
    return tail / (1 + tail) ** 2


def _normal_cdf(x: Array) -> Any:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def _gelu_gradient(dy: Array, x: Array) -> Any:
    return dy * (_normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(math.tau))


def _tanh_gelu_exponent(x: Array) -> Any:
    return _TANH_GELU_FACTOR * x * (1 + _TANH_GELU_CUBE * x * x)


def _tanh_gelu_gradient(dy: Array, x: Array) -> Any:
    x = np.clip(x, -40, 40)  # the slope is 0 or 1 from here on, and x**3 must not overflow
    exponent, rise = _tanh_gelu_exponent(x), _TANH_GELU_FACTOR * (1 + 3 * _TANH_GELU_CUBE * x * x)
    return dy * (_sigmoid(exponent) + x * _sigmoid_slope(exponent) * rise)


def _mish_gradient(dy: Array, x: Array) -> Any:
    gate = np.tanh(np.logaddexp(x, 0))
    return dy * (gate + x * _sigmoid(x) * (1 - gate * gate))


_unary = functools.partial(Row, 1, TypeRule.FLOATING)
_binary = functools.partial(Row, 2, TypeRule.FLOATING)
_ternary = functools.partial(Row, 3, TypeRule.FLOATING)

ACTIVATION_ROWS: dict[str, Row] = {
    # The activations' comparisons are written so that NaN stays NaN.
    "relu": _unary("{0} < 0 ? {T}(0) : {0}", lambda x: np.maximum(x, 0)),
    "relu6": _unary("{0} < 0 ? {T}(0) : {0} > 6 ? {T}(6) : {0}", lambda x: np.clip(x, 0, 6)),
    "leaky_relu": _binary("{0} < 0 ? {1} * {0} : {0}", lambda x, a: np.where(x < 0, a * x, x)),
    "elu": _binary(
        "{0} < 0 ? {1} * expm1({0}) : {0}", lambda x, a: np.where(x < 0, a * np.expm1(x), x)
    ),
    "hardsigmoid": _unary("hard_sigmoid({0})", lambda x: np.clip(x + 3, 0, 6) / 6),
    "hardswish": _unary("{0} * hard_sigmoid({0})", lambda x: x * (np.clip(x + 3, 0, 6) / 6)),
    # Above 20 it is x itself, as in PyTorch.
    "softplus": _unary(
        "{0} > 20 ? {0} : log1p(exp({0}))", lambda x: np.where(x > 20, x, np.logaddexp(x, 0))
    ),
    "mish": _unary("{0} * mish_gate({0})", lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "sigmoid": _unary("sigmoid({0})", _sigmoid),
    "tanh": _unary("tanh({0})", np.tanh),
    "silu": _unary("{0} * sigmoid({0})", lambda x: x * _sigmoid(x)),
    "gelu": _unary("{0} * normal_cdf({0})", lambda x: x * _normal_cdf(x)),
    # For float32 that is then rounded to a half type.
    "rough_gelu": _unary("{0} * rough_normal_cdf({0})", lambda x: x * _normal_cdf(x)),
    "rough_silu": _unary(
        "quick_divide({0}, 1 + quick_exp2(-1.44269504f * {0}))", lambda x: x * _sigmoid(x)
    ),
    "rough_hardswish": _unary(
        "{0} * __saturatef(fmaf({0}, 1.0f / 6, 0.5f))", lambda x: x * (np.clip(x + 3, 0, 6) / 6)
    ),
    "gelu_tanh": _unary(
        "{0} * sigmoid(tanh_gelu_exponent({0}))", lambda x: x * _sigmoid(_tanh_gelu_exponent(x))
    ),
    # The gradients take dy, x and any parameter. NaN gets the slope that PyTorch gives it.
    "relu_backward": _binary("{1} <= 0 ? {T}(0) : {0}", lambda dy, x: np.where(x <= 0, 0, dy)),
    "relu6_backward": _binary(
        "{1} <= 0 || {1} >= 6 ? {T}(0) : {0}", lambda dy, x: np.where((x <= 0) | (x >= 6), 0, dy)
    ),
    "leaky_relu_backward": _ternary(
        "{1} > 0 ? {0} : {2} * {0}", lambda dy, x, a: np.where(x > 0, dy, a * dy)
    ),
    "elu_backward": _ternary(
        "{1} <= 0 ? {0} * {2} * exp({1}) : {0}",
        lambda dy, x, a: np.where(x <= 0, dy * a * np.exp(x), dy),
    ),
    "hardsigmoid_backward": _binary(
        "fabs({1}) < 3 ? {0} * {T}(1.0 / 6) : {T}(0)", lambda dy, x: np.where(abs(x) < 3, dy / 6, 0)
    ),
    "hardswish_backward": _binary(
        "{1} <= -3 ? {T}(0) : {1} < 3 ? {0} * ({1} * {T}(1.0 / 3) + {T}(0.5)) : {0}",
        lambda dy, x: np.where(x <= -3, 0, np.where(x < 3, dy * (x / 3 + 0.5), dy)),
    ),
    "softplus_backward": _binary(
        "{1} > 20 ? {0} : {0} * sigmoid({1})", lambda dy, x: np.where(x > 20, dy, dy * _sigmoid(x))
    ),
    "mish_backward": _binary("{0} * mish_slope({1})", _mish_gradient),
    "gelu_tanh_backward": _binary("{0} * tanh_gelu_slope({1})", _tanh_gelu_gradient),
    "sigmoid_backward": _binary("{0} * sigmoid_slope({1})", lambda dy, x: dy * _sigmoid_slope(x)),
    "tanh_backward": _binary(
        "{0} * (4 * sigmoid_slope(2 * {1}))", lambda dy, x: dy * (4 * _sigmoid_slope(2 * x))
    ),
    "silu_backward": _binary(
        "{0} * silu_slope({1})", lambda dy, x: dy * (_sigmoid(x) + x * _sigmoid_slope(x))
    ),
    "gelu_backward": _binary("{0} * (normal_cdf({1}) + {1} * normal_pdf({1}))", _gelu_gradient),
}
