"""Layer and RMS norms that are spelled out."""

from __future__ import annotations

import functools

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.passes.formulas import after_reductions, formulas_of, maximum, tolerance
from dnnbind._compiler.passes.polynomials import ANY, Polynomial, X, function
from dnnbind._core.problems.norm import Norm, NormProblem


@functools.cache
def _patterns() -> list[tuple[bool, Polynomial]]:
    """Return each with whether it subtracts the mean. `ANY` is eps."""
    mean, mean_square = function("mean", X), function("mean", X**2)
    variances = [function("mean", (X - mean) ** 2), function("var", X), mean_square - mean**2]
    variances.append(maximum(variances[-1], 0))  # Flax's and Keras's
    forms = [(True, X - mean, each) for each in variances] + [(False, X, mean_square)]
    return [
        (centered, deviation * (spread + eps) ** -0.5)
        for centered, deviation, spread in forms
        for eps in (ANY, 0)
    ]


def recognize_norms(graph: Graph) -> None:
    """Replace each such formula by a norm. Its scale and bias join it as an epilogue."""
    for node in after_reductions(graph):
        _recognize(graph, node)


def _recognize(graph: Graph, node: Node) -> None:
    for formula in formulas_of(graph, node):
        x, axes = formula.x, formula.axes
        for centered, pattern in _patterns() if axes else ():
            eps = formula.polynomial.match(pattern, tolerance(x.spec.dtype))
            if axes and eps is not None and sum(eps) >= 0:
                norm = Norm(x.shape, axes, axes, centered)
                fields = {"norm": norm, "x": x, "scale": None, "bias": None, "result": node.output}
                new = node.becoming(NormProblem, (float(sum(eps)),), **fields)
                graph.replace(node, new.called("layer_norm" if centered else "rms_norm"))
                return
