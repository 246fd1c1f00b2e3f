"""Activations on their own, and their gradients."""

from __future__ import annotations

from typing import Any

from dnnbind._core.elementwise.activations import (
    Activation,
    activate,
    activation_gradient,
    as_activation,
)
from dnnbind._core.elementwise.expression import inputs_for
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import FLOAT, Operation
from dnnbind._ops.checks import check_gradient


def activation(x: Any, name: Activation, *, out: Any = None, stream: Any = None) -> Any:
    """Apply a function to each value. NaN stays NaN, and `out` may be `x`.

    `x` is float16, bfloat16, float32 or float64, and the result has its dtype and memory order.
    `name` is ``"relu"``, ``"relu6"``, ``"leaky_relu"``, ``"elu"``, ``"sigmoid"``,
    ``"hardsigmoid"``, ``"tanh"``, ``"softplus"``, ``"silu"``, ``"hardswish"``, ``"mish"``,
    ``"gelu"`` (with the error function) or ``"gelu_tanh"``, each as in PyTorch.
    ``("leaky_relu", slope)`` and ``("elu", alpha)`` replace the defaults 0.01 and 1; on a GPU each
    such number compiles a kernel. Whatever has an `activation` argument takes the same.

    >>> db.activation([-1.0, 2.0, 7.0], "relu6").tolist()
    [0.0, 2.0, 6.0]
    """
    return dispatch(_FORWARD, (x,), (as_activation("name", name),), (), out, stream)


def activation_backward(
    dy: Any, x: Any, name: Activation, *, out: Any = None, stream: Any = None
) -> Any:
    """Return the gradient of ``activation(x, name)``, given its result's, in the order of `dy`.

    `x` is the activation's input. A kink gets the slope that PyTorch gives it. So the result
    of ``"relu"``, ``"relu6"`` or ``"leaky_relu"`` serves as `x` too, which a fused layer needs;
    but not where the slope is negative.

    >>> db.activation_backward([5.0, 5.0, 5.0], [-1.0, 0.0, 2.0], "relu").tolist()
    [0.0, 0.0, 5.0]
    """
    return dispatch(_BACKWARD, (dy, x), (as_activation("name", name),), (), out, stream)


def _describe(x: Spec, name: Activation) -> ElementwiseProblem:
    return ElementwiseProblem.of(activate(name, *inputs_for(x)), [x], x.packed(x.device))


def _describe_gradient(dy: Spec, x: Spec, name: Activation) -> ElementwiseProblem:
    check_gradient(dy, x.shape, "x has")
    gradient = activation_gradient(name, *inputs_for(dy, x))
    return ElementwiseProblem.of(gradient, [dy, x], dy.packed(dy.device))


_FORWARD = Operation("activation", _describe, {"x": FLOAT})
_BACKWARD = Operation("activation_backward", _describe_gradient, {"dy": FLOAT, "x": FLOAT})
