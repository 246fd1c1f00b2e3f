"""Channels last throughout, where tensor cores want that."""

from __future__ import annotations

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Ref, Role, Value
from dnnbind._core.dtypes import FLOAT32, is_half
from dnnbind._core.layout import packed_strides
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.problems.grid_sample import GridSampleProblem
from dnnbind._core.spec import Spec, make_spec, packed_spec

# cuDNN converts the layout around a lone convolution as quickly as a copy would.
_MIN_CONVOLUTIONS = 2


def choose_layouts(graph: Graph) -> None:
    """Give such convolutions channels last, and let all that follows them keep that order.

    A value keeps the order of the trace if a view of it could not be had in the new one.
    """
    wanted = [node for node in graph.nodes() if _wants_channels_last(node)]
    if sum(not _is_depthwise(node) for node in wanted) < _MIN_CONVOLUTIONS:
        return
    moved: set[Value] = set()
    copies: dict[Ref, Ref] = {}
    for traced in graph.nodes():
        node = traced
        if _wants_channels_last(node):
            node = _read_channels_last(graph, node, copies)
            order: Spec | None = _channels_last(node.output.spec)
        elif order := _following(node, moved):  # a residual may have been copied already
            graph.replace(
                node, node := node.on([*map(copies.get, node.inputs, node.inputs), *node.outputs])
            )
        result = node.output
        if order is None or result.value.role is not Role.TEMPORARY:
            continue
        if order is result.spec:
            if _wants_channels_last(node):  # so a copy that a reshape has caused follows, and goes
                moved.add(result.value)
        elif graph.producer(result.value):
            users = [node, *graph.readers(result.value)]
            new = Ref.new(order)
            graph.update(graph.rebased(users, result, new) or {})
            moved.add(new.value)


def _wants_channels_last(node: Node) -> bool:
    problem = node.problem
    if type(problem) is not ConvProblem or problem.direction is Direction.FILTER:
        return False
    dtype = problem.x.dtype
    return problem.has_multiply_adds and (is_half(dtype) or (dtype == FLOAT32 and node.policy.tf32))


def _is_depthwise(node: Node) -> bool:
    return isinstance(node.problem, ConvProblem) and node.problem.is_depthwise


def _channels_last(spec: Spec) -> Spec:
    return packed_spec(spec.shape, spec.dtype, spec.device, channels_last=True)


def _read_channels_last(graph: Graph, node: Node, copies: dict[Ref, Ref]) -> Node:
    """Return the convolution on an input with its channels last, which may be a shared copy."""
    x, *others = node.refs
    if x.spec.channels_last:
        return node
    wanted = _channels_last(x.spec)
    if x.spec.has_strides(wanted.strides):  # it fits both orders
        fields = wanted.shape, wanted.strides, wanted.dtype, wanted.device
        converted = x._replace(spec=make_spec(*fields, x.spec.alignment, True))
    elif not (converted := copies.get(x)):  # type: ignore[assignment]
        converted = graph.derive(node.copying(x, Ref.new(wanted), "to NHWC"), before=node)
        if graph.is_immutable(x.value):
            copies[x] = converted
    graph.replace(node, node := node.on([converted, *others]))
    return node


def _following(node: Node, moved: set[Value]) -> Spec | None:
    """Return the result in the order of the first input that has moved, as an eager call has it."""
    spec = node.output.spec
    # A grid has the result's rank, but other axes.
    for ref in node.inputs[:1] if isinstance(node.problem, GridSampleProblem) else node.inputs:
        if ref.value in moved and len(ref.shape) == len(spec.shape) and not ref.is_broadcast:
            strides = packed_strides(spec.shape, ref.spec.order)
            return make_spec(
                spec.shape, strides, spec.dtype, spec.device, 0, ref.spec.channels_last
            )
    return None
