"""Work that is done twice."""

from __future__ import annotations

from collections.abc import Hashable

from dnnbind._compiler.graph import Graph, Position
from dnnbind._compiler.node import Node


def merge_common_subexpressions(graph: Graph) -> None:
    """Let the readers of a repeated node read the first one's results."""
    seen: dict[Hashable, Position] = {}
    for node in graph.nodes():
        if not (all(map(graph.is_immutable, node.reads)) and all(map(graph.producer, node.writes))):
            continue
        # repr tells -0.0 from 0.0, and takes NaN for NaN.
        key = node.problem, node.policy, repr(node.scalars), node.inputs
        first = graph.at(seen.setdefault(key, graph.position(node)))
        if first and first is not node:
            _redirect(graph, node, first)


def _redirect(graph: Graph, repeated: Node, first: Node) -> None:
    same = dict(zip(repeated.writes, first.writes, strict=True))
    readers = {reader for value in same for reader in graph.readers(value)}
    graph.update(
        {
            node: node.on([ref._replace(value=same.get(ref.value, ref.value)) for ref in node.refs])
            for node in readers
        }
    )
