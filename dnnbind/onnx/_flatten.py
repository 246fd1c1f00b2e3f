"""From a model's proto to a `Graph`: scopes are resolved, functions expanded, branches guarded."""

from __future__ import annotations

import collections
import dataclasses
import functools
import graphlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, defs, helper

import dnnbind as db
from dnnbind.onnx import _protos as protos
from dnnbind.onnx._attributes import RefusedError, keywords_for, require_dtype
from dnnbind.onnx._files import ModelFile
from dnnbind.onnx._graph import Graph, Guards, Node, value_info
from dnnbind.onnx._operators import OPERATORS
from dnnbind.onnx._operators.control import MERGE, OUTPUT
from dnnbind.onnx._operators.table import NEWEST_OPSET, OLDEST_OPSET
from dnnbind.onnx._types import Definition, Types
from dnnbind.onnx._values import FLOAT32, INT64, Array, Known

#: Of functions and subgraphs; and of nodes, once the functions are expanded.
MAX_DEPTH, MAX_NODES = 32, 250_000


@dataclass(frozen=True)
class _Scope:
    """Where a node stands."""

    graph: Graph
    names: collections.ChainMap[str, int | None]
    opsets: protos.Opsets
    guards: Guards = ()
    #: Those of the call, inside a function.
    attributes: Mapping[str, AttributeProto] = dataclasses.field(default_factory=dict)
    #: The model's own node that has been expanded to this.
    caller: NodeProto | None = None
    depth: int = 0

    def nested(self, **changes: Any) -> _Scope:
        changes.setdefault("names", self.names.new_child())
        return dataclasses.replace(self, depth=self.depth + 1, **changes)


def flatten(file: ModelFile) -> tuple[Graph, dict[int, Known]]:
    """Return a model's graph and its constants.

    Raises:
        NotSupportedError: It lists all that is refused.
        ValueError: The model is not valid.
    """
    flattener = _Flattener(file)
    graph = flattener.program(
        file.proto.graph, _Scope(Graph(), collections.ChainMap(), protos.opsets_of(file.proto))
    )
    if refused := flattener.refusals:
        lines = (f"\n  {text}" + f" ({n} times)" * (n > 1) for text, n in sorted(refused.items()))
        raise db.NotSupportedError(f"{file.name} uses what dnnbind does not run:{''.join(lines)}")
    return graph, flattener.constants


