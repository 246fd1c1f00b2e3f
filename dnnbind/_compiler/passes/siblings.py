"""Dense layers of one input, such as the queries', the keys' and the values', as one product."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Sequence

from dnnbind._compiler.graph import Graph, Position
from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.problems.conv import ConvProblem
from dnnbind._core.problems.linear import LinearProblem
from dnnbind._core.problems.rearrange import ConcatProblem
from dnnbind._core.spec import FULL_ALIGNMENT, packed_spec


def merge_sibling_linears(graph: Graph) -> None:
    """Join their constant weights. Each layer's readers then read a slice of the one result."""
    families: dict[Hashable, list[Position]] = collections.defaultdict(list)
    for node in graph.nodes():
        if type(problem := node.problem) is LinearProblem and _may_merge(graph, node):
            bias = problem.bias and problem.bias.dtype.name
            key = node.named["x"], bias, problem.activation, node.policy
            families[key].append(graph.position(node))
    for positions in families.values():
        if len(siblings := list(filter(None, map(graph.at, positions)))) > 1:
            _merge(graph, siblings)


def _may_merge(graph: Graph, node: Node) -> bool:
    x, *parameters = node.inputs
    y, readers = node.output, graph.readers(node.output.value)
    if "residual" in node.named or any(p.value.role is not Role.CONSTANT for p in parameters):
        return False
    if not graph.is_worth_rewriting(node.named["w"]):
        return False
    if y.value.role is not Role.TEMPORARY or not graph.producer(y.value):
        return False
    # These readers would have to pack their slice again.
    if any(r.is_copy or isinstance(r.problem, ConvProblem | ConcatProblem) for r in readers):
        return False
    keeps_alignment = y.shape[-1] * y.spec.dtype.itemsize % FULL_ALIGNMENT == 0
    is_by_rows = y.innermost == len(y.shape) - 1
    return keeps_alignment and is_by_rows and x.spec.size > 0 and graph.is_immutable(x.value)


def _merge(graph: Graph, siblings: Sequence[Node]) -> None:
    first, last = siblings[0], siblings[-1]
    starts = list(itertools.accumulate((node.output.shape[-1] for node in siblings), initial=0))
    spec = first.output.spec
    whole = Ref.new(spec.packed(spec.device, shape=(*spec.shape[:-1], starts[-1])))
    # A node may read several of the results, so the changes build on each other.
    readers = {r: r for node in siblings for r in graph.readers(node.output.value)}
    for node, start in zip(siblings, starts, strict=False):
        part = whole.restrided(node.output.shape, whole.spec.strides, start)
        if (changes := graph.rebased(readers.values(), node.output, part)) is None:
            graph.refuse(first, last, "a view of one result cannot be had from a slice")
            return
        readers = {old: changes[new] for old, new in readers.items()}

    # Constants are computed before any call, so these may come after the layer that reads them.
    names = first.named.keys() & {"w", "bias"}
    joined = {name: _joined(graph, [node.named[name] for node in siblings], last) for name in names}
    merged = first.changed(**joined, result=whole)
    graph.insert(merged.called(*(name for node in siblings for name in node.names)), before=first)
    graph.update(readers)


def _joined(graph: Graph, parts: Sequence[Ref], before: Node) -> Ref:
    spec, length = parts[0].spec, sum(part.shape[0] for part in parts)
    result = Ref.new(packed_spec((length, *spec.shape[1:]), spec.dtype, spec.device))
    problem = ConcatProblem(tuple(part.spec for part in parts), result.spec, 0)
    node = Node(problem, (*parts, result), (), before.policy, ("concat",), before.line)
    return graph.derive(node, before)
