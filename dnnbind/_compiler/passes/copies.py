"""Copies that their readers can do without."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Role
from dnnbind._core.spec import FULL_ALIGNMENT


def remove_copies(graph: Graph) -> None:
    """Let the readers of a copy read its source, where that is no slower."""
    for node in graph.nodes():
        if not (node.is_copy and graph.producer(node.output.value)):
            continue
        readers, (source,) = graph.readers(node.output.value), node.inputs
        is_intact = all(graph.can_delay(node, r) and source.value not in r.writes for r in readers)
        if is_intact and _is_needless(node, len(readers)):
            graph.update(graph.rebased(readers, node.output, source) or {})


def _is_needless(node: Node, readers: int) -> bool:
    """A reader that needs its input packed makes a copy of its own, which is as good once."""
    (source,), target = node.inputs, node.output
    if source.spec.has_strides(target.spec.strides) and source.spec.alignment == FULL_ALIGNMENT:
        return True
    is_coalesced = source.innermost == target.innermost and not source.is_broadcast
    return readers == 1 and is_coalesced and target.value.role is not Role.CONSTANT
