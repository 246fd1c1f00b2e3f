"""Rows that nothing reads, as when a classifier takes only a transformer's first token."""

from __future__ import annotations

import dataclasses
import math

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.problems.linear import LinearProblem
from dnnbind._core.problems.norm import NormProblem

# The inputs become strided views, which pays only if at most this share of the work is left.
_MAX_SHARE = 0.5
_PARAMETERS = "w", "scale", "bias"


def drop_unread_rows(graph: Graph) -> None:
    """Let a node compute only the block that its readers see, and so read less itself."""
    for node in graph.nodes(backwards=True):
        result = node.output
        if result.value.role is not Role.TEMPORARY or not graph.producer(result.value):
            continue
        readers, limit = graph.readers(result.value), _MAX_SHARE * result.spec.size
        views = [ref for each in readers for ref in each.inputs if ref.value is result.value]
        if not views or not all(0 < ref.spec.size <= limit for ref in views):
            continue
        block = [range(size) for size in result.shape]
        for axis in _row_axes(node):
            block[axis] = _read_along(axis, result, views)
        if math.prod(map(len, block)) <= limit:
            _narrow(graph, node, readers, block)


def _row_axes(node: Node) -> list[int]:
    """Return the axes along which each position of the result depends on that position alone."""
    problem, axes = node.problem, range(len(node.output.shape))
    if isinstance(problem, ElementwiseProblem):
        return [axis for axis in axes if axis != node.output.innermost]
    if type(problem) is LinearProblem:
        return list(axes[:-1])
    if type(problem) is NormProblem and problem.norm.is_layer_norm:
        return list(problem.norm.kept_axes)
    return []


def _read_along(axis: int, whole: Ref, views: list[Ref]) -> range:
    """Return the positions along an axis of `whole` between which these views of it lie."""
    # In this view, an element's address is its position along the axis.
    ruler = whole.restrided(whole.shape, tuple(int(a == axis) for a in range(len(whole.shape))))
    ends, itemsize = [], whole.spec.dtype.itemsize
    for view in views:
        if (seen := view.rebased(whole, ruler)) is None:
            return range(whole.shape[axis])
        ends += [(seen.offset - whole.offset + end) // itemsize for end in seen.spec.reach]
    return range(min(ends), max(ends))


def _narrow(graph: Graph, node: Node, readers: list[Node], block: list[range]) -> None:
    whole, shape = node.output, tuple(map(len, block))
    result = Ref.new(whole.spec.packed(whole.spec.device, shape=shape))
    # Where the whole would lie, if its block lay in the new value.
    around = result.restrided(whole.shape, result.spec.strides, -_start(result, block))
    if (changes := graph.rebased(readers, whole, around)) is None:
        return
    inputs = [
        ref if name in _PARAMETERS else _part(ref, block, whole)
        for name, ref in zip(node.named, node.inputs, strict=False)
    ]
    narrowed = node.on([*inputs, result])
    if isinstance(problem := narrowed.problem, NormProblem):
        narrowed = narrowed.changed(norm=dataclasses.replace(problem.norm, shape=shape))
    graph.update({node: narrowed, **changes})


def _part(ref: Ref, block: list[range], whole: Ref) -> Ref:
    """Return an input's share of the result's block. A dense layer's last axis stays whole."""
    axes = zip(block, whole.shape, ref.shape, strict=True)
    shape = tuple(own if len(part) == size else len(part) for part, size, own in axes)
    return ref.restrided(shape, ref.spec.strides, _start(ref, block))


def _start(ref: Ref, block: list[range]) -> int:
    return sum(part.start * stride for part, stride in zip(block, ref.spec.strides, strict=True))
