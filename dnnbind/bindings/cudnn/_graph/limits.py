"""Graphs that cuDNN has no engine for, and those that it would plan and then compute wrongly.

Its engines check less than they assume. The faults were found with cuDNN 9.19 on Hopper, by the
random graphs of the tests, and are refused on every version.
"""

from __future__ import annotations

from collections.abc import Iterator

from dnnbind._core.dtypes import FLOAT32, FLOAT64
from dnnbind._core.problems.conv import Direction
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._engines import Engine
from dnnbind.bindings.cudnn._graph.base import (
    INT32,
    MATMUL,
    POINTWISE,
    REDUCTION,
    RESAMPLE,
    RESHAPE,
    Graph,
    Node,
)
from dnnbind.bindings.cudnn._graph.tensors import GraphTensor, Storage

_SUPPORT = {
    REDUCTION: "a reduction is over the fastest axes in memory, over all the others, or over all, "
    "and is no MUL or NORM2",
    RESHAPE: "a reshape is of an input, or gives an output",
    raw.CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR: "an rng is the dropout of an attention",
    RESAMPLE: "a resample is a pooling, or BILINEAR with the scale 2 on float32 NHWC",
}
_NHWC_POOLING_ENGINE, _NHWC_POOLING_DTYPES = 3, {"float16", "float32", "int8"}


def hints(graph: Graph) -> Iterator[str]:
    """Yield what may be why cuDNN has no engine. Its own reasons are seldom sentences."""
    kinds = [node.kind for node in graph._nodes]
    if kinds.count(MATMUL) < 2:  # attention has most kinds of node
        yield from (f"in cuDNN 9.19, {_SUPPORT[kind]}" for kind in kinds if kind in _SUPPORT)
    if any(each.dtype == FLOAT64 for each in graph._operands()):
        yield "float64 is for a single convolution, with compute_dtype='float64'"


def violations(graph: Graph) -> Iterator[str]:
    """Yield the reasons for which no engine may have this graph."""
    yield from _layouts(graph)
    yield from _batches(graph)
    yield from _fusion(graph)


def misreads_dtypes(graph: Graph, engine: Engine) -> bool:
    """Tell whether an engine has kernels for some dtypes, and would run one of them on others."""
    dtypes = {each.dtype for each in graph._real if each._storage is not Storage.SCALAR}
    if [node.kind for node in graph._nodes] == [RESAMPLE] and engine.index == _NHWC_POOLING_ENGINE:
        return any(each.name not in _NHWC_POOLING_DTYPES for each in dtypes)
    if not engine.compiles_at_run_time:
        for node in graph._nodes:
            if node.multiplies is not None:
                sums = {FLOAT32, INT32} if node.kind == MATMUL else {FLOAT32}
                return not dtypes - {node.multiplies} <= sums
    return False


def _layouts(graph: Graph) -> Iterator[str]:
    """Most nodes compute their addresses from the shapes, and never read the strides."""
    axes = graph._axes()
    is_convolution = len(graph._nodes) == 1 and graph._nodes[0].convolution
    layouts = (False, True) if is_convolution else (bool(axes.channels_last),)
    for node in graph._nodes:
        for tensor in (*node.inputs.values(), *node.outputs.values()):
            if tensor._storage is Storage.VIRTUAL or tensor in graph._strided:
                continue
            if not any(map(axes.seen(tensor._spec).is_packed, layouts)):
                yield f"{tensor} must have no gaps, and its axes in the order of the other tensors"


def _batches(graph: Graph) -> Iterator[str]:
    products = [node for node in graph._nodes if node.kind == MATMUL]
    if len(products) == 1 and len(graph._axes().order) > 3:
        a, b = products[0].inputs.values()
        yield (
            f"the product of {a} and {b} has one batch axis; several must be broadcast alike, "
            "and follow each other in memory"
        )


def _fusion(graph: Graph) -> Iterator[str]:
    """Check the prologue and the epilogue of a graph's one main node."""
    mains = [node for node in graph._nodes if node.kind not in (POINTWISE, REDUCTION)]
    if len(mains) != 1:
        return
    main = mains[0]
    before = set(main.inputs.values())
    for node in reversed(graph._nodes):
        if not before.isdisjoint(node.outputs.values()):
            before.update(node.inputs.values())
            if main.kind == RESAMPLE:
                yield f"a resample reads an input of the graph, not {main.image}"
        elif node is not main:
            is_wgrad = main.convolution and main.convolution.direction is Direction.FILTER
            written = node.outputs.values() if is_wgrad else ()
            for tensor in (*node.inputs.values(), *written):
                yield from _epilogue_operand(main, tensor)


def _epilogue_operand(main: Node, tensor: GraphTensor) -> Iterator[str]:
    """A convolution's epilogue sees a matrix: pixels by channels, or for a wgrad K by the rest."""
    result = next(iter(main.outputs.values()))
    rank = len(result.shape)
    shape = (1,) * (rank - len(tensor.shape)) + tensor.shape
    axes = zip(reversed(shape), (*reversed(result.shape), *[1] * len(shape)), strict=False)
    if any(size not in (1, n) for size, n in axes):
        yield f"an epilogue cannot enlarge {result} to the shape of {tensor}"
    elif main.convolution:
        alone = 0 if main.convolution.direction is Direction.FILTER else 1
        joined = [axis for axis in range(rank) if axis != alone]
        if len({shape[axis] == 1 for axis in joined if result.shape[axis] > 1}) > 1:
            yield f"{tensor} must have all of the axes {joined} of {result}, or none of them"
