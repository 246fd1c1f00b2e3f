"""Running a graph, part by part."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import dnnbind as db
from dnnbind.onnx._evaluate import evaluate
from dnnbind.onnx._graph import Graph, Node
from dnnbind.onnx._precision import mark_sensitive
from dnnbind.onnx._schedule import Part, parts_of
from dnnbind.onnx._values import FLOAT32, INT64, DType, Known, Value, downloaded, each_array


class Settings(NamedTuple):
    """What a model and the bodies of its loops share."""

    constants: Mapping[int, Known]
    half: DType | None
    cuda_graph: bool


class Program:
    """A graph that is called with tensors, on the default device, and returns new ones."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.captured, self._declared = graph.captured, graph.declared
        nodes = [_with_program(node, settings) for node in graph.nodes]
        if settings.half is not None:
            mark_sensitive(nodes)
        self._inputs, self._outputs, self._counter = graph.inputs, graph.outputs, graph.calls
        self._parts = parts_of(dataclasses.replace(graph, nodes=nodes), settings.constants)
        self._calls = itertools.count()

        def model(part: Part, *arguments: Value) -> tuple[Value, ...]:
            return _run(settings, part, arguments)

        # One function for all parts, so that those share their weights and their scratch memory.
        self._eager = model
        self._compiled = db.compile(model, freeze=True, cuda_graph=settings.cuda_graph)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        """Return the outputs."""
        values = self._start(inputs)
        for part in self._parts:
            self._advance(part, values)
        return tuple([each_array(_owned, values[output]) for output in self._outputs])

    def explain(self, *inputs: Any) -> str:
        """Return `compile`'s table for each compiled part. All but the last part must run."""
        values, texts = self._start(inputs), []
        for number, part in enumerate(self._parts, 1):
            title = f"Part {number} of {len(self._parts)}"
            if part.is_compiled:
                table = self._compiled.explain(part, *_arguments(part, values))
                texts.append(f"{title}\n{table}" if len(self._parts) > 1 else table)
            else:
                waiting = (node.label for node in part.nodes if node.operator.waits)
                texts.append(f"{title}, not compiled: {', '.join(waiting)}")
            if part is not self._parts[-1]:
                self._advance(part, values)
        return "\n\n".join(texts)

    def no_results(self, output: int) -> db.Tensor:
        """Return an empty stack of one output, as it is declared."""
        _, shape, dtype = self._declared[output]
        sizes = (size if isinstance(size, int) else 0 for size in shape or ())
        return db.empty((0, *sizes), dtype=FLOAT32 if dtype is None else dtype)

    def _start(self, inputs: Sequence[Any]) -> dict[int, Any]:
        values = dict(zip(self._inputs, inputs, strict=True))
        if self._counter:
            values[self._counter] = db.full((), next(self._calls), dtype=INT64)
        return values

    def _advance(self, part: Part, values: dict[int, Any]) -> None:
        run = self._compiled if part.is_compiled else self._eager
        values.update(zip(part.results, run(part, *_arguments(part, values)), strict=True))


def _with_program(node: Node, settings: Settings) -> Node:
    if "body" not in node.attributes:
        return node
    body = Program(node.attributes["body"], settings)
    return dataclasses.replace(node, attributes=node.attributes | {"body": body})


def _arguments(part: Part, values: Mapping[int, Any]) -> list[Value]:
    return [
        each_array(downloaded, values[each]) if each in part.downloads else values[each]
        for each in part.arguments
    ]


def _run(settings: Settings, part: Part, arguments: Sequence[Value]) -> tuple[Value, ...]:
    own: dict[Any, Any] = dict(zip(part.arguments, arguments, strict=True))
    get: Any = collections.ChainMap(own, settings.constants).get  # type: ignore[arg-type]
    is_taken = functools.cache(lambda condition: bool(downloaded(get(condition)).array.item()))
    for node in part.nodes:
        if all(is_taken(condition) == outcome for condition, outcome in node.guards):
            results = evaluate(node, [*map(get, node.inputs)], node in part.on_host, settings.half)
            own.update(zip(node.outputs, results, strict=False))
    return tuple(map(get, part.results))


def _owned(value: db.Tensor | Known) -> db.Tensor:
    return db.asarray(np.array(value.array)) if isinstance(value, Known) else value
