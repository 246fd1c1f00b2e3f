"""Splitting an ATen graph between dnnbind and PyTorch.

Each node that computes has a *stage*: an odd one is a part that dnnbind runs, and an even one is
PyTorch's. A view has none. Whoever reads it takes it again, so that no view is ever copied, and
PyTorch's results alias each other as the model's would.
"""

from __future__ import annotations

import collections
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree

from dnnbind.integrations.torch._backend.aten import ROWS
from dnnbind.integrations.torch._backend.lowering import supported_nodes
from dnnbind.integrations.torch._backend.part import Part, Shared
from dnnbind.integrations.torch._backend.sizes import SYMBOLIC, Symbols

_SIZES_KEPT = 512


def partitioned(
    module: fx.GraphModule, example_inputs: Sequence[Any], *, autotune: bool, cuda_graph: bool
) -> Any:
    """Return the function that runs a graph, which mutates nothing."""
    graph, symbols, device = module.graph, Symbols(module.graph), _device(module.graph)
    shared = Shared(device, symbols, autotune, cuda_graph)
    partition = _Partition(graph, symbols, supported_nodes(graph, symbols, device))
    outer = fx.GraphModule(module, partition.outer_graph(shared, _weights(graph, device)))
    logging.getLogger("dnnbind").info("%s", partition)
    return make_boxed_func(outer.forward)


def _device(graph: fx.Graph) -> torch.device:
    """Return the graph's first GPU. Beside one, work on the CPU is only bookkeeping."""
    values = _pytree.tree_leaves([node.meta.get("val") for node in graph.nodes])
    gpus = (each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda)
    return next(gpus, torch.device("cpu"))


def _weights(graph: fx.Graph, device: torch.device) -> set[fx.Node]:
    """Return the parameters, buffers and constants, whose addresses seldom change."""
    context, placeholders = TracingContext.try_get(), graph.find_nodes(op="placeholder")
    static = context.fw_metadata.static_input_indices if context and context.fw_metadata else []
    nodes = [*(placeholders[i] for i in static), *graph.find_nodes(op="get_attr", sort=False)]
    values = {n: v for n in nodes if isinstance(v := n.meta.get("val"), torch.Tensor)}
    return {node for node, v in values.items() if v.device == device and not free_symbols(v)}


class _Partition:
    def __init__(self, graph: fx.Graph, symbols: Symbols, supported: set[fx.Node]) -> None:
        self._graph, self._symbols = graph, symbols
        self._views: set[fx.Node] = set()
        self._stages: dict[fx.Node, int] = {}
        self._stage_early(supported)
        self._stage_late()

    def _stage_early(self, supported: set[fx.Node]) -> None:
        """That takes the fewest parts. PyTorch's nodes keep their order, for its random numbers."""
        latest, ready = 0, collections.defaultdict[fx.Node, int](int)
        for node in self._graph.nodes:
            if node.op in ("placeholder", "get_attr", "output") or self._is_size(node):
                continue
            ready[node] = max((ready[each] for each in node.all_input_nodes), default=0)
            is_own = node in supported
            source: Any = node.args[0] if node.target is operator.getitem else node
            if is_own and ROWS[source.target].is_view:
                self._views.add(node)
            else:
                stage = ready[node] + (ready[node] % 2 != is_own)
                if not is_own:
                    stage = latest = max(stage, latest)
                self._stages[node] = ready[node] = stage

    def _stage_late(self) -> None:
        """Move a node on to the first part that reads it, such as a mask or a cast of weights."""
        for node in reversed(self._stages):
            is_own = self._stages[node] % 2 and node.target is not operator.getitem
            if is_own and (first := min(self._reading_stages(node, True), default=0)) % 2:
                items = (user for user in node.users if user.target is operator.getitem)
                self._stages.update(dict.fromkeys((node, *items), first))

    def _reading_stages(self, node: fx.Node, through_items: bool = False) -> Iterator[int]:
        """Yield the stages that read a node's values. The graph's output counts as stage 0."""
        for user in node.users:
            if user in self._views or (through_items and user.target is operator.getitem):
                yield from self._reading_stages(user)
            elif not self._is_size(user):
                yield self._stages.get(user, 0)

    def __str__(self) -> str:
        nodes = [n for n in self._stages if n.target is not operator.getitem]
        left = collections.Counter(str(n.target) for n in nodes if not self._stages[n] % 2)
        parts = len({stage for stage in self._stages.values() if stage % 2})
        names = ", ".join(f"{name} ({count})" for name, count in left.most_common()) or "none"
        return (
            f"dnnbind runs {len(nodes) - left.total()} of {len(nodes)} operators, "
            f"in {parts} part(s); PyTorch runs {names}"
        )

    def outer_graph(self, shared: Shared, weights: set[fx.Node]) -> fx.Graph:
        """Return a graph of PyTorch's nodes, and of one call for each part."""
        outer, copies = fx.Graph(), dict[fx.Node, fx.Node]()

        def fetch(node: fx.Node) -> fx.Node:
            if node not in copies and self._is_size(node):
                copies[node] = outer.call_function(self._size_function(node), (numbers,))
            elif node not in copies:
                copies[node] = outer.node_copy(node, fetch)
            return copies[node]

        for node in self._graph.find_nodes(op="placeholder"):
            fetch(node)
        numbers = tuple(map(fetch, self._symbols.placeholders))
        members = collections.defaultdict(list)
        for node, stage in self._stages.items():
            members[stage].append(node)
        for stage, nodes in sorted(members.items()):
            if stage % 2 == 0:
                for node in nodes:
                    fetch(node)
                continue
            part = self._part(shared, stage, nodes, weights)
            inputs = tuple(map(fetch, part.weights)), tuple(map(fetch, part.inputs))
            call = outer.call_function(part.run, (numbers, *inputs))
            for i, node in enumerate(part.outputs):
                copies[node] = outer.call_function(operator.getitem, (call, i))
        outer.output(fx.map_arg(self._graph.output_node().args[0], fetch))
        return outer

    def _is_size(self, node: fx.Node) -> bool:
        value = node.meta.get("val")
        is_number = node.op == "call_function" and isinstance(value, SYMBOLIC)
        return is_number and self._symbols.determine(value)

    def _size_function(self, node: fx.Node) -> Callable[..., Any]:
        value, symbols = node.meta["val"], self._symbols
        cached = functools.lru_cache(_SIZES_KEPT)(lambda numbers: symbols.at(numbers).of(value))

        def size(numbers: tuple[int, ...]) -> Any:  # FX needs a function with a name
            return cached(numbers)

        return size

    def _part(self, shared: Shared, stage: int, own: list[fx.Node], weights: set[fx.Node]) -> Part:
        nodes: dict[fx.Node, None] = {}
        inputs: dict[fx.Node, None] = {}

        def add(node: fx.Node) -> None:
            for each in node.all_input_nodes:
                if each in nodes or isinstance(each.meta["val"], SYMBOLIC):
                    continue
                if each in self._views:
                    add(each)
                else:
                    inputs[each] = None
            nodes[node] = None

        for node in own:
            add(node)
        closed_over = [each for each in inputs if each in weights]
        passed = [each for each in inputs if each not in weights]
        outputs = [node for node in own if set(self._reading_stages(node)) - {stage}]
        return Part(shared, list(nodes), closed_over, passed, outputs)
