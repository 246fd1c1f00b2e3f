"""The types that values have in the file, whatever they are computed in. They are inferred late."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import helper, shape_inference

from dnnbind.onnx._values import DTYPES, DType, Known


class Definition(NamedTuple):
    """A node of the file, with the numbers of its values."""

    schema: onnx.defs.OpSchema
    node: onnx.NodeProto
    inputs: Sequence[int | None]
    outputs: Sequence[int]


class Types:
    """What ONNX infers from the inputs and the nodes so far."""

    def __init__(self, constants: Mapping[int, Known]) -> None:
        self._constants = constants
        self._types: dict[int | None, onnx.TypeProto] = {}
        self._pending: collections.deque[Definition] = collections.deque()

    def declare(self, value: int | None, declared: onnx.TypeProto) -> None:
        """Take a type from the file, unless it is blank."""
        if declared.tensor_type.elem_type or declared.HasField("sequence_type"):
            self._types[value] = declared

    def note(self, definition: Definition) -> None:
        """Keep a node, from which its outputs' types follow."""
        self._pending.append(definition)

    def of(self, value: int | None) -> onnx.TypeProto:
        """Return a value's type, which is blank if it is not known."""
        while value not in self._types and value not in self._constants and self._pending:
            self._infer(self._pending.popleft())
        return self._found(value)

    def dtype(self, value: int | None) -> DType | None:
        """Return a tensor's dtype, if that is known."""
        return DTYPES.get(self.of(value).tensor_type.elem_type)

    def _found(self, value: int | None) -> onnx.TypeProto:
        if value is not None and (known := self._constants.get(value)):
            code = helper.np_dtype_to_tensor_dtype(known.dtype)
            return helper.make_tensor_type_proto(code, known.shape)
        return self._types.get(value, onnx.TypeProto())

    def _infer(self, definition: Definition) -> None:
        schema, node, inputs, outputs = definition
        given = {name: self._found(value) for name, value in zip(node.input, inputs, strict=True)}
        given.pop("", None)
        failures = onnx.checker.ValidationError, shape_inference.InferenceError, ValueError
        with contextlib.suppress(*failures):
            inferred = shape_inference.infer_node_outputs(schema, node, given)
            for name, value in zip(node.output, outputs, strict=False):
                if name in inferred and value not in self._types:
                    self.declare(value, inferred[name])
