"""What ``fold=True`` does at the start of each call: the work on weights that may have changed.

The passes take such weights for constants, and fold and repack them. Here that work becomes part of
the program. It would be hundreds of small launches, so those that are independent form a batch.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Role, Value
from dnnbind._core.problems.elementwise import ElementwiseBatchProblem, ElementwiseProblem
from dnnbind._core.problems.rearrange import ConcatProblem


def weight_updates(graph: Graph) -> list[Node]:
    """Return the nodes that a call starts with. What they read and write is a constant no more."""
    #: How many nodes lie between a value and the weights, at most.
    depths: dict[Value, int] = dict.fromkeys(graph.constants.borrowed if graph.constants else (), 0)
    levels: dict[int, list[Node]] = collections.defaultdict(list)
    for value in depths:
        value.role = Role.EXTERNAL
    for node in graph.nodes():
        if node.output.value.role is Role.CONSTANT and not depths.keys().isdisjoint(node.reads):
            depth = 1 + max(depths.get(value, 0) for value in node.reads)
            levels[depth] += _as_copies(node)
            for value in node.writes:
                value.role, depths[value] = Role.TEMPORARY, depth
    return [node for depth in sorted(levels) for node in _batched(levels[depth])]


def _as_copies(node: Node) -> list[Node]:
    if not isinstance(node.problem, ConcatProblem):
        return [node]
    pieces = zip(node.inputs, node.problem.pieces, strict=True)
    whole = node.output
    return [
        node.copying(source, whole._replace(offset=whole.offset + offset, spec=target), "concat")
        for source, (_, target, offset) in pieces
    ]


def _batched(nodes: Sequence[Node]) -> list[Node]:
    parts = {n: n.problem for n in nodes if isinstance(n.problem, ElementwiseProblem)}
    if len(parts) < 2:
        return list(nodes)
    problem = ElementwiseBatchProblem(tuple(parts.values()), tuple(len(n.scalars) for n in parts))
    refs = (*(ref for node in parts for ref in node.inputs), *(node.output for node in parts))
    scalars = tuple(scalar for node in parts for scalar in node.scalars)
    first, names = next(iter(parts)), ("update of weights",) * len(parts)
    batch = Node(problem, refs, scalars, first.policy, names, first.line)
    return [batch, *(node for node in nodes if node not in parts)]
