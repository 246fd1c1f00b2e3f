"""Constant scales and shifts after a layer, such as a batch norm's, which its weights can hold."""

from __future__ import annotations

import numpy as np

from dnnbind._backends.cpu.elementwise import evaluate
from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.passes.matching import Consumer, Inlined, consumer_of, expression_of
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.dtypes import compute_dtype, widen
from dnnbind._core.elementwise.expression import (
    Apply,
    Constant,
    Expression,
    Input,
    apply,
    evaluation_order,
)
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.problems.linear import LinearProblem
from dnnbind._core.spec import packed_spec

# The largest of a layer's scales must lie between these, so that its weights stay well within the
# range of float16.
_SMALLEST_FLOAT16_SCALE, _LARGEST_FLOAT16_SCALE = 2.0**-8, 2.0**10


class _NotAffineError(Exception):
    """The expression is more than a multiple of its input plus a constant."""


def fold_scales(graph: Graph) -> None:
    """Fold into constant weights and their bias what is affine in each channel of the result."""
    for node in graph.nodes():
        layer: Node | None = node
        while layer and (axes := _channel_axes(layer)) and (consumer := consumer_of(graph, layer)):
            layer = _fold(graph, layer, consumer, *axes)


def _channel_axes(node: Node) -> tuple[int, int] | None:
    """Return the axis of the result's channels, and theirs in the weights, for a bare layer."""
    problem = node.problem
    if type(problem) is LinearProblem:
        axes = len(problem.result.shape) - 1, 0
    elif type(problem) is not ConvProblem or problem.has_beta:
        return None
    elif problem.direction is Direction.FORWARD:
        axes = 1, 0
    elif problem.direction is Direction.DATA and problem.geometry.groups == 1:
        axes = 1, 1
    else:
        return None
    return None if problem.residual or problem.activation else axes


def _fold(graph: Graph, layer: Node, consumer: Consumer, axis: int, w_axis: int) -> Node | None:
    """Return the layer that has taken the consumer's place, if any has."""
    y, w, bias, node = layer.output, layer.named["w"], layer.named.get("bias"), consumer.node
    vectors = [ref if ref.value is y.value else ref.vector((axis,)) for ref in consumer.inputs]
    inputs = list(filter(None, vectors))
    if None in vectors or not y.spec.size or not w.spec.size:
        return None
    try:
        slope = _slope(node, {i for i, ref in enumerate(inputs) if ref.value is y.value})
    except _NotAffineError:
        return None
    parameters = [ref for ref in (w, bias, *inputs) if ref and ref.value is not y.value]
    if any(ref.value.role is not Role.CONSTANT for ref in parameters):
        if len(inputs) > 2:  # an epilogue takes a mere bias
            graph.refuse(layer, node, "the weights may change; freeze=True would fold them")
        return None
    if slope is not None and not _is_moderate(graph, node, slope, inputs, y):
        graph.refuse(layer, node, f"the scaled weights might leave the range of {y.spec.dtype}")
        return None

    if slope is not None:
        scaled = Inlined()
        factor = scaled.part(node, slope, inputs, lambda r: scaled.input(r.along(w_axis, w.shape)))
        product = apply("multiply", scaled.input(w), factor)
        w = graph.derive(scaled.node(node, product, Ref.new(w.spec)), before=node)
    # The new bias is what the consumer makes of the old one.
    shifted = Inlined()

    def read(ref: Ref) -> Expression:
        if ref.value is not y.value:
            return shifted.input(ref)
        return shifted.input(bias) if bias else Constant(0, compute_dtype(y.spec.dtype))

    dtype = (bias or y).spec.dtype
    vector = Ref.new(packed_spec((y.shape[axis],), dtype, y.spec.device))
    bias = graph.derive(shifted.node(node, shifted.of(node, inputs, read), vector), before=node)
    target = next(reversed(layer.named))
    folded = layer.changed(w=w, bias=bias, **{target: consumer.output})
    graph.replace(node, folded := folded.called(*layer.names, *node.names))
    return folded


def _slope(node: Node, positions: set[int]) -> Expression | None:
    """Return the factor of the inputs at these positions, which is ``None`` for 1."""
    root = expression_of(node)
    assert root
    one = Constant(1, root.dtype)
    slopes: dict[Expression, Expression] = {}
    for each in evaluation_order(root):
        if isinstance(each, Input) and each.position in positions:
            slopes[each] = one
        elif isinstance(each, Apply) and (found := [a for a in each.arguments if a in slopes]):
            if len(found) > 1:
                raise _NotAffineError
            slopes[each] = _through(each, each.arguments.index(found[0]), slopes[found[0]])
    if root not in slopes or isinstance(root, Input):
        raise _NotAffineError
    return None if slopes[root] is one else slopes[root]


def _through(node: Apply, position: int, slope: Expression) -> Expression:
    """Return the slope of a node, given that of its one varying argument."""
    match node.name, position:
        case ("add", _) | ("subtract", 0):
            return slope
        case ("subtract" | "negative", _):
            return apply("negative", slope)
        case ("multiply", _) | ("divide", 0):
            return apply(node.name, slope, node.arguments[1 - position])
    raise _NotAffineError


def _is_moderate(graph: Graph, node: Node, slope: Expression, inputs: list[Ref], y: Ref) -> bool:
    assert graph.constants
    leaves = {each.position for each in evaluation_order(slope) if isinstance(each, Input)}
    values = [
        widen(graph.constants.read(graph, ref)) if i in leaves else np.zeros(())
        for i, ref in enumerate(inputs)
    ]
    with np.errstate(all="ignore"):
        largest = float(np.abs(evaluate(slope, values, node.scalars)).max())
    if y.spec.dtype.name == "float16":
        return _SMALLEST_FLOAT16_SCALE <= largest <= _LARGEST_FLOAT16_SCALE
    return 0 < largest < np.inf
