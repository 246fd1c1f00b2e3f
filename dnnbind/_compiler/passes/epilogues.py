"""A bias, a residual or an activation after a layer, which that layer's own kernel can apply.

The back end still chooses between a fused engine and two launches, and times both under `autotune`.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.passes.matching import (
    Consumer,
    Operation,
    consumer_of,
    expression_of,
    operation_of,
)
from dnnbind._compiler.values import Ref
from dnnbind._core.dtypes import FLOAT32, is_half
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.problems.linear import LinearProblem
from dnnbind._core.problems.norm import NormProblem

#: The fields of the layer's problem that change; or why none can; or ``None`` if that is plain.
_Changes = dict[str, Any] | str | None


def fuse_epilogues(graph: Graph) -> None:
    """Let each convolution, dense layer and norm take in the nodes after it, as far as it can."""
    # From the end, so that of the two layers before an addition the later one takes it.
    for node in graph.nodes(backwards=True):
        layer: Node | None = node
        while layer and _has_epilogue(layer):
            layer = _fuse(graph, layer)


def _has_epilogue(node: Node) -> bool:
    problem = node.problem
    if type(problem) is ConvProblem:
        return problem.direction is not Direction.FILTER and not problem.has_beta
    return type(problem) in (LinearProblem, NormProblem)


def _fuse(graph: Graph, layer: Node) -> Node | None:
    """Return the layer that has taken its consumer's place, if any has."""
    if (consumer := consumer_of(graph, layer)) is None:
        _note_shared(graph, layer)
        return None
    node, changes = consumer.node, _changes(layer, consumer)
    if isinstance(changes, dict) and consumer.output.innermost != layer.output.innermost:
        changes = "the two write in different layouts"
    if not isinstance(changes, dict):
        if changes:
            graph.refuse(layer, node, changes)
        return None
    fused = layer.changed(**changes, **{layer.output_name: consumer.output})
    graph.replace(node, fused := fused.called(*layer.names, *node.names))
    return fused


def _note_shared(graph: Graph, layer: Node) -> None:
    readers = graph.readers(layer.output.value)
    for node in readers if len(readers) > 1 else ():
        if expression_of(node) and (operation := operation_of(node)) and operation.activation:
            graph.refuse(layer, node, f"{len(readers)} operations read the result between them")


def _changes(layer: Node, consumer: Consumer) -> _Changes:
    operation, problem = operation_of(consumer.node, consumer.inputs), layer.problem
    if operation is None:
        return None
    assert isinstance(problem, ConvProblem | LinearProblem | NormProblem)
    if problem.norm.activation if isinstance(problem, NormProblem) else problem.activation:
        return "the epilogue ends with its activation"
    if operation.activation:
        if isinstance(problem, NormProblem):
            return {"norm": dataclasses.replace(problem.norm, activation=operation.activation)}
        return {"activation": operation.activation}
    other = _other_argument(operation, layer.output)
    if isinstance(problem, NormProblem):
        return _norm_parameter(problem, operation.name, other)
    if other is None or operation.name != "add":
        return "an epilogue has only a bias, a residual and an activation"
    return _addend(layer, problem, other)


def _other_argument(operation: Operation, result: Ref) -> Ref | None:
    """Return a binary operation's array besides the result, if a layer can take its dtype."""
    others = [
        a for a in operation.arguments if not (isinstance(a, Ref) and a.value is result.value)
    ]
    if len(operation.arguments) != 2 or len(others) != 1 or not isinstance(other := others[0], Ref):
        return None
    dtype = result.spec.dtype
    return other if other.spec.dtype in (dtype, FLOAT32 if is_half(dtype) else dtype) else None


def _addend(layer: Node, problem: ConvProblem | LinearProblem, other: Ref) -> _Changes:
    y, is_conv = layer.output, isinstance(problem, ConvProblem)
    if not problem.bias and (bias := other.vector((1 if is_conv else len(y.shape) - 1,))):
        return {"bias": bias}
    if problem.residual or (
        isinstance(problem, ConvProblem) and problem.direction is Direction.DATA
    ):
        return "the epilogue has no room for a residual"
    if other.is_broadcast or other.innermost != y.innermost or other.spec.dtype != y.spec.dtype:
        return "the residual would have to be repacked first"
    return {"residual": other}


def _norm_parameter(problem: NormProblem, name: str, other: Ref | None) -> _Changes:
    field = {"multiply": "scale", "add": "bias"}.get(name)
    if not (field and other) or problem.bias or getattr(problem, field):
        return "a norm has only a scale, a bias and an activation"
    axes = problem.norm.parameter_axes if problem.norm.is_layer_norm else (1,)
    vector = other.vector(axes)
    return {field: vector} if vector else f"the {field} varies along other axes than the norm's"
