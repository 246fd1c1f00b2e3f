"""What may stand before and after a graph's main node: a convolution, product, resample or norm.

cuDNN's runtime fusion engines see the result as a matrix. Its rows are pixels and its columns
channels; those of a wgrad are K and all the rest. They generate code for more than they get right,
so these rules allow only what is known to work.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from dnnbind._core.layout import broadcasts_to
from dnnbind._core.problems.conv import Direction
from dnnbind.bindings.cudnn._generated import PointwiseMode
from dnnbind.bindings.cudnn._graph.base import (
    MATMUL,
    POINTWISE,
    REDUCTION,
    RESAMPLE,
    RESHAPE,
    RNG,
    Graph,
    Node,
)
from dnnbind.bindings.cudnn._graph.tensors import GraphTensor, Storage


class Fusion:
    """The nodes of a graph, as main nodes and the pointwise nodes and reductions around them."""

    def __init__(self, graph: Graph) -> None:
        self._axes = graph._axes()
        self._mains = [node for node in graph._nodes if node.kind not in (POINTWISE, REDUCTION)]
        self._others = [node for node in graph._nodes if node.kind in (POINTWISE, REDUCTION)]
        self._kinds = {node.kind for node in self._mains}
        self._after = _results_of(self._mains, graph._nodes)
        self._before = _sources_of(self._mains, graph._nodes)
        largest = max(graph._operands(), key=lambda each: each._spec.size)
        self._full = self._mains[0].result if self._mains else largest
        convolution = self._mains[0].convolution if self._mains else None
        #: That of the main node, if it is a convolution.
        self.direction = convolution.direction if convolution else None

    @property
    def has_side_branch(self) -> bool:
        """Whether some node is neither before nor after the main one."""
        return not {node.result for node in self._others} <= self._after | self._before.keys()

    @property
    def has_row_operand(self) -> bool:
        """Whether some operand has one value for each row."""
        return any(self._is_per_row(each) for node in self._others for each in _inputs(node))

    def violations(self) -> Iterator[str]:
        """Yield a reason for each part of the graph that an engine could get wrong."""
        kinds, full, before = self._kinds, self._full, self._before
        if kinds & {RESHAPE, RNG} or (kinds == {MATMUL} and self._after & before.keys()):
            return  # attention, which has engines of its own, or a graph without any
        shapes = {node.result.shape for node in self._mains}
        if len(self._mains) > 1 and (kinds != {MATMUL} or len(shapes) > 1):
            yield "a graph has one convolution, resample or norm, or products of one shape"
            return
        for node in self._others:
            result = node.result
            if node.kind == POINTWISE and all(t.shape != result.shape for t in _inputs(node)):
                yield f"one of the inputs of {result} must have its shape"
            if node.mode is PointwiseMode.GEN_INDEX and kinds - {RESAMPLE}:
                yield f"GEN_INDEX cannot be fused with {full}; pass the indices as an input"
            if result._storage is not Storage.VIRTUAL:
                if self._mains and result not in self._after:
                    yield f"the output {result} must be computed from {full}"
                elif node.kind == POINTWISE and result.shape != full.shape:
                    yield f"the output {result} must have the shape of {full}"
            if result not in before:
                yield from self._epilogue(node)
            elif RESAMPLE in kinds:
                yield f"a resample reads an input of the graph, not {result}"
            elif result._spec.size > 1 and result.shape != before[result].shape:
                yield f"a prologue computes only with the shape of {before[result]}, not {result}"

    def _epilogue(self, node: Node) -> Iterator[str]:
        full, is_wgrad = self._full, self.direction is Direction.FILTER
        for tensor in (*_inputs(node), *[node.result] * is_wgrad):
            sides = zip(self._as_matrix(tensor), self._as_matrix(full), strict=True)
            if not broadcasts_to(tensor.shape, full.shape):
                yield f"an epilogue cannot enlarge {full} to the shape of {tensor}"
            elif self.direction is not None and any(size not in (1, n) for size, n in sides):
                alone = "first" if is_wgrad else "second"
                yield f"apart from the {alone}, {tensor} must have all axes of {full} or none"
            elif self._is_per_row(tensor) and not _takes_any_vector(node, full):
                yield (
                    f"{tensor} has one value for each row of {full}, so it must be an input of "
                    "the graph, and go straight into an operation such as ADD or MUL"
                )

    def _is_per_row(self, tensor: GraphTensor) -> bool:
        rows, columns = self._as_matrix(tensor)
        return rows > 1 and columns == 1 < self._as_matrix(self._full)[1]

    def _as_matrix(self, tensor: GraphTensor) -> tuple[int, int]:
        shape = self._axes.seen(tensor._spec).shape
        if self.direction is Direction.FILTER:
            return shape[0], math.prod(shape[1:])
        columns = shape[-1 if MATMUL in self._kinds else 1]
        return math.prod(shape) // columns, columns


def _takes_any_vector(node: Node, full: GraphTensor) -> bool:
    """Tell whether it is a reduction, or a forward operation on an input and a full-size tensor."""
    if node.mode is None:
        return True
    inputs = sorted(_inputs(node), key=lambda each: each._spec.size)
    is_binary = len(inputs) == 2 and not node.mode.name.endswith("_BWD")
    small, large = inputs[0], inputs[-1]
    return is_binary and large._spec.size == full._spec.size and small._storage != Storage.VIRTUAL


def _results_of(mains: list[Node], nodes: list[Node]) -> set[GraphTensor]:
    """Return all that is computed from the main nodes."""
    found = {each for node in mains for each in node.outputs.values()}
    for node in nodes:
        if not found.isdisjoint(_inputs(node)):
            found.update(node.outputs.values())
    return found


def _sources_of(mains: list[Node], nodes: list[Node]) -> dict[GraphTensor, GraphTensor]:
    """Return all that the main nodes are computed from, each with the operand that it goes into."""
    found = {each: each for node in mains for each in _inputs(node)}
    for node in reversed(nodes):
        if operand := found.get(node.result):
            found = dict.fromkeys(_inputs(node), operand) | found
    return found


def _inputs(node: Node) -> list[GraphTensor]:
    return [*node.inputs.values()]
