"""Work that depends on no argument, and so is done once."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.passes.matching import Inlined
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.dtypes import compute_dtype, is_float8, widen
from dnnbind._core.elementwise.expression import Expression
from dnnbind._core.problems.elementwise import ElementwiseProblem

# A constant stays in memory for good. So it may be only so many times the size of its inputs,
# unless it is small.
_MAX_GROWTH, _SMALL_BYTES = 4, 4 << 20


def fold_constants(graph: Graph) -> None:
    """Mark the results of constants as constants, and make a constant of one element a scalar."""
    if graph.constants is None:
        return
    for node in graph.nodes():
        if _is_foldable(graph, node):
            for value in node.writes:
                value.role = Role.CONSTANT
        elif isinstance(node.problem, ElementwiseProblem) and not node.problem.is_copy:
            _inline_numbers(graph, node)


def _is_foldable(graph: Graph, node: Node) -> bool:
    if any(value.role is not Role.CONSTANT for value in node.reads):
        return False
    room = max(_MAX_GROWTH * sum(value.nbytes for value in node.reads), _SMALL_BYTES)
    fits = sum(value.nbytes for value in node.writes) <= room
    return fits and all(graph.producer(value) for value in node.writes)


def _is_number(graph: Graph, ref: Ref) -> bool:
    is_one = ref.spec.reach[1] - ref.spec.reach[0] == ref.spec.dtype.itemsize
    return is_one and ref.value.nbytes <= _SMALL_BYTES and graph.is_known(ref.value)


def _inline_numbers(graph: Graph, node: Node) -> None:
    if not any(_is_number(graph, ref) for ref in node.inputs):
        return
    inlined = Inlined()

    def read(ref: Ref) -> Expression:
        if not (graph.constants and _is_number(graph, ref)) or is_float8(ref.spec.dtype):
            return inlined.input(ref)
        number = widen(graph.constants.read(graph, ref.restrided((), ()))).item()
        return inlined.scalar(number, compute_dtype(ref.spec.dtype))

    graph.replace(node, inlined.node(node, inlined.of(node, node.inputs, read), node.output))
