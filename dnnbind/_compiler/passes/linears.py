"""Products and convolutions that are dense layers. Those have the most epilogues and kernels."""

from __future__ import annotations

import math

from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Ref, Role
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.problems.linear import LinearProblem
from dnnbind._core.problems.matmul import MatmulProblem
from dnnbind._core.spec import packed_spec

# cuDNN pads so few channels, and so multiplies mostly zeros. From so many taps on, that costs more
# than to gather the patches, and they no longer fit the stem kernel.
_FEW_CHANNELS, _MANY_TAPS = 4, 64


def products_as_linears(graph: Graph) -> None:
    """Turn each product with one matrix on the right into a dense layer."""
    for node in graph.nodes():
        problem = node.problem
        if not isinstance(problem, MatmulProblem) or problem.has_beta or node.scalars[0] != 1:
            continue
        x, matrix, result = node.named["a"], node.named["b"], node.output
        bias, last = node.named.get("bias"), len(result.shape) - 1
        if len(matrix.shape) != 2 or not _has_rows(x) or not _has_rows(result):
            continue
        if bias and not (bias := bias.broadcast(result.shape).vector((last,))):
            continue
        fields = {"x": x, "w": matrix.transposed(), "bias": bias, "result": result}
        graph.replace(node, node.becoming(LinearProblem, **fields, residual=None, activation=None))


def convolutions_as_linears(graph: Graph) -> None:
    """Turn 1x1 filters with channels last, and large disjoint patches, into dense layers."""
    for node in graph.nodes():
        problem = node.problem
        if type(problem) is not ConvProblem or problem.direction is not Direction.FORWARD:
            continue
        geometry, taps = problem.geometry, problem.w.shape[2:]
        is_plain = geometry.groups == 1 and not any(map(any, geometry.padding))
        if not (is_plain and geometry.stride == taps) or node.policy.engine != "auto":
            continue
        if not problem.has_multiply_adds:
            continue
        is_tiling = geometry.window(taps) == taps and not geometry.flip
        if math.prod(taps) == 1:
            _pointwise(graph, node)
        elif is_tiling and problem.x.shape[1] <= _FEW_CHANNELS and math.prod(taps) >= _MANY_TAPS:
            _patches(graph, node)


def _has_rows(ref: Ref) -> bool:
    """Tell whether a view is a matrix with contiguous rows, once its leading axes are merged."""
    ordered = ref.permuted((*(a for a in ref.spec.order if a != len(ref.shape) - 1), -1))
    matrix = ref.spec.size and ordered.reshaped((ref.spec.size // ref.shape[-1], ref.shape[-1]))
    return bool(matrix and (matrix.shape[1] == 1 or matrix.spec.strides[1] == 1))


def _channels_last(ref: Ref) -> Ref:
    return ref.permuted((0, *range(2, len(ref.shape)), 1))


def _as_linear(node: Node, x: Ref, w: Ref) -> Node:
    fields, y = node.fields, _channels_last(node.output)
    residual = fields["residual"] and _channels_last(fields["residual"])
    epilogue = {"bias": fields["bias"], "residual": residual, "activation": fields["activation"]}
    return node.becoming(LinearProblem, x=x, w=w, result=y, **epilogue)


def _pointwise(graph: Graph, node: Node) -> None:
    x = _channels_last(node.named["x"])
    if _has_rows(x) and _has_rows(_channels_last(node.output)):
        graph.replace(node, _as_linear(node, x, node.named["w"].permuted((0, 1))))


def _patches(graph: Graph, node: Node) -> None:
    """Each patch becomes a row, whose taps and channels are in the memory order of `x`."""
    node = _writing_channels_last(graph, node)
    x, w, y = node.named["x"], node.named["w"], node.output
    inner, strides = [axis for axis in x.spec.order if axis], x.spec.strides
    steps = (strides[0], *(s * n for s, n in zip(strides[2:], w.shape[2:], strict=True)))
    shape = (y.shape[0], *y.shape[2:], *(w.shape[axis] for axis in inner))
    patches = x.restrided(shape, (*steps, *(strides[axis] for axis in inner)))
    rows, filters = (
        _as_rows(graph, node, r, len(inner)) for r in (patches, w.permuted((0, *inner)))
    )
    graph.replace(node, _as_linear(node, rows, filters))


def _writing_channels_last(graph: Graph, node: Node) -> Node:
    """Return the convolution with the order in which a dense layer writes, if its readers allow."""
    y, position = node.output, graph.position(node)
    if y.value.role is Role.TEMPORARY and graph.producer(y.value) and not y.spec.channels_last:
        new = Ref.new(packed_spec(y.shape, y.spec.dtype, y.spec.device, channels_last=True))
        graph.update(graph.rebased([node, *graph.readers(y.value)], y, new) or {})
    return graph.at(position) or node


def _as_rows(graph: Graph, node: Node, ref: Ref, axes: int) -> Ref:
    """Return a row-major copy, with so many of its last axes merged."""
    spec, shape = ref.spec, (*ref.shape[:-axes], math.prod(ref.shape[-axes:]))
    target = Ref.new(packed_spec(spec.shape, spec.dtype, spec.device))
    copy = graph.derive(node.copying(ref, target, "gather patches"), before=node)
    return copy._replace(spec=packed_spec(shape, spec.dtype, spec.device))
