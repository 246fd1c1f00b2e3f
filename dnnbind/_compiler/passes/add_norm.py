"""A residual addition before a layer norm, which the norm does as it loads."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.passes.matching import inputs_at, operation_of
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.problems.norm import AddNormProblem, NormProblem


def fuse_adds_into_norms(graph: Graph) -> None:
    """Let a norm take in the sum that it reads, and store that too if later nodes read it."""
    for node in graph.nodes():
        if type(node.problem) is not NormProblem or not node.problem.norm.is_layer_norm:
            continue
        total = node.named["x"]
        add = graph.producer(total.value)
        if not (
            add and operation_of(add) and total.is_whole and total.value.role is Role.TEMPORARY
        ):
            continue
        operation = (inputs := inputs_at(add, total)) and operation_of(add, inputs)
        if not (operation and operation.name == "add" and graph.can_delay(add, node)):
            continue
        terms = [each for each in operation.arguments if isinstance(each, Ref)]
        if [each.spec.dtype for each in terms] != [total.spec.dtype] * 2:
            continue
        if node.output.value in (*add.reads, *node.reads):
            continue
        others = [reader for reader in graph.readers(total.value) if reader is not node]
        is_parameter = any(ref.value is total.value for ref in node.inputs[1:])
        if is_parameter or any(graph.position(each) < graph.position(node) for each in others):
            graph.refuse(add, node, "the sum is read before the norm")
            continue
        x, residual = sorted(terms, key=lambda each: each.is_broadcast)
        fields = node.fields | {"x": x, "residual": residual, "total": total if others else None}
        fused = node.becoming(AddNormProblem, node.scalars, **fields)
        graph.replace(node, fused.called(*add.names, *node.names))
        if others:
            graph.remove(add)
