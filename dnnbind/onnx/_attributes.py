"""From a node's attributes to an operator's keyword arguments."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, defs, helper

from dnnbind.onnx._operators.table import Operator, Role
from dnnbind.onnx._protos import defaults_of
from dnnbind.onnx._values import DTYPES, Known, type_name

#: The attributes that name an element type.
_TYPES = ("to", "dtype", "output_dtype")


class RefusedError(Exception):
    """Something valid that dnnbind does not do. Its text follows the operator's name."""

    def __init__(self, text: str = "", *, is_final: bool = False) -> None:
        super().__init__(text)
        #: Whether ONNX's function would do no better.
        self.is_final = is_final


def require_dtype(code: int) -> None:
    """Refuse an element type that dnnbind lacks."""
    if code not in DTYPES:
        raise RefusedError(f"of type {type_name(code)}")


def keywords_for(
    operator: Operator,
    schema: defs.OpSchema,
    node: NodeProto,
    constants: Sequence[Known | None],
    read: Callable[[AttributeProto], Any],
) -> dict[str, Any]:
    """Return the keywords for a node. `read` gives the value of a tensor or a graph.

    Raises:
        RefusedError: The operator would ignore one of the node's attributes, inputs or outputs.
    """
    inputs, outputs = (_count(names) for names in (node.input, node.output))
    if inputs + operator.is_random > len(operator.inputs) and not operator.is_variadic:
        raise RefusedError(f"with the input {schema.inputs[inputs - 1].name}")
    if operator.outputs is not None and outputs > operator.outputs:
        raise RefusedError(f"with the output {schema.outputs[outputs - 1].name}")

    outputs = len(node.output) if operator.outputs is None else outputs
    defaults = _defaults(schema.name, schema.since_version)
    given = {each.name: _plain(each, read) for each in node.attribute}
    keywords = {"version": schema.since_version, "outputs": outputs}
    keywords = {name: value for name, value in keywords.items() if name in operator.parameters}
    for name, value in (defaults | given).items():
        if operator.honours(keyword := _snake_case(name), value):
            keywords[keyword] = _argument(operator, keyword, value)
        elif name not in defaults or value != defaults[name]:
            raise RefusedError(f"with {name}={value!r}", is_final=isinstance(value, str))
    if operator.check and (fault := operator.check(_with_inputs(operator, keywords, constants))):
        raise RefusedError(f"with {fault}")
    return keywords


def _with_inputs(
    operator: Operator, keywords: dict[str, Any], constants: Sequence[Known | None]
) -> dict[str, Any]:
    pairs = zip(operator.inputs, constants, strict=False)
    return keywords | {name: known.array for name, known in pairs if known}


def _count(names: Any) -> int:
    """Return the number of inputs or outputs, up to the last that is there."""
    return max((i + 1 for i, name in enumerate(names) if name), default=0)


@functools.cache
def _defaults(name: str, version: int) -> dict[str, Any]:
    attributes = defaults_of(defs.get_schema(name, version)).items()
    return {key: _plain(each, helper.get_attribute_value) for key, each in attributes}


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub("([A-Z])", r"_\1", name).lower()


def _plain(attribute: AttributeProto, read: Callable[[AttributeProto], Any]) -> Any:
    if attribute.type in (AttributeProto.TENSOR, AttributeProto.GRAPH):
        return read(attribute)
    value = helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(each.decode() if isinstance(each, bytes) else each for each in value)
    return value.decode() if isinstance(value, bytes) else value


def _argument(operator: Operator, keyword: str, value: Any) -> Any:
    if keyword in _TYPES:
        if keyword != "to" and not value:  # ONNX's UNDEFINED
            return None
        require_dtype(value)
        return DTYPES[value]
    if keyword in operator.inputs and operator.inputs[keyword].role is Role.HOST:
        return operator.inputs[keyword].convert(np.array(value))
    return value
