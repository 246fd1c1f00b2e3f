"""Running the table's functions on a graph's nodes, and finding the nodes that they take."""

from __future__ import annotations

import contextlib
import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree

import dnnbind as db
from dnnbind.integrations.torch._backend.aten import ROWS
from dnnbind.integrations.torch._backend.aten.table import Call, Flags
from dnnbind.integrations.torch._backend.sizes import SYMBOLIC, Sizes, Symbols
from dnnbind.integrations.torch._memory import DTYPES

#: What dnnbind raises for operands or arguments that it does not take.
REFUSALS = db.NotSupportedError, ValueError, TypeError, OverflowError, IndexError


def arguments(node: fx.Node, values: Mapping[fx.Node, Any], sizes: Sizes) -> Any:
    """Return a node's positional and keyword arguments, with values for the nodes among them."""

    def value(each: fx.Node) -> Any:
        return values[each] if each in values else sizes.of(each.meta["val"])

    return fx.map_arg((node.args, node.kwargs), value)


def lower(
    node: fx.Node, values: Mapping[fx.Node, Any], sizes: Sizes, flags: Flags, checks: list[Any]
) -> Any:
    """Return a node's result, or the first of its results, as dnnbind computes them."""
    args, kwargs = arguments(node, values, sizes)
    if node.target is operator.getitem:
        return args[0][args[1]]
    examples = _tensors(node.meta["val"])
    call = Call(sizes.of(examples[0].shape), DTYPES[examples[0].dtype], flags, checks)
    result = ROWS[node.target].function(call, *args, **kwargs)
    is_one = isinstance(node.meta["val"], torch.Tensor)
    results = [result] if isinstance(result, db.Tensor) else result
    for own, example in zip(results, examples, strict=False):
        if (own.shape, own.dtype.name) != (sizes.of(example.shape), DTYPES.get(example.dtype)):
            raise db.NotSupportedError(f"{node.target} gives {own}, unlike PyTorch")
    return results[0] if is_one else results


def _tensors(value: Any) -> list[Any]:
    return [each for each in _pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]


def supported_nodes(graph: fx.Graph, symbols: Symbols, device: torch.device) -> set[fx.Node]:
    """Return the nodes for which the table has a function that takes their example's operands."""
    found: set[fx.Node] = set()
    sizes = symbols.at(symbols.example)

    def attempt(node: fx.Node) -> bool:
        values = {}
        for each in node.all_input_nodes:
            if isinstance(example := each.meta["val"], torch.Tensor):
                values[each] = db.empty(sizes.of(example.shape), dtype=DTYPES[example.dtype])
        try:
            results = lower(node, values, sizes, Flags(), [])
        except REFUSALS as error:
            logging.getLogger("dnnbind").debug("PyTorch keeps %s: %s", node.target, error)
            return False
        taken: list[Any] = [user.args[1] for user in node.users if user.target is operator.getitem]
        return isinstance(results, db.Tensor) or (
            len(taken) == len(node.users) and all(i < len(results) for i in taken)
        )

    def attempt_all() -> None:
        for node in graph.nodes:
            if node.target is operator.getitem:
                is_supported = node.args[0] in found
            else:
                is_supported = _is_candidate(node, symbols, device) and attempt(node)
            if is_supported:
                found.add(node)
        raise _DoneError

    # In a trace, tensors take no memory and operations only check their arguments.
    with contextlib.suppress(_DoneError), db.options(device=str(device)):
        db.compile(attempt_all)()
    return found


class _DoneError(Exception):
    """Ends a trace of which no program is wanted."""


def _is_candidate(node: fx.Node, symbols: Symbols, device: torch.device) -> bool:
    row = ROWS.get(node.target) if node.op == "call_function" else None
    inputs: Sequence[Any] = [each.meta.get("val") for each in node.all_input_nodes]
    if not (row and all(isinstance(each, (torch.Tensor, *SYMBOLIC)) for each in inputs)):
        return False
    results = _tensors(node.meta.get("val"))
    if node.kwargs.get("pin_memory") or not (results and symbols.determine([results[0], *inputs])):
        return False
    # A new tensor begins with its storage, though PyTorch's scatters keep their input's offset.
    is_placed = row.is_view or statically_known_true(results[0].storage_offset() == 0)
    is_placed = is_placed or not any("as_strided" in str(n.target) for n in node.graph.nodes)
    is_dense = all(map(_is_dense, (results[0], *_tensors(inputs))))
    operands = [each for each in _tensors(inputs) if each.ndim or not each.is_cpu]
    is_here = all(each.device == device for each in (results[0], *operands))
    return is_placed and is_dense and is_here and row.when(node)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_strided = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())
    return is_strided and tensor.dtype in DTYPES
