"""Graphs that cuDNN has no engine for, and those that it would plan and then compute wrongly.

Its engines check less than they assume. The faults were found with cuDNN 9.19 on Hopper, by the
random graphs of the tests, and are refused on every version.
"""

from __future__ import annotations

from collections.abc import Iterator

from dnnbind._core.dtypes import FLOAT64
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._graph.base import MATMUL, REDUCTION, RESHAPE, Graph
from dnnbind.bindings.cudnn._graph.tensors import Storage

_SUPPORT = {
    REDUCTION: "a reduction is over the fastest axes in memory, over all the others, or over all, "
    "and is no MUL or NORM2",
    RESHAPE: "a reshape is of an input, or gives an output",
    raw.CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR: "an rng is the dropout of an attention",
    raw.CUDNN_BACKEND_OPERATION_RESAMPLE_FWD_DESCRIPTOR: "a resample is a pooling, or BILINEAR "
    "with the scale 2 on float32 NHWC",
}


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


def _layouts(graph: Graph) -> Iterator[str]:
    """Most nodes compute their addresses from the shapes, and never read the strides."""
    axes = graph._axes()
    for node in graph._nodes:
        for tensor in (*node.inputs.values(), *node.outputs.values()):
            if tensor._storage is Storage.VIRTUAL or tensor in graph._strided:
                continue
            if not axes.seen(tensor._spec).is_packed(bool(axes.channels_last)):
                yield f"{tensor} must have no gaps, and its axes in the order of the other tensors"


def _batches(graph: Graph) -> Iterator[str]:
    products = [node for node in graph._nodes if node.kind == MATMUL]
    if len(products) == 1 and len(graph._axes().order) > 3:
        a, b = products[0].inputs.values()
        yield (
            f"the product of {a} and {b} has one batch axis; several must be broadcast alike, "
            "and follow each other in memory"
        )
