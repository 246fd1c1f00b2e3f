"""Splitting a graph into parts, at the shapes that depend on the values of its inputs.

A value is *known* if it follows from constants, shapes and downloads alone. Known values are
computed anew in each part that needs them, so that they are constants there.

Each other node gets the earliest *time* at which it can run. Odd times are compiled parts. At the
even times between them, values are downloaded, and the operators that wait run eagerly.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from dnnbind.onnx._graph import Graph, Node
from dnnbind.onnx._operators.control import OUTPUT
from dnnbind.onnx._operators.table import Role


@dataclass(frozen=True, eq=False)
class Part:
    """Nodes that run together."""

    nodes: Sequence[Node]
    is_compiled: bool
    #: The values that it takes from earlier parts, and those of them that the host must have.
    arguments: Sequence[int]
    downloads: Collection[int]
    #: The values that later parts or the caller take.
    results: Sequence[int]
    #: The nodes of its shape arithmetic.
    on_host: Collection[Node]


def parts_of(graph: Graph, constants: Collection[int]) -> list[Part]:
    """Return the parts of a graph, in the order in which they run."""
    nodes = _needed(graph.nodes, graph.outputs)
    known, times = _times(nodes, constants)
    on_host = _shape_arithmetic(nodes, known)
    wanted, parts = set(graph.outputs), []
    for time in sorted(set(times.values()), reverse=True):
        own = [node for node in nodes if times.get(node, time) == time]
        fixed = [value for node in own if node in times for value in node.outputs]
        results = [value for value in fixed if value in wanted]
        own = _needed(own, results)
        defined = set(itertools.chain.from_iterable(node.outputs for node in own))
        read = dict.fromkeys(value for node in own for value in node.reads)
        arguments = [value for value in read if value not in defined and value not in constants]
        downloads = {value for node in own for value in node.on_host} - known
        parts.append(Part(own, time % 2 == 1, arguments, downloads, results, on_host))
        wanted.update(arguments)
    return parts[::-1]


def _needed(nodes: Sequence[Node], results: Iterable[int]) -> list[Node]:
    wanted, kept = set(results), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


def _times(nodes: Sequence[Node], constants: Collection[int]) -> tuple[set[int], dict[Node, int]]:
    """Return the known values, and the time of each node that runs only once."""
    known, times = set(constants), {}
    ready: dict[int, int] = collections.defaultdict(int)
    for node in nodes:
        time = max((ready[value] for value in node.reads), default=0)
        for value in set(node.on_host) - known:
            time = max(time, ready[value] + ready[value] % 2)
        # A loop's body may draw random numbers.
        is_known = known.issuperset(node.arrays) and "body" not in node.attributes
        reads_shape = not known.issuperset(node.with_role(Role.LIKE))
        if not is_known or reads_shape or node.operator is OUTPUT:
            is_eager = node.operator.waits and not is_known
            times[node] = time = time + (time % 2 == is_eager)
        known.update(node.outputs if is_known else ())
        ready.update(dict.fromkeys(node.outputs, time))
    return known, times


def _shape_arithmetic(nodes: Sequence[Node], known: set[int]) -> set[Node]:
    """Return the nodes of known values that the host needs."""
    wanted, found = set[int](), set()
    for node in reversed(nodes):
        wanted.update(node.on_host)
        if node.outputs[0] in known and (node.operator.waits or wanted.intersection(node.outputs)):
            wanted.update(node.arrays)
            found.add(node)
    return found
