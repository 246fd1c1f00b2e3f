"""Constant scales and shifts after a layer, such as a batch norm's, which its weights can hold."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dnnbind._backends.cpu.elementwise import evaluate
from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.passes.matching import Consumer, Inlined, consumer_of, expression_of
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.dtypes import Array, DType, compute_dtype, convert, widen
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

# Scaling must leave a layer's largest weight this far above the subnormal numbers.
_HEADROOM = 16


class _Ranges(NamedTuple):
    """For each channel of a layer: the largest magnitude of its weights, and its bias."""

    weights: Array
    bias: Array


class _NotAffineError(Exception):
    """The expression is more than a multiple of its input plus a constant."""


def fold_scales(graph: Graph) -> None:
    """Fold into constant weights and their bias what is affine in each channel of the result."""
    for node in graph.nodes():
        layer, ranges = node, None
        while (axes := _channel_axes(layer)) and (consumer := consumer_of(graph, layer)):
            if (folded := _fold(graph, layer, ranges, consumer, *axes)) is None:
                break
            layer, ranges = folded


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


def _fold(
    graph: Graph, layer: Node, ranges: _Ranges | None, consumer: Consumer, axis: int, w_axis: int
) -> tuple[Node, _Ranges] | None:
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
    if slope is not None and not graph.is_worth_rewriting(w, y.spec.nbytes):
        graph.refuse(layer, node, "scaling the weights at each call would take longer")
        return None
    before = ranges or _ranges_of(graph, layer, w_axis)
    if not _fits(before, after := _ranges_after(graph, layer, before, node, slope, inputs), layer):
        graph.refuse(layer, node, f"the folded weights would leave the range of {y.spec.dtype}")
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
    folded = layer.changed(w=w, bias=bias, **{layer.output_name: consumer.output})
    graph.replace(node, folded := folded.called(*layer.names, *node.names))
    return folded, after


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


def _ranges_of(graph: Graph, layer: Node, w_axis: int) -> _Ranges:
    assert graph.constants
    weights = widen(graph.constants.magnitudes(graph, layer.named["w"], w_axis))
    bias = layer.named.get("bias")
    return _Ranges(weights, widen(graph.constants.read(graph, bias)) if bias else 0 * weights)


def _ranges_after(
    graph: Graph,
    layer: Node,
    before: _Ranges,
    node: Node,
    slope: Expression | None,
    inputs: list[Ref],
) -> _Ranges:
    """Work out on the host what folding an elementwise node on these vectors would give."""
    assert graph.constants
    root, result, read = expression_of(node), layer.output.value, graph.constants.read
    assert root
    values = [before.bias if ref.value is result else widen(read(graph, ref)) for ref in inputs]
    with np.errstate(all="ignore"):
        factor = 1 if slope is None else np.abs(evaluate(slope, values, node.scalars))
        return _Ranges(before.weights * factor, evaluate(root, values, node.scalars))


def _fits(before: _Ranges, after: _Ranges, layer: Node) -> bool:
    """Tell whether the new weights and bias are finite, and not all too small to be precise."""
    dtype = layer.output.spec.dtype
    dtypes = dtype, layer.named.get("bias", layer.output).spec.dtype
    stored = (widen(convert(values, each)) for values, each in zip(after, dtypes, strict=True))
    least = min(_HEADROOM * _smallest_normal(dtype), before.weights.max())
    return all(np.isfinite(each).all() for each in stored) and after.weights.max() >= least


def _smallest_normal(dtype: DType) -> float:
    """bfloat16 has the exponents of float32."""
    return float(np.finfo(dtype if dtype.kind == "f" else compute_dtype(dtype)).smallest_normal)
