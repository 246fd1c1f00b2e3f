"""Group norms that are spelled as a reshape, an instance norm and a reshape, as exporters do."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Ref
from dnnbind._core.dtypes import widen
from dnnbind._core.problems.norm import Norm, NormProblem

_NEUTRAL = {"scale": 1, "bias": 0}


def recognize_group_norms(graph: Graph) -> None:
    """Give such a norm the channels that its readers see, so that any layout and epilogue fits."""
    for node in graph.nodes():
        problem = node.problem
        if type(problem) is not NormProblem or not graph.producer(node.output.value):
            continue
        norm = problem.norm
        is_instance_norm = len(norm.shape) > len(problem.x.shape) and norm.shape[2] == 1
        if not (is_instance_norm and (seen := _as_read(graph, node.output))):
            continue
        (batch, groups), (_, channels, *size) = norm.shape[:2], seen.shape
        x = node.named["x"].reshaped(seen.shape)
        if x and not channels % groups and _has_neutral_parameters(graph, node):
            shape = batch, groups, channels // groups, *size
            new = Norm(shape, tuple(range(2, len(shape))), (1, 2), activation=norm.activation)
            graph.replace(node, node.changed(norm=new, x=x, scale=None, bias=None, result=seen))


def _as_read(graph: Graph, result: Ref) -> Ref | None:
    """Return a reader's view that keeps the batch, and regroups the rest into more channels."""
    for ref in (ref for node in graph.readers(result.value) for ref in node.inputs):
        if ref.value is result.value and ref.spec.size == result.spec.size and len(ref.shape) > 1:
            has_more = ref.shape[0] == result.shape[0] and ref.shape[1] >= result.shape[1]
            if has_more and (view := result.reshaped(ref.shape)) and view.same_as(ref):
                return ref if ref.shape != result.shape and ref.spec.size else None
    return None


def _has_neutral_parameters(graph: Graph, node: Node) -> bool:
    for name, neutral in _NEUTRAL.items():
        if ref := node.named.get(name):
            if not graph.constants or not graph.is_known(ref.value):
                return False
            if (widen(graph.constants.read(graph, ref)) != neutral).any():
                return False
    return True
