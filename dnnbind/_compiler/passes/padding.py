"""A border of zeros before a convolution, which its own padding can be."""

from __future__ import annotations

import dataclasses

from dnnbind._compiler.graph import Graph
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.problems.rearrange import PadProblem


def fold_padding(graph: Graph) -> None:
    """Let a convolution read the input of such a `pad`."""
    for node in graph.nodes():
        problem = node.problem
        if type(problem) is not ConvProblem or problem.direction is not Direction.FORWARD:
            continue
        pad = graph.producer(node.named["x"].value)
        if not (
            pad and isinstance(pad.problem, PadProblem) and pad.output.same_as(node.named["x"])
        ):
            continue
        (source,), widths = pad.inputs, pad.problem.widths
        is_border = pad.problem.mode == "constant" and pad.scalars[0] == 0
        if not is_border or any(map(any, widths[:2])) or not source.spec.size:
            continue
        if graph.can_delay(pad, node) and source.value not in node.writes:
            pairs = zip(problem.geometry.padding, widths[2:], strict=True)
            padding = tuple((a + c, b + d) for (a, b), (c, d) in pairs)
            geometry = dataclasses.replace(problem.geometry, padding=padding)
            graph.replace(
                node, node.changed(x=source, geometry=geometry).called("pad", *node.names)
            )
