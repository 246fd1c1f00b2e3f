"""The activations, which any operation can apply to its result, as expression trees."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from dnnbind._core.arguments import choice, real
from dnnbind._core.dtypes import DType, is_half
from dnnbind._core.elementwise.expression import Constant, Expression, apply

#: A name, or a name and a parameter that is not its default.
Activation: TypeAlias = str | tuple[str, float]

#: Each is a row of the elementwise table, and so is its name with ``_backward``.
ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu", "elu", "sigmoid", "hardsigmoid", "tanh", "softplus"),
    *("silu", "hardswish", "gelu", "gelu_tanh", "mish"),
)
#: These have a row with ``rough_`` before their name, for float32 that is rounded to a half type.
_ROUGH = "gelu", "silu", "hardswish"
_DEFAULT_PARAMETERS = {"leaky_relu": 0.01, "elu": 1.0}


def as_activation(argument: str, value: Any) -> Activation:
    """Check a user's activation. Spellings that mean the same give equal results."""
    if not isinstance(value, tuple | list):
        return choice(argument, value, ACTIVATIONS)
    if len(value) != 2 or not isinstance(value[0], str) or value[0] not in _DEFAULT_PARAMETERS:
        raise ValueError(
            f"{argument} must be a name, ('leaky_relu', slope) or ('elu', alpha), not {value!r}"
        )
    name, parameter = value[0], real(f"the parameter of {argument}", value[1])
    if not math.isfinite(parameter):
        raise ValueError(f"the parameter of {argument} must be finite, not {value!r}")
    return name if parameter == _DEFAULT_PARAMETERS[name] else (name, parameter)


def activate(activation: Activation | None, x: Expression) -> Expression:
    """Return the activation of `x`; without one, `x`."""
    return x if activation is None else _row(activation, "", x)


def activate_for(dtype: DType, activation: Activation | None, x: Expression) -> Expression:
    """Like `activate`, but only as accurate as a result of `dtype` needs, where that is quicker."""
    is_rough = is_half(dtype) and activation in _ROUGH
    return activate(f"rough_{activation}" if is_rough else activation, x)


def activation_gradient(activation: Activation | None, dy: Expression, x: Expression) -> Expression:
    """Return `dy` times the activation's slope at `x`."""
    return dy if activation is None else _row(activation, "_backward", dy, x)


def _row(activation: Activation, suffix: str, *arguments: Expression) -> Expression:
    """The parameter is compiled in: a network has few of them, and epilogues take no scalars."""
    if isinstance(activation, str):
        name, parameter = activation, _DEFAULT_PARAMETERS.get(activation)
    else:
        name, parameter = activation
    constants = [] if parameter is None else [Constant(parameter, arguments[-1].dtype)]
    return apply(name + suffix, *arguments, *constants)
