"""Attention that is spelled out: a product, a scale, a mask, a softmax and a product."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.passes.matching import (
    Operation,
    expression_of,
    inputs_at,
    is_float,
    operation_of,
)
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import BOOL, FLOAT32
from dnnbind._core.elementwise.expression import Apply, Constant, Input, apply, inputs_for
from dnnbind._core.problems.attention import AttentionProblem
from dnnbind._core.problems.matmul import MatmulProblem
from dnnbind._core.problems.reduce import SoftmaxProblem

# From here to float32's largest number, a float32 sum rounds any sensible score away.
_HUGE, _LARGEST = 1e20, 3.4028234663852886e38


@dataclass
class _Match:
    """What has been found so far, from the last product backwards."""

    nodes: list[Node]
    #: That of the softmax, in whose index space the mask is.
    shape: Shape = ()
    scale: float = 1
    mask: Ref | None = None
    #: Whether a bool mask is true for the keys to leave out.
    hides: bool = False
    #: The score of the keys that a bool mask leaves out.
    fill: float | None = None


def recognize_attention(graph: Graph) -> None:
    """Replace each such chain by one node, which never stores the scores."""
    for node in graph.nodes():
        if _is_plain_product(node) and node.scalars[0] == 1:
            _recognize(graph, node)


def _is_plain_product(node: Node) -> bool:
    problem = node.problem
    if not isinstance(problem, MatmulProblem) or problem.bias or problem.has_beta:
        return False
    return problem.has_product and min(len(problem.a.shape), len(problem.b.shape)) > 1


def _recognize(graph: Graph, last: Node) -> None:
    match = _Match([last])
    softmax = _source(graph, last.inputs[0], match)
    while softmax and isinstance(expression_of(softmax), Apply | Input):
        if _is_cast(softmax):
            softmax = _source(graph, softmax.inputs[0], match)
        else:
            softmax = _before_nan_guard(graph, softmax, match)
    if not (softmax and isinstance(problem := softmax.problem, SoftmaxProblem)):
        return
    match.shape = shape = softmax.output.shape
    if problem.dy or problem.log or problem.axis != len(shape) - 1 or not 2 <= len(shape) <= 4:
        return
    first = _source(graph, softmax.inputs[0], match)
    while first and (scores := _step_back(first, match)):
        first = _source(graph, scores, match)
    if not (first and _is_plain_product(first)):
        return
    if first.output.shape[-2:] != shape[-2:] or last.inputs[0].shape[-2:] != shape[-2:]:
        return
    match.scale *= first.scalars[0]
    if reason := _replace(graph, match, first, last):
        graph.refuse(first, last, reason)


def _source(graph: Graph, ref: Ref, match: _Match) -> Node | None:
    """Return the node whose result only this view reads, whole and in row-major order."""
    node = graph.producer(ref.value)
    if node is None or not graph.only_reader(ref) or ref.spec.size != node.output.spec.size:
        return None
    if not ((regrouped := node.output.reshaped(ref.shape)) and regrouped.same_as(ref)):
        return None
    match.nodes.append(node)
    return node


def _before_nan_guard(graph: Graph, node: Node, match: _Match) -> Node | None:
    """Return the producer of `p` in ``where(isnan(p), 0, p)``, which zeroes fully masked rows."""
    match operation_of(node):
        case ("where", (Ref() as is_nan, 0, Ref() as weights)):
            test, producer = graph.producer(is_nan.value), graph.producer(weights.value)
        case _:
            return None
    if not (test and producer and graph.only_reader(is_nan) and test.output.same_as(is_nan)):
        return None
    is_test = (operation := operation_of(test)) and operation.name == "isnan"
    is_whole = producer.output.same_as(weights) and is_test and test.inputs[0].same_as(weights)
    if not is_whole or set(graph.readers(weights.value)) != {test, node}:
        return None
    match.nodes += test, producer
    return producer


def _is_cast(node: Node) -> bool:
    return isinstance(expression_of(node), Input) and all(is_float(r.spec.dtype) for r in node.refs)


def _step_back(node: Node, match: _Match) -> Ref | None:
    """Take a node into the scale or the mask, and return the scores that it reads."""
    if _is_cast(node):
        return node.inputs[0]
    operation = operation_of(node)
    if operation and (scaled := _scaled(operation)):
        match.scale *= scaled[1]
        return scaled[0]
    # A scale after the mask would scale the mask too.
    if operation is None or match.mask or match.scale != 1:
        return None
    match operation:
        case ("add", (Ref() as scores, Ref() as mask)):
            if scores.is_broadcast or scores.value.role is not Role.TEMPORARY:
                scores, mask = mask, scores
        case ("where", (Ref() as mask, Ref() as scores, float(fill))) if _hides(fill, scores):
            match.fill = fill
        case ("where", (Ref() as mask, float(fill), Ref() as scores)) if _hides(fill, scores):
            match.fill, match.hides = fill, True
        case _:
            return None
    match.mask = mask.reshaped(match.shape)
    return scores if match.mask and scores.value is not mask.value else None


def _hides(fill: float, scores: Ref) -> bool:
    """Tell whether to replace a score by `fill` is the same as to add that, in float32."""
    return fill == -math.inf or (scores.spec.dtype == FLOAT32 and -_LARGEST <= fill <= -_HUGE)


def _scaled(operation: Operation) -> tuple[Ref, float] | None:
    match operation:
        case ("multiply", (Ref() as x, float(factor)) | (float(factor), Ref() as x)):
            return x, factor
        case ("divide", (Ref() as x, float(divisor))) if divisor:
            return x, 1 / divisor
    return None


def _unscaled(graph: Graph, ref: Ref, match: _Match) -> Ref:
    """Return the queries or the keys before a factor, which the scale then takes."""
    node = graph.producer(ref.value)
    if node and graph.only_reader(ref) and expression_of(node) and (inputs := inputs_at(node, ref)):
        scaled = (operation := operation_of(node, inputs)) and _scaled(operation)
        if scaled and scaled[0].spec.dtype == ref.spec.dtype and ref.value.role is Role.TEMPORARY:
            match.nodes.append(node)
            match.scale *= scaled[1]
            return scaled[0]
    return ref


def _replace(graph: Graph, match: _Match, first: Node, last: Node) -> str | None:
    """Put attention in the place of the last product, or return why that cannot be."""
    batch = (1, 1, *match.shape[:-2])[-2:]

    def heads(ref: Ref, product: Node) -> Ref | None:
        matrix = ref.shape[-2:]
        return ref.broadcast((*product.output.shape[:-2], *matrix)).reshaped((*batch, *matrix))

    if math.prod(last.output.shape[:-2]) != math.prod(batch):
        return "the values have more heads than the scores"
    is_square = first.inputs[0].value is first.inputs[1].value
    q, k = (ref if is_square else _unscaled(graph, ref, match) for ref in first.inputs)
    fields = {"q": heads(q, first), "k": heads(k.transposed(), first)}
    fields |= {"v": heads(last.inputs[1], last), "y": heads(last.output, last)}
    if None in fields.values():
        return "no strides give the operands the heads of the softmax"
    mask, dtype = match.mask, last.output.spec.dtype
    if q.spec.dtype != dtype or not math.isfinite(match.scale):
        return "the two products differ in dtype, or the scale is not finite"
    if mask and mask.spec.dtype not in ((FLOAT32, dtype) if match.fill is None else (BOOL,)):
        return f"the mask is {mask.spec.dtype}"
    read = {value for node in match.nodes for value in node.reads}
    if last.output.value in read or not all(graph.can_delay(node, last) for node in match.nodes):
        return "an operand is overwritten in between"

    if mask:
        mask = mask.restrided((*batch, *mask.shape[-2:]), (0, 0, *mask.spec.strides)[-4:])
        sizes = zip(mask.shape, mask.spec.strides, strict=True)
        mask = mask.restrided(tuple(n if s else 1 for n, s in sizes), mask.spec.strides)
    if mask and match.fill and math.isfinite(match.fill):
        terms = Constant(0.0, FLOAT32), Constant(match.fill, FLOAT32)
        chosen = apply("where", *inputs_for(mask.spec), *terms[:: -1 if match.hides else 1])
        addend = Ref.new(mask.spec.packed(mask.spec.device, FLOAT32))
        mask = graph.derive(last.computing(chosen, [mask], addend).called("where"), before=last)
    elif mask and match.hides:
        flipped = apply("logical_not", *inputs_for(mask.spec))
        negation = last.computing(flipped, [mask], Ref.new(mask.spec)).called("logical_not")
        mask = graph.derive(negation, before=last)
    others = {"mask": mask, "stats": None, "scale": float(match.scale), "causal": False}
    graph.replace(last, last.becoming(AttentionProblem, **fields, **others).called("attention"))
    return None
