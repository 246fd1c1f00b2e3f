"""From a trace to a graph: deciding which memory is one value, and which values are constants."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dnnbind._compiler.constants import Constants
from dnnbind._compiler.externals import Block, External, blocks_of
from dnnbind._compiler.graph import Graph
from dnnbind._compiler.node import Node
from dnnbind._compiler.tracer import Call, Tracer, Use
from dnnbind._compiler.values import Ref, Role, Value
from dnnbind._core.dtypes import UINT8, bits_dtype, compute_dtype, is_float8, widen
from dnnbind._core.elementwise.expression import Apply, Scalar
from dnnbind._core.options import DEFAULT_POLICY
from dnnbind._core.problems.conv import ConvProblem
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import packed_spec


class Translation(NamedTuple):
    """A graph, and how it meets a call."""

    graph: Graph
    blocks: list[Block]
    results: list[Ref]


def translate(tracer: Tracer, constants: Constants | None, freeze: bool, fold: bool) -> Translation:
    """Return the graph of a finished trace."""
    blocks = blocks_of(tracer.externals)
    nodes: list[Node] = []
    places: dict[External, tuple[Value, int]] = {}
    positions = {each: i for i, each in enumerate(tracer.externals)}
    for block in blocks:
        value, is_private = block.value, all(each.is_private for each in block.members)
        value.role = Role.EXTERNAL
        if is_private and _is_written(block):
            nodes.append(_fresh_copy(block, tracer))
            value = nodes[-1].output.value
        if constants and (is_private or (freeze and _may_freeze(block, constants))):
            block.value.role = Role.CONSTANT
            constants.freeze(block)
        elif constants and fold and _may_fold(block):
            block.value.role = Role.CONSTANT
            constants.borrow(block, positions[block.members[0]])
        places |= {each: (value, each.ptr - block.base) for each in block.members}

    nodes += (_node(call, places) for call in tracer.calls)
    results = [Ref(*_place(use, places), use.spec) for use in tracer.results]
    return Translation(Graph(nodes, constants), blocks, results)


def _is_written(block: Block) -> bool:
    return any(each.is_written for each in block.members)


def _may_freeze(block: Block, constants: Constants) -> bool:
    return all(each.view for each in block.members) and not constants.pool.is_written(block)


def _may_fold(block: Block) -> bool:
    return all(each.view and not (each.staged or each.is_written) for each in block.members)


def _fresh_copy(block: Block, tracer: Tracer) -> Node:
    """Return the node with which each call starts from a private array's first values."""
    for each in block.members:
        each.is_read, each.is_written = True, False
    low = min(each.span.start for each in block.members) - block.base
    whole = packed_spec((block.value.nbytes,), UINT8, tracer.device)
    spec, _ = whole.part((whole.size - low,), low)
    refs = Ref(block.value, low, spec), Ref(Value(whole.size), low, spec)
    return Node(ElementwiseProblem.copy(spec, spec), refs, (), DEFAULT_POLICY, ("copy",), "")


def _place(use: Use, places: dict[External, tuple[Value, int]]) -> tuple[Value, int]:
    value, start = places[use.memory] if isinstance(use.memory, External) else (use.memory, 0)
    return value, start + use.offset


def _node(call: Call, places: dict[External, tuple[Value, int]]) -> Node:
    work, dtype = call.work, call.uses[-1].spec.dtype
    operands = zip(call.uses, work.problem.operands.values(), strict=True)
    refs = tuple(Ref(*_place(use, places), spec) for use, spec in operands)
    node = Node(work.problem, refs, call.scalars, work.policy, (work.name,), call.line)
    if isinstance(work.problem, ConvProblem):
        return node.changed(is_compiled=True)
    if not isinstance(work.problem, ElementwiseProblem):
        return node
    if work.name == "activation" and isinstance(work.problem.expression, Apply):
        return node.called(work.problem.expression.name)
    if not work.problem.is_fill or is_float8(dtype):
        return node
    # A fill moves bits. As a number it can be part of an expression.
    number = widen(np.array(call.scalars[0], bits_dtype(dtype)).view(dtype)).item()
    output = node.output._replace(spec=call.uses[-1].spec)
    return node.computing(Scalar(0, compute_dtype(dtype)), [], output, (number,))
