"""A model as a flat list of the table's operators. Values are known by their numbers."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx

from dnnbind.onnx._operators.table import ARRAY_ROLES, Input, Operator, Role
from dnnbind.onnx._values import DTYPES, DType

#: The conditions of the enclosing `If`s, each with the value for which its branch is taken.
Guards = tuple[tuple[int, bool], ...]


class ValueInfo(NamedTuple):
    """An input or an output, as the model declares it."""

    name: str
    #: For each axis a size, the name of a size that may change, or ``None``. The whole is ``None``
    #: if even the rank is left open.
    shape: tuple[int | str | None, ...] | None
    dtype: DType | None

    def __str__(self) -> str:
        sizes = (
            ["..."] if self.shape is None else ["?" if n is None else str(n) for n in self.shape]
        )
        return f"{self.name}: {self.dtype} ({', '.join(sizes)})"


def value_info(declaration: onnx.ValueInfoProto) -> ValueInfo:
    """Read a declaration. Some exporters write -1 for a size that may change."""
    tensor = declaration.type.tensor_type
    sizes = tuple(
        n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else n.dim_param or None
        for n in tensor.shape.dim
    )
    shape = sizes if tensor.HasField("shape") else None
    return ValueInfo(declaration.name, shape, DTYPES.get(tensor.elem_type))


@dataclass(eq=False)
class Node:
    """A call of an operator. An absent input is ``None``."""

    operator: Operator
    inputs: list[int | None]
    outputs: list[int]
    attributes: dict[str, Any]
    guards: Guards
    #: As errors call it.
    label: str
    #: Whether a half type may not hold its values.
    is_sensitive: bool = False

    @functools.cached_property
    def parameters(self) -> list[Input]:
        """The operator's parameter for each input."""
        own = list(self.operator.inputs.values())
        return [*own, *own[-1:] * len(self.inputs)][: len(self.inputs)]

    @functools.cached_property
    def reads(self) -> list[int]:
        return [*self.arrays, *self.on_host, *self.with_role(Role.LIKE)]

    @functools.cached_property
    def arrays(self) -> list[int]:
        """The inputs that it computes with."""
        return self.with_role(*ARRAY_ROLES)

    @functools.cached_property
    def on_host(self) -> list[int]:
        """The values that the host must have before it runs."""
        return [*self.with_role(Role.HOST), *(condition for condition, _ in self.guards)]

    def with_role(self, *roles: Role) -> list[int]:
        pairs = zip(self.inputs, self.parameters, strict=True)
        return [value for value, each in pairs if value is not None and each.role in roles]


@dataclass(eq=False)
class Graph:
    """A whole model, or the body of a loop. Its nodes come after those that they read."""

    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    #: What the file says of each output.
    declared: list[ValueInfo] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    #: The value that counts the calls, if there are random operators.
    calls: int | None = None
    #: How many of the last inputs are values of the graph around it.
    captured: int = 0

    def free_values(self) -> list[int]:
        """Return the values that it reads and does not define."""
        defined = {*self.inputs, self.calls, *itertools.chain(*(n.outputs for n in self.nodes))}
        read = itertools.chain(*(node.reads for node in self.nodes))
        return [value for value in dict.fromkeys(read) if value not in defined]