def true_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs without the weights, which older exporters list too."""
    stored = {each.name for each in graph.initializer}
    return [each for each in graph.input if each.name not in stored]


class _Flattener:
    def __init__(self, file: ModelFile) -> None:
        self.constants: dict[int, Known] = {}
        self.refusals: collections.Counter[str] = collections.Counter()
        self._file, self._types = file, Types(self.constants)
        self._functions = {(f.domain, f.name, f.overload): f for f in file.proto.functions}
        self._values, self._visits = itertools.count(1), itertools.count()

    def program(self, proto: GraphProto, scope: _Scope) -> Graph:
        """Fill the scope's graph, which is the model's or a loop's."""
        graph = scope.graph
        for each in true_inputs(proto):
            graph.inputs.append(value := next(self._values))
            scope.names[each.name] = value
            self._types.declare(value, each.type)
        for each, result in zip(proto.output, self._block(proto, scope), strict=True):
            if result is None:
                raise self._file.error("is not valid: an output has no name")
            if (info := value_info(each)).dtype is None:
                info = info._replace(dtype=self._types.dtype(result))
            label = f"output {info.name!r}"
            node = Node(OUTPUT, [result], [next(self._values)], {"dtype": info.dtype}, (), label)
            graph.nodes.append(node)
            graph.outputs += node.outputs
            graph.declared.append(info)
        for each in () if scope.depth else (*true_inputs(proto), *proto.output):
            self._check_interface(each)
        captured = [value for value in graph.free_values() if value not in self.constants]
        graph.inputs += captured
        graph.captured = len(captured)
        return graph

    def _check_interface(self, info: onnx.ValueInfoProto) -> None:
        try:
            if (kind := info.type.WhichOneof("value")) not in ("tensor_type", None):
                raise RefusedError(f"of type {kind.removesuffix('_type')}")
            if code := info.type.tensor_type.elem_type:
                require_dtype(code)
        except RefusedError as refusal:
            self.refusals[f"an input or output {refusal}"] += 1

    def _block(self, proto: GraphProto, scope: _Scope) -> list[int | None]:
        """Add a graph's weights and nodes, and return its outputs."""
        for each in (*proto.initializer, *proto.sparse_initializer):
            name = each.values.name if isinstance(each, onnx.SparseTensorProto) else each.name
            try:
                scope.names[name] = self._constant(self._array(each))
            except RefusedError as refusal:
                self.refusals[f"a weight {refusal}"] += 1
                scope.names[name] = next(self._values)
        self._nodes(proto.node, scope)
        return self._look_up((each.name for each in proto.output), scope)

    def _nodes(self, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        if scope.depth > MAX_DEPTH:
            raise self._file.error(f"nests functions or subgraphs more than {MAX_DEPTH} deep")
        try:
            nodes = protos.in_order(nodes)
        except graphlib.CycleError:
            raise self._file.error("is not valid: its nodes form a cycle") from None
        for proto in nodes:
            if next(self._visits) == MAX_NODES:
                raise self._file.error(f"has more than {MAX_NODES} nodes, with its functions'")
            node = protos.with_attributes(proto, scope.attributes)
            try:
                outputs = self._node(node, self._look_up(node.input, scope), scope)
            except RefusedError as refusal:
                self.refusals[_describe_refusal(node, scope, refusal)] += 1
                outputs = [next(self._values) for _ in node.output]
            for name, value in zip(node.output, outputs, strict=False):
                if name and name in scope.names.maps[0]:
                    raise self._file.error(f"is not valid: it defines the value {name!r} twice")
                scope.names[name] = value

    def _look_up(self, names: Iterable[str], scope: _Scope) -> list[int | None]:
        try:
            return [scope.names[name] if name else None for name in names]
        except KeyError as error:
            raise self._file.error(f"is not valid: nothing defines the value {error}") from None

    def _node(self, node: NodeProto, inputs: list[int | None], scope: _Scope) -> Sequence[Any]:
        """Add what computes a node, and return its outputs."""
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            defaults = {each.name: each for each in function.attribute_proto}
            return self._expand(function, node, defaults, inputs, scope)
        schema = self._schema(node, scope)
        try:
            if schema.since_version > NEWEST_OPSET:
                raise RefusedError(f"as opset {schema.since_version} defines it")
            return self._operator(node, schema, inputs, scope)
        except RefusedError as refusal:
            if refusal.is_final or not protos.is_function(schema):
                raise
            function = protos.function_of(
                schema, node, scope.opsets[""], map(self._types.of, inputs)
            )
            if function is None:
                raise
        return self._expand(function, node, protos.defaults_of(schema), inputs, scope)

    def _schema(self, node: NodeProto, scope: _Scope) -> defs.OpSchema:
        opset = scope.opsets.get("", 0)
        if protos.domain_of(node.domain) or isinstance(node.op_type, bytes):
            raise RefusedError
        if opset > (newest := defs.onnx_opset_version()):
            raise RefusedError(f"of opset {opset}; the installed onnx knows those up to {newest}")
        if (schema := _find_schema(node.op_type, opset)) is None:
            raise RefusedError(f"which opset {opset} does not have")
        oldest = _find_schema(node.op_type, OLDEST_OPSET)
        if oldest and schema.since_version < oldest.since_version:
            raise RefusedError(f"of opset {opset}; convert the model to {OLDEST_OPSET} or later")
        if unknown := {each.name for each in node.attribute} - schema.attributes.keys():
            raise RefusedError(f"with the unknown attribute {', '.join(sorted(unknown))}")
        try:
            protos.check_node(node, schema, opset)
        except onnx.checker.ValidationError as error:
            raise self._file.error(f"is not valid: {error}") from None
        return schema

    def _operator(
        self, node: NodeProto, schema: defs.OpSchema, inputs: list[int | None], scope: _Scope
    ) -> Sequence[Any]:
        match node.op_type:
            case "Identity":
                return inputs
            case "Constant":
                return [self._constant(self._literal(node))]
            case "If":
                return self._branches(node, inputs, scope)
        if (operator := OPERATORS.get(node.op_type)) is None:
            for each in node.attribute:  # so that what a subgraph uses is listed too
                self._read(scope, each)
            raise RefusedError
        constants = [self.constants.get(value or 0) for value in inputs]
        read = functools.partial(self._read, scope)
        keywords = keywords_for(operator, schema, node, constants, read)
        # In a model that is loaded for a half type, a tensor's dtype is not the file's.
        if node.op_type.endswith("Like") and keywords.get("dtype") is None:
            keywords["dtype"] = self._types.dtype(inputs[-1])
        if node.op_type in ("Cast", "CastLike"):
            target, source = keywords.get("to", keywords.get("dtype")), self._types.dtype(inputs[0])
            if source is not None and target is not None and source == target:
                return inputs[:1]
        outputs = [next(self._values) for _ in node.output]
        self._types.note(Definition(schema, node, inputs, outputs))
        if body := keywords.get("body"):
            inputs = [*inputs, *body.inputs[len(body.inputs) - body.captured :]]
        elif operator.is_random:
            scope.graph.calls = scope.graph.calls or next(self._values)
            inputs, keywords["seed"] = [scope.graph.calls, *inputs], _key(keywords.get("seed"))
        while inputs and inputs[-1] is None and not operator.is_variadic:
            inputs = inputs[:-1]
        owner = scope.caller or node
        label = f"{owner.op_type} node {owner.name or owner.output[0]!r}"
        scope.graph.nodes.append(Node(operator, inputs, outputs, keywords, scope.guards, label))
        return outputs

    def _read(self, scope: _Scope, attribute: AttributeProto) -> Array | Graph | None:
        if attribute.type == AttributeProto.GRAPH:
            return self.program(attribute.g, scope.nested(graph=Graph(), guards=()))
        return self._array(attribute.t) if attribute.type == AttributeProto.TENSOR else None

    def _branches(self, node: NodeProto, inputs: list[int | None], scope: _Scope) -> list[int]:
        """Add the nodes of both branches of an `If`, and one that picks each output."""
        graphs, taken = {each.name: each.g for each in node.attribute}, []
        for name, outcome in (("then_branch", True), ("else_branch", False)):
            if name not in graphs or len(graphs[name].output) != len(node.output) or not inputs:
                raise self._file.error(f"is not valid: an If lacks a {name} with its outputs")
            guards = *scope.guards, (inputs[0], outcome)
            taken.append(self._block(graphs[name], scope.nested(guards=guards)))
        outputs = [next(self._values) for _ in node.output]
        for output, pair in zip(outputs, zip(*taken, strict=True), strict=True):
            merge = Node(MERGE, [inputs[0], *pair], [output], {}, scope.guards, "If node")
            scope.graph.nodes.append(merge)
            self._types.declare(output, self._types.of(pair[0]))
        return outputs

    def _expand(
        self,
        function: FunctionProto,
        node: NodeProto,
        defaults: Mapping[str, AttributeProto],
        inputs: list[int | None],
        scope: _Scope,
    ) -> list[int | None]:
        inner = scope.nested(
            # A graph that is one of the node's attributes may read the values around the node.
            names=scope.names.new_child(dict(itertools.zip_longest(function.input, inputs))),
            opsets={**scope.opsets, **protos.opsets_of(function)},
            attributes={**defaults, **{each.name: each for each in node.attribute}},
            caller=scope.caller or node,
        )
        self._nodes(function.node, inner)
        pairs = zip(function.output, node.output, strict=False)
        return self._look_up((own if wanted else "" for own, wanted in pairs), inner)

    def _literal(self, node: NodeProto) -> Array:
        if len(node.attribute) != 1:
            raise self._file.error(f"is not valid: the Constant {node.output} needs one value")
        name, value = node.attribute[0].name, helper.get_attribute_value(node.attribute[0])
        if name in ("value", "sparse_value"):
            return self._array(value)
        if "string" in name:
            require_dtype(onnx.TensorProto.STRING)
        return np.array(value, FLOAT32 if "float" in name else INT64)

    def _array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        is_sparse = isinstance(tensor, onnx.SparseTensorProto)
        require_dtype((tensor.values if is_sparse else tensor).data_type)
        return self._file.array(tensor)

    def _constant(self, array: Array) -> int:
        self.constants[value := next(self._values)] = Known(array)
        return value


@functools.lru_cache(1024)
def _find_schema(name: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(name, opset) if defs.has(name, opset) else None


def _describe_refusal(node: NodeProto, scope: _Scope, refusal: RefusedError) -> str:
    name = f"{node.domain}.{node.op_type}" if protos.domain_of(node.domain) else node.op_type
    text = f"{name} {refusal}".strip()
    return f"{text}, in {scope.caller.op_type}" if scope.caller else text


def _key(seed: float | None) -> int:
    """Return a random operator's key: the same in each process if its node has a seed."""
    entropy = None if seed is None else int(np.float64(seed).view(np.uint64))
    return int(np.random.default_rng(entropy).integers(2**62))
