"""Softmaxes that are spelled out."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.passes.formulas import after_reductions, formulas_of, tolerance
from dnnbind._compiler.passes.polynomials import X, function
from dnnbind._core.problems.reduce import SoftmaxProblem


def recognize_softmaxes(graph: Graph) -> None:
    """Replace each ``exp(x - max(x)) / sum(exp(x - max(x)))`` along an axis, or its logarithm."""
    for node in after_reductions(graph):
        _recognize(graph, node)


def _recognize(graph: Graph, node: Node) -> None:
    for formula in formulas_of(graph, node):
        if formula.axes and len(formula.axes) == 1:
            x, (axis,), shifted = formula.x, formula.axes, X - function("max", X)
            total = function("mean", powers := function("exp", shifted)) * x.shape[axis]
            for log, pattern in ((False, powers / total), (True, shifted - function("log", total))):
                if formula.polynomial.match(pattern, tolerance(x.spec.dtype)) is not None:
                    fields = {"dy": None, "a": x, "result": node.output, "axis": axis, "log": log}
                    graph.replace(node, node.becoming(SoftmaxProblem, **fields).called("softmax"))
                    return
