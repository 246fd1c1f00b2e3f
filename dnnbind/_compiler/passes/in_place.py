"""Results that go straight to where a copy or a concatenation would put them.

This pass makes values mutable, which others leave alone, so it runs last.
"""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Ref, Role, Value
from dnnbind._core.problems.conv import ConvProblem
from dnnbind._core.problems.rearrange import ConcatProblem


def write_in_place(graph: Graph) -> None:
    """Move the source of each copy, and the inputs of each concatenation, into their target."""
    # Each element of these is written once, and read only afterwards.
    settled = {
        value
        for node in graph.nodes()
        for value in node.writes
        if value.role is Role.RESULT or (value.role is Role.TEMPORARY and graph.producer(value))
    }
    # From the end, so that a target is in its own final place first.
    for node in graph.nodes(backwards=True):
        if node.is_copy:
            _forward(graph, node, settled)
        elif isinstance(node.problem, ConcatProblem):
            _split(graph, node, node.problem, settled)


def _forward(graph: Graph, copy: Node, settled: set[Value]) -> None:
    if changes := _moved(graph, copy, copy.inputs[0], copy.output, settled):
        graph.update(changes)
        graph.remove(copy)


def _moved(
    graph: Graph, copy: Node, source: Ref, target: Ref, settled: set[Value]
) -> dict[Node, Node] | None:
    """Return the nodes that use a copy's source, as they would use its target instead."""
    producer = graph.producer(source.value)
    if not (producer and source.is_whole and source.value.role is Role.TEMPORARY):
        return None
    readers = [node for node in graph.readers(source.value) if node is not copy]
    if target.value not in settled:
        start, stop = graph.position(producer), graph.position(copy)
        users = graph.readers(target.value) + graph.writers(target.value)
        if readers or any(start <= graph.position(node) < stop for node in users):
            return None
    if not target.spec.has_strides(source.spec.strides):
        # cuDNN may need its input packed, and no kernel is as quick as a copy at transposing.
        is_read_by_cudnn = any(isinstance(node.problem, ConvProblem) for node in readers)
        if is_read_by_cudnn or target.innermost != source.innermost:
            return None
    return graph.rebased([producer, *readers], source, target)


def _split(graph: Graph, node: Node, problem: ConcatProblem, settled: set[Value]) -> None:
    """One launch copies any number of inputs, so all but one must go in place."""
    whole, stride = node.output, problem.result.strides[problem.axis]
    pieces = [
        (source, whole.restrided(source.shape, whole.spec.strides, start * stride))
        for source, start in zip(node.inputs, problem.starts, strict=False)
        if source.spec.size
    ]
    if len({source.value for source, _ in pieces}) < len(pieces):
        return
    left = [each for each in pieces if not _moved(graph, node, *each, settled)]
    if len(left) > 1 or len(left) == len(pieces) or whole.value not in settled:
        return
    copies = [node.copying(*each, "concat") for each in pieces]
    for copy in copies:
        graph.insert(copy, before=node)
    graph.remove(node)
    for copy in copies:
        _forward(graph, copy, settled)
