"""Reading the nodes before a result as a formula of one array, to find what it spells out."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.passes.matching import expression_of, inputs_at, is_float, operation_of
from dnnbind._compiler.passes.polynomials import (
    Polynomial,
    UnmatchedError,
    X,
    as_polynomial,
    function,
)
from dnnbind._compiler.values import Ref, Value
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import DType
from dnnbind._core.elementwise.expression import (
    Apply,
    Constant,
    Convert,
    Expression,
    Input,
    evaluation_order,
)
from dnnbind._core.problems.reduce import ReduceProblem

# The longest chain of nodes in a formula.
_MAX_DEPTH = 12
# How far a coefficient may be from the exact one: as far as rounding it to the dtype moves it.
_TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-21, "float64": 2**-48}


def maximum(*arguments: Polynomial | float) -> Polynomial:
    """Return the atom for the larger of two."""
    return function("maximum", *sorted(map(as_polynomial, arguments), key=lambda each: each.shape))


def minimum(*arguments: Polynomial | float) -> Polynomial:
    """Return the atom for the smaller of two."""
    return function("minimum", *sorted(map(as_polynomial, arguments), key=lambda each: each.shape))


def sigmoid(x: Polynomial) -> Polynomial:
    """Return ``1 / (1 + exp(-x))``."""
    return (1 + function("exp", -x)) ** -1


def _power(base: Polynomial, exponent: Polynomial) -> Polynomial:
    if exponent.number is None:
        raise UnmatchedError
    return base**exponent.number


#: The rows of the elementwise table that are not atoms of their own name.
_ROWS: dict[str, Callable[..., Polynomial]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "power": _power,
    "power_by_scalar": _power,
    "reciprocal": lambda x: x**-1,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "maximum": maximum,
    "minimum": minimum,
    "relu": lambda x: maximum(x, 0),
    "relu6": lambda x: minimum(maximum(x, 0), 6),
    "hardsigmoid": lambda x: minimum(maximum(x + 3, 0), 6) / 6,
    "sigmoid": sigmoid,
}


def tolerance(dtype: DType) -> float:
    """Return how closely a formula for this dtype must match a pattern."""
    return _TOLERANCES[dtype.name]


class Formula:
    """What an elementwise node computes from `x`, which is a view in that node's index space."""

    def __init__(self, graph: Graph, node: Node, x: Ref) -> None:
        self.x = x
        #: Those of its reductions, if it has any.
        self.axes: Shape | None = None
        self._graph = graph
        self._known: dict[Ref, Polynomial] = {}
        self.polynomial = self._of_node(node, node.inputs, 0)

    def _of_node(self, node: Node, inputs: Sequence[Ref], depth: int) -> Polynomial:
        root, values = expression_of(node), dict[Expression, Polynomial]()
        assert root
        match operation_of(node, inputs):  # JAX starts a maximum from -inf
            case ("maximum", (float(n), Ref() as ref) | (Ref() as ref, float(n))) if n == -math.inf:
                return self._of_ref(ref, depth + 1)
        for each in evaluation_order(root):
            if isinstance(each, Apply):
                row = _ROWS.get(each.name) or functools.partial(function, each.name)
                values[each] = row(*map(values.__getitem__, each.arguments))
            elif isinstance(each, Input):
                values[each] = self._of_ref(inputs[each.position], depth + 1)
            elif isinstance(each, Convert):
                raise UnmatchedError
            else:
                number = each.value if isinstance(each, Constant) else node.scalars[each.position]
                values[each] = _finite(number)
        return values[root]

    def _of_ref(self, ref: Ref, depth: int) -> Polynomial:
        if ref.same_as(self.x):
            return X
        if ref not in self._known:
            producer = self._graph.producer(ref.value)
            dtype, own = ref.spec.dtype, self.x.spec.dtype
            # A narrower type, or an integer one, would round on the way.
            is_wide = dtype == own or (is_float(dtype) and dtype.itemsize > own.itemsize)
            if producer is None or depth > _MAX_DEPTH or not (is_wide or _is_test(producer)):
                raise UnmatchedError
            if type(producer.problem) is ReduceProblem:
                self._known[ref] = self._of_reduction(producer, producer.problem, ref, depth)
            elif expression_of(producer) and (inputs := inputs_at(producer, ref)) is not None:
                self._known[ref] = self._of_node(producer, inputs, depth)
            else:
                raise UnmatchedError
        return self._known[ref]

    def _of_reduction(self, node: Node, problem: ReduceProblem, ref: Ref, depth: int) -> Polynomial:
        """Each element must get the result of its own slice."""
        kept = node.output._replace(spec=problem.kept_results[0])
        if problem.a.shape != ref.shape or not ref.same_as(kept.broadcast(ref.shape)):
            raise UnmatchedError
        axes = tuple(sorted(problem.axes))
        if self.axes not in (None, axes) or problem.ddof:
            raise UnmatchedError
        self.axes = axes
        terms = self._of_ref(node.inputs[0], depth + 1)
        if problem.operation == "sum":
            return function("mean", terms) * math.prod(ref.shape[axis] for axis in axes)
        return function(problem.operation, terms)


def formulas_of(graph: Graph, node: Node) -> Iterator[Formula]:
    """Yield the ways to read a node as a formula of one array of its dtype, the longest first."""
    dtype, sources = node.output.spec.dtype, list[Ref]()
    inputs: Sequence[Ref] | None = node.inputs if expression_of(node) and is_float(dtype) else None
    # Every path back from the node passes through the array, so any one path will do.
    while inputs and len(sources) < _MAX_DEPTH:
        sources.append(ref := min(inputs, key=lambda each: each.is_broadcast))
        producer = graph.producer(ref.value)
        inputs = inputs_at(producer, ref) if producer and expression_of(producer) else None
    for x in reversed(sources):
        if x.spec.dtype == dtype and graph.is_immutable(x.value):
            try:
                yield Formula(graph, node, x)
            except UnmatchedError:
                continue


def after_reductions(graph: Graph) -> Iterator[Node]:
    """Yield, from the end, the nodes whose formulas could hold a reduction."""
    reduced: set[Value] = set()
    for node in graph.nodes():
        is_derived = expression_of(node) and not reduced.isdisjoint(node.reads)
        # A scale, a bias or a mask is a second array, so no formula reaches past it.
        is_derived = is_derived and all(r.value in reduced for r in node.inputs if r.is_broadcast)
        if is_derived or type(node.problem) is ReduceProblem:
            reduced.update(node.writes)
    return (n for n in graph.nodes(backwards=True) if n.output.value in reduced and not n.is_copy)


def _is_test(node: Node) -> bool:
    root = expression_of(node)
    return isinstance(root, Apply) and root.dtype == node.output.spec.dtype == np.dtype(bool)


def _finite(number: Any) -> Polynomial:
    if not math.isfinite(number):
        raise UnmatchedError
    return as_polynomial(float(number))
