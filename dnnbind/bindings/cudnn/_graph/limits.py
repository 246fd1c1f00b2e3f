"""Graphs that cuDNN has no engine for, and those that it would plan and then compute wrongly.

Its engines check less than they assume. The faults were found with cuDNN 9.19 on Hopper, by the
random graphs of the tests, and are refused on every version.
"""

from __future__ import annotations

from collections.abc import Iterator

from dnnbind._core.dtypes import FLOAT32, FLOAT64
from dnnbind._core.problems.conv import Direction
from dnnbind.bindings.cudnn._engines import Engine
from dnnbind.bindings.cudnn._generated import PointwiseMode
from dnnbind.bindings.cudnn._graph.base import (
    INT32,
    MATMUL,
    REDUCTION,
    RESAMPLE,
    RESHAPE,
    RNG,
    Graph,
)
from dnnbind.bindings.cudnn._graph.fusion import Fusion
from dnnbind.bindings.cudnn._graph.tensors import Storage

_SUPPORT = {
    REDUCTION: "a reduction is over the fastest axes in memory, over all the others, or over all, "
    "and is no MUL or NORM2",
    RESHAPE: "a reshape is of an input, or gives an output",
    RNG: "an rng is the dropout of an attention",
    RESAMPLE: "a resample is a pooling, or BILINEAR with the scale 2 on float32 NHWC",
}
_NHWC_POOLING_ENGINE, _NHWC_POOLING_DTYPES = 3, {"float16", "float32", "int8"}
# Two of the runtime fusion engines for convolutions.
_STRIDED_DGRAD_ENGINE, _GROUPED_ENGINE = 1, 8


def hints(graph: Graph) -> Iterator[str]:
    """Yield what may be why cuDNN has no engine. Its own reasons are seldom sentences."""
    kinds = [node.kind for node in graph._nodes]
    if kinds.count(MATMUL) < 2:  # attention has most kinds of node
        yield from (f"in cuDNN 9.19, {_SUPPORT[kind]}" for kind in kinds if kind in _SUPPORT)
    if any(each.dtype == FLOAT64 for each in graph._operands()):
        yield "few engines have float64, and those need compute_dtype='float64'"


def violations(graph: Graph) -> Iterator[str]:
    """Yield the reasons for which no engine may have this graph."""
    yield from _layouts(graph)
    yield from _batches(graph)
    yield from Fusion(graph).violations()


def fault(graph: Graph, engine: Engine) -> str | None:
    """Return what one engine would get wrong in this graph, if anything."""
    if _misreads_dtypes(graph, engine):
        return "takes these dtypes, and would read or write others"
    if len(graph._nodes) == 1 or (fusion := Fusion(graph)).direction is None:
        return None
    if not engine.compiles_at_run_time:
        has_scalar = any(each._storage is Storage.SCALAR for each in graph._real)
        return "would look for a scalar on the GPU" if engine.index == 0 and has_scalar else None
    if engine.index == _GROUPED_ENGINE:
        selects = any(node.mode is PointwiseMode.BINARY_SELECT for node in graph._nodes)
        if selects or fusion.has_side_branch:
            return "gets a select wrong, and any operand that is computed"
    is_strided = (fusion.direction, engine.index) == (Direction.DATA, _STRIDED_DGRAD_ENGINE)
    return "misplaces a value for each pixel" if is_strided and fusion.has_row_operand else None


def _misreads_dtypes(graph: Graph, engine: Engine) -> bool:
    """An engine that has kernels for a few dtypes would run one of them on others."""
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
