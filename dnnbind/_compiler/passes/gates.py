"""A gate before a dense layer, as in squeeze-and-excite, which the layer applies as it loads."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.passes.matching import inputs_at, operation_of
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.dtypes import is_half
from dnnbind._core.problems.linear import GatedLinearProblem, LinearProblem


def fuse_gates(graph: Graph) -> None:
    """Let a dense layer take in the product of its input with a vector for each image."""
    for node in graph.nodes():
        if type(node.problem) is not LinearProblem or not is_half(node.problem.x.dtype):
            continue
        gated = node.named["x"]
        product = graph.producer(gated.value)
        if not (product and operation_of(product) and gated.value.role is Role.TEMPORARY):
            continue
        if sum(ref.value is gated.value for ref in node.refs) > 1 or not graph.only_reader(gated):
            continue
        operation = (inputs := inputs_at(product, gated)) and operation_of(product, inputs)
        if not (operation and operation.name == "multiply" and graph.can_delay(product, node)):
            continue
        arrays = [each for each in operation.arguments if isinstance(each, Ref)]
        if len(arrays) < 2 or node.output.value in product.reads:
            continue
        x, gate = sorted(arrays, key=lambda each: each.is_broadcast)
        is_alike = x.spec.has_strides(gated.spec.strides) and gate.innermost == x.innermost
        if is_alike and gate.is_broadcast and x.spec.dtype == gate.spec.dtype == gated.spec.dtype:
            fused = node.becoming(GatedLinearProblem, **node.fields | {"x": x, "gate": gate})
            graph.replace(node, fused.called(*product.names, *node.names))
