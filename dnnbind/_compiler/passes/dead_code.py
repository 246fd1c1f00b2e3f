"""Work whose results nothing reads."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph


def remove_dead_code(graph: Graph) -> None:
    """Drop the nodes that write only to temporaries without a reader."""
    for node in graph.nodes(backwards=True):
        if graph.is_dead(node):
            graph.remove(node)
