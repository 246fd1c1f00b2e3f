"""Writes to an argument or to state that a later write replaces, as in ``x *= 2; x += 1``."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Ref


def rename_overwritten(graph: Graph) -> None:
    """Send such a write to a temporary instead, which other passes can then fuse away."""
    for node in graph.nodes():
        if len(node.outputs) != 1 or node.problem.accumulates:
            continue
        written = node.output
        if not graph.is_immutable(written.value) and (readers := _until_overwritten(graph, node)):
            new = Ref.new(written.spec)
            changes = {node: node.on([*node.inputs, new])}
            for reader in readers:
                inputs = [new if ref.same_as(written) else ref for ref in reader.inputs]
                changes[reader] = reader.on([*inputs, *reader.outputs])
            graph.update(changes)


def _until_overwritten(graph: Graph, node: Node) -> list[Node] | None:
    """Return the readers of a node's output, if they see just that view until it is replaced."""
    written, start, readers = node.output, graph.position(node), []
    users = {*graph.readers(written.value), *graph.writers(written.value)}
    for user in sorted((u for u in users if graph.position(u) > start), key=graph.position):
        refs = (ref for ref in user.refs if ref.value is written.value)
        if user.problem.accumulates or not all(map(written.same_as, refs)):
            return None
        readers += [user] * (written.value in user.reads)
        if written.value in user.writes:
            return readers
    return None
