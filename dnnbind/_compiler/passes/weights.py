"""Constant weights in the layout that their kernels read, so that no call repacks them."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.problems.linear import LinearProblem
from dnnbind._core.spec import FULL_ALIGNMENT, packed_spec


def repack_weights(graph: Graph) -> None:
    """Give a filter the layout of its input, and a dense layer's matrix contiguous rows."""
    for node in graph.nodes():
        problem = node.problem
        if type(problem) is ConvProblem and problem.direction is not Direction.FILTER:
            channels_last = problem.first.channels_last
        elif isinstance(problem, LinearProblem) and graph.is_known(node.named["w"].value):
            channels_last = False  # cuBLAS reads columns too, which beats a transpose at each call
        else:
            continue
        w, spec = node.named["w"], problem.w
        fits = spec.is_packed(channels_last) and spec.alignment == FULL_ALIGNMENT
        if w.value.role is Role.CONSTANT and not fits:
            target = Ref.new(packed_spec(spec.shape, spec.dtype, spec.device, channels_last))
            graph.replace(node, node.changed(w=graph.derive(node.copying(w, target), before=node)))
