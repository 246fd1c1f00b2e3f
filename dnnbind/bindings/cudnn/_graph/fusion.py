"""What may stand before and after a graph's main node: a convolution, product, resample or norm.

cuDNN's runtime fusion engines see the result as a matrix. Its rows are pixels and its columns
channels; those of a wgrad are K and all the rest. They generate code for more than they get right,
so these rules allow only what is known to work.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from dnnbind._core.arguments import Shape
from dnnbind._core.problems.conv import Direction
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
from dnnbind.bindings.cudnn._graph.tensors import Axes, GraphTensor, Storage


def bad_fusions(graph: Graph) -> Iterator[str]:
    """Yield a reason for each part of the graph that an engine could get wrong."""
    nodes = graph._nodes
    mains = [node for node in nodes if node.kind not in (POINTWISE, REDUCTION)]
    after, before = _results_of(mains, nodes), _sources_of(mains, nodes)
    kinds = {node.kind for node in mains}
    if kinds & {RESHAPE, RNG} or (kinds == {MATMUL} and after & before.keys()):
        return  # attention, which has engines of its own, or a graph without any
    largest = max(graph._operands(), key=lambda each: each._spec.size)
    full, *others = [_result(node) for node in mains] or [largest]
    if others and (kinds != {MATMUL} or any(each.shape != full.shape for each in others)):
        yield "a graph has one convolution, resample or norm, or products of one shape"
        return
    main, axes = mains[0] if mains else None, graph._axes()
    for node in (node for node in nodes if node.kind in (POINTWISE, REDUCTION)):
        result = _result(node)
        if node.mode is not None and all(each.shape != result.shape for each in _inputs(node)):
            yield f"one of the inputs of {result} must have its shape"
        if result._storage is not Storage.VIRTUAL:
            if mains and result not in after:
                yield f"the output {result} must be computed from {full}"
            elif node.kind == POINTWISE and result.shape != full.shape:
                yield f"the output {result} must have the shape of {full}"
        if result not in before:
            yield from _epilogue(node, main, full, axes)
        elif RESAMPLE in kinds:
            yield f"a resample reads an input of the graph, not {result}"
        elif result._spec.size > 1 and result.shape != before[result].shape:
            yield f"a prologue computes only with the shape of {before[result]}, not {result}"


def _epilogue(node: Node, main: Node | None, full: GraphTensor, axes: Axes) -> Iterator[str]:
    convolution = main.convolution if main else None
    is_wgrad = convolution is not None and convolution.direction is Direction.FILTER
    is_product = main is not None and main.kind == MATMUL
    all_rows, all_columns = _as_matrix(full, axes, is_wgrad)
    for tensor in (*_inputs(node), *[_result(node)] * is_wgrad):
        rows, columns = _as_matrix(tensor, axes, is_wgrad)
        is_per_row = not is_product and rows > 1 and columns == 1 < all_columns
        if not _broadcasts(tensor.shape, full.shape):
            yield f"an epilogue cannot enlarge {full} to the shape of {tensor}"
        elif convolution and (rows not in (1, all_rows) or columns not in (1, all_columns)):
            alone = "first" if is_wgrad else "second"
            yield f"apart from the {alone}, {tensor} must have all axes of {full} or none"
        elif is_per_row and node.kind == POINTWISE and not _takes_any_vector(node, full):
            yield (
                f"{tensor} has one value for each row of {full}, so it must be an input of the "
                "graph, and go straight into an operation such as ADD or MUL"
            )
    if node.axis is not None:
        is_batched = is_product and math.prod(full.shape[:-2]) > 1
        if is_wgrad or (is_batched and node.axis != -1):
            yield f"GEN_INDEX cannot number the axis {node.axis} of {full}"


def _broadcasts(shape: Shape, to: Shape) -> bool:
    sizes = itertools.zip_longest(reversed(shape), reversed(to), fillvalue=1)
    return all(size in (1, n) for size, n in sizes)


def _as_matrix(tensor: GraphTensor, axes: Axes, is_wgrad: bool) -> tuple[int, int]:
    shape = axes.seen(tensor._spec).shape
    columns = math.prod(shape[1:]) if is_wgrad else shape[1]
    return math.prod(shape) // columns, columns


def _takes_any_vector(node: Node, full: GraphTensor) -> bool:
    """Tell whether it is a forward operation on two tensors, one of them of the full size."""
    inputs = _inputs(node)
    if node.mode is None or node.mode.name.endswith("_BWD") or len(inputs) != 2:
        return False
    small, large = sorted(inputs, key=lambda each: each._spec.size)
    return large._spec.size == full._spec.size and small._storage is not Storage.VIRTUAL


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
        if operand := found.get(_result(node)):
            found = dict.fromkeys(_inputs(node), operand) | found
    return found


def _inputs(node: Node) -> list[GraphTensor]:
    return [*node.inputs.values()]


def _result(node: Node) -> GraphTensor:
    return next(iter(node.outputs.values()))
