"""Graphs that cuDNN builds a plan for, and then computes wrongly.

Its engines check less than they assume. These were found with cuDNN 9.19 on Hopper, by the random
graphs of the tests, and are refused on every version.
"""

from __future__ import annotations

from collections.abc import Iterator

from dnnbind.bindings.cudnn._graph.base import Graph
from dnnbind.bindings.cudnn._graph.tensors import Storage


def violations(graph: Graph) -> Iterator[str]:
    """Yield the reasons for which no engine may have this graph."""
    yield from _layouts(graph)


def _layouts(graph: Graph) -> Iterator[str]:
    """Most nodes compute their addresses from the shapes, and never read the strides."""
    axes = graph._axes()
    for node in graph._nodes:
        for tensor in (*node.inputs.values(), *node.outputs.values()):
            if tensor._storage is Storage.VIRTUAL or tensor in graph._strided:
                continue
            if not axes.seen(tensor._spec).is_packed(bool(axes.channels_last)):
                yield f"{tensor} must have no gaps, and its axes in the order of the other tensors"
