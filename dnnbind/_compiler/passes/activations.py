"""Activations that are spelled out, as exporters leave them."""

from __future__ import annotations

import functools
import math

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.passes.formulas import formulas_of, maximum, minimum, sigmoid, tolerance
from dnnbind._compiler.passes.matching import operation_of
from dnnbind._compiler.passes.polynomials import ANY, Polynomial, X, function
from dnnbind._core.elementwise.activations import activate
from dnnbind._core.elementwise.expression import inputs_for

# The rows that no pattern ends in, and that are common.
_NEVER_LAST = "add", "subtract"


@functools.cache
def _patterns() -> list[tuple[str, Polynomial]]:
    def clips(x: Polynomial, high: float) -> tuple[Polynomial, Polynomial]:
        return minimum(maximum(x, 0), high), maximum(minimum(x, high), 0)

    hard_sigmoids = *(each / 6 for each in clips(X + 3, 6)), *clips(X / 6 + 0.5, 1)
    softpluses = function("softplus", X), function("log", 1 + function("exp", X))
    cubic = math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)
    is_positive = function("greater", X, 0), function("greater_equal", X, 0)
    return [
        ("relu", maximum(X, 0)),
        *(("relu6", each) for each in clips(X, 6)),
        *(("leaky_relu", function("where", each, X, ANY * X)) for each in is_positive),
        ("sigmoid", sigmoid(X)),
        ("silu", X * sigmoid(X)),
        *(("hardsigmoid", each) for each in hard_sigmoids),
        *(("hardswish", X * each) for each in hard_sigmoids),
        ("gelu", 0.5 * X * (1 + function("erf", X / math.sqrt(2)))),
        ("gelu_tanh", 0.5 * X * (1 + function("tanh", cubic))),
        *(("mish", X * function("tanh", each)) for each in softpluses),
    ]


def recognize_activations(graph: Graph) -> None:
    """Replace each such formula by its activation, which an epilogue can then take."""
    for node in graph.nodes(backwards=True):
        operation = operation_of(node)
        is_plain = operation and (operation.activation or operation.name in _NEVER_LAST)
        if not (is_plain or node.is_copy):
            _recognize(graph, node)


def _recognize(graph: Graph, node: Node) -> None:
    for formula in formulas_of(graph, node):
        for name, pattern in _patterns():
            parameters = formula.polynomial.match(pattern, tolerance(formula.x.spec.dtype))
            if parameters is not None:
                activation = (name, parameters[0]) if parameters else name
                expression = activate(activation, *inputs_for(formula.x.spec))
                graph.replace(
                    node, node.computing(expression, [formula.x], node.output).called(name)
                )
                return
