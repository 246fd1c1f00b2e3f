"""What several passes need to know of elementwise nodes, and how they build new ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.dtypes import DType, compute_dtype, is_float8
from dnnbind._core.elementwise.activations import ACTIVATIONS, Activation, as_activation
from dnnbind._core.elementwise.expression import (
    Apply,
    Constant,
    Expression,
    Input,
    Scalar,
    substitute,
)
from dnnbind._core.problems.elementwise import ElementwiseProblem


class Operation(NamedTuple):
    """One row of the elementwise table, on views and numbers."""

    name: str
    arguments: tuple[Ref | float, ...]

    @property
    def activation(self) -> Activation | None:
        """The activation that it applies to its first argument, if it is one."""
        if self.name not in ACTIVATIONS or not isinstance(self.arguments[0], Ref):
            return None
        return as_activation(
            "", (self.name, *self.arguments[1:]) if self.arguments[1:] else self.name
        )


class Consumer(NamedTuple):
    """The one reader of a result, with its views in that result's index space."""

    node: Node
    inputs: list[Ref]
    output: Ref


def expression_of(node: Node | None) -> Expression | None:
    """Return an elementwise node's expression."""
    is_elementwise = node and isinstance(node.problem, ElementwiseProblem)
    return node.problem.expression if is_elementwise else None  # type: ignore[union-attr]


def is_float(dtype: DType) -> bool:
    """Tell whether a dtype has floating-point arithmetic."""
    return dtype.kind not in "biu" and not is_float8(dtype)


def operation_of(node: Node, inputs: Sequence[Ref] | None = None) -> Operation | None:
    """Return what a node does if that is one row of the table, with `inputs` for its own."""
    root, refs = expression_of(node), inputs or node.inputs
    if not isinstance(root, Apply):
        return None
    arguments: list[Ref | float] = []
    for leaf in root.arguments:
        if isinstance(leaf, Input):
            arguments.append(refs[leaf.position])
        elif isinstance(leaf, Scalar | Constant):
            arguments.append(
                leaf.value if isinstance(leaf, Constant) else node.scalars[leaf.position]
            )
        else:
            return None
    return Operation(root.name, tuple(arguments))


def inputs_at(producer: Node, ref: Ref) -> list[Ref] | None:
    """Return the inputs from which an elementwise node computes a view of its whole result."""
    inputs = [ref.rebased(producer.output, each) for each in producer.inputs]
    return None if None in inputs else list(filter(None, inputs))


def consumer_of(graph: Graph, producer: Node) -> Consumer | None:
    """Return the elementwise node that alone reads a result, each element once, in its dtype.

    The producer could run in that node's place, and write to its output.
    """
    result = producer.output
    node = graph.only_reader(result)
    if not (node and expression_of(node) and graph.can_delay(producer, node)):
        return None
    frame = next(ref for ref in node.inputs if ref.value is result.value)
    if not frame.is_whole or node.output.spec.dtype != result.spec.dtype:
        return None
    if node.output.value in (*producer.reads, *node.reads):
        return None
    if result.value.role is Role.CONSTANT and node.output.value.role is not Role.CONSTANT:
        return None
    refs = [result.rebased(frame, ref) for ref in node.refs]
    if None in refs:
        return None
    *inputs, output = filter(None, refs)
    if any(ref.value is result.value and not ref.same_as(result) for ref in inputs):
        return None
    return Consumer(node, inputs, output)


class Inlined:
    """The inputs and scalars of a new elementwise node, collected as its expression is written."""

    def __init__(self) -> None:
        self.inputs: list[Ref] = []
        self.scalars: list[Any] = []
        self._leaves: dict[tuple[str, DType], Scalar] = {}

    def input(self, ref: Ref) -> Expression:
        position = next((i for i, each in enumerate(self.inputs) if each.same_as(ref)), None)
        if position is None:
            position = len(self.inputs)
            self.inputs.append(ref)
        return Input(position, compute_dtype(ref.spec.dtype))

    def scalar(self, number: Any, dtype: DType) -> Expression:
        """Equal numbers share a leaf, so that a subtree which is inlined twice is computed once."""
        if (key := (repr(number), dtype)) not in self._leaves:
            self._leaves[key] = Scalar(len(self.scalars), dtype)
            self.scalars.append(number)
        return self._leaves[key]

    def of(
        self, node: Node, inputs: Sequence[Ref], read: Callable[[Ref], Expression] | None = None
    ) -> Expression:
        """Return a node's expression on these views, each of which `read` may replace."""
        root = expression_of(node)
        assert root
        return self.part(node, root, inputs, read)

    def part(
        self,
        node: Node,
        tree: Expression,
        inputs: Sequence[Ref],
        read: Callable[[Ref], Expression] | None = None,
    ) -> Expression:
        """Like `of`, for any tree over the node's leaves."""

        def leaf(old: Input | Scalar) -> Expression:
            if isinstance(old, Scalar):
                return self.scalar(node.scalars[old.position], old.dtype)
            return (read or self.input)(inputs[old.position])

        return substitute(tree, leaf)

    def node(self, origin: Node, expression: Expression, output: Ref) -> Node:
        """Return the new node. Its inputs broadcast."""
        inputs = [ref.broadcast(output.shape) for ref in self.inputs]
        return origin.computing(expression, inputs, output, tuple(self.scalars))
