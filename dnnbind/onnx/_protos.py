"""What a node's proto means: its place in the order, its schema, and its function."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, checker, defs

#: By domain. The default one is "".
Opsets = Mapping[str, int]


def opsets_of(proto: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    """Return the version of each domain that a model or a function imports."""
    return {domain_of(each.domain): each.version for each in proto.opset_import}


def domain_of(name: str) -> str:
    """Return a domain's usual spelling."""
    return "" if name == "ai.onnx" else name


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Return the nodes, each after those that it reads. Converters often leave them otherwise.

    Raises:
        graphlib.CycleError: There is no such order.
    """
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = {
        i: [producers[name] for name in _names_read(node) if name in producers]
        for i, node in enumerate(nodes)
    }
    if all(earlier < i for i, each in needs.items() for earlier in each):
        return list(nodes)
    return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]


def _names_read(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in (each.g for each in node.attribute if each.type == AttributeProto.GRAPH):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _names_read(inner)]
        yield from {*read, *(each.name for each in graph.output)} - own


def with_attributes(node: NodeProto, outer: Mapping[str, AttributeProto]) -> NodeProto:
    """Return a function's node with the caller's attributes in place of its references."""
    if not any(each.ref_attr_name for each in node.attribute):
        return node
    bound = NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for each in node.attribute:
        if source := outer.get(each.ref_attr_name) if each.ref_attr_name else each:
            bound.attribute.append(source)
            bound.attribute[-1].name = each.name
    return bound


def check_node(node: NodeProto, schema: defs.OpSchema, opset: int) -> None:
    """Check a node against its schema: the inputs' number, and the attributes' types.

    Raises:
        onnx.checker.ValidationError: It does not agree.
    """
    # The checker knows neither the names around a subgraph nor the folder of external data. It also
    # rejects deprecated operators, which exporters still write.
    kinds = AttributeProto.GRAPH, AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR
    if not (node.domain or schema.deprecated or any(a.type in kinds for a in node.attribute)):
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
        checker.check_node(node, context)
    given = {each.name for each in node.attribute}
    missing = [
        name for name, each in schema.attributes.items() if each.required and name not in given
    ]
    if missing := missing + [
        each.name for each in schema.inputs[len(node.input) : schema.min_input]
    ]:
        raise checker.ValidationError(f"a {node.op_type} lacks {missing[0]}")


def defaults_of(schema: defs.OpSchema) -> dict[str, AttributeProto]:
    """Return the attributes that have a default."""
    attributes = schema.attributes.items()
    return {name: each.default_value for name, each in attributes if each.default_value.type}


def is_function(schema: defs.OpSchema) -> bool:
    """Tell whether ONNX defines an operator in terms of others."""
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def function_of(
    schema: defs.OpSchema, node: NodeProto, opset: int, types: Iterable[onnx.TypeProto]
) -> FunctionProto | None:
    """Return an operator's definition for a node; ``None`` if it needs types that are not known.

    A definition names its own opset, so it also serves a model of an older one.
    """
    fixed = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = fixed or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((each for each in versions if each <= opset), default=min(versions))
    if fixed:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    function = FunctionProto.FromString(data)
    return function if function.node else None
