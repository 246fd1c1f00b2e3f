"""The table of operators. An operator is a function, and its signature says what it honours.

- Positional parameters are the inputs. Their annotation says in which form each arrives; a plain
  `Tensor` is on the device, and shares its dtype with the others.
- Keyword parameters are the attributes, in snake case, with the defaults of the node's opset.
  `Literal` limits the values. An input that older opsets have as an attribute serves as both.
- A node that sets any other attribute, input or output is expanded, if ONNX defines the operator
  as a function, and else refused.
- `version` is the opset in which the node's definition began, and `outputs` the number of outputs.
"""

from __future__ import annotations

import enum
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import dnnbind as db
from dnnbind.onnx._values import Array, Shape

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The opsets whose definitions the operators follow.
OLDEST_OPSET, NEWEST_OPSET = 9, 29


class Role(enum.Enum):
    """How an input reaches an operator."""

    TENSOR = enum.auto()
    #: Like a tensor, but a constant of one element may be a Python number.
    OPERAND = enum.auto()
    #: A tensor that keeps its own dtype.
    OWN = enum.auto()
    #: Like `OWN`, but a NumPy array if the host has it.
    EITHER = enum.auto()
    #: Only its `shape` and `dtype` may be read.
    LIKE = enum.auto()
    #: Its values, on the host. If those depend on the model's inputs, the model is split here.
    HOST = enum.auto()
    #: No input of the node, but an int64 tensor that counts the model's calls.
    CALLS = enum.auto()


#: The inputs that an operator computes with, and those of them that share one dtype.
ARRAY_ROLES = tuple(role for role in Role if role not in (Role.HOST, Role.LIKE))
SHARED_DTYPE_ROLES = Role.TENSOR, Role.OPERAND

Operand = Annotated[Any, Role.OPERAND]
Own = Annotated[db.Tensor, Role.OWN]
Either = Annotated[Any, Role.EITHER]
Like = Annotated[Any, Role.LIKE]
Calls = Annotated[db.Tensor, Role.CALLS]
Host = Annotated[Array, Role.HOST]
Ints = Annotated[Shape, Role.HOST, lambda array: tuple(map(int, array.ravel().tolist()))]
Number = Annotated[Any, Role.HOST, lambda array: array.item()]


class Precision(enum.Enum):
    """What an operator computes in, where the model is loaded with a half `dtype`."""

    #: The half type if an operand has that, and else float32.
    FOLLOWS = enum.auto()
    HALF = enum.auto()
    #: float32, as does its result, which might overflow a half type.
    WIDE = enum.auto()


class Input(NamedTuple):
    """A positional parameter."""

    role: Role
    #: From a NumPy array to the argument, for `Role.HOST`.
    convert: Callable[[Array], Any] = lambda array: array


@dataclass(frozen=True)
class Operator:
    """A row of the table."""

    name: str
    function: Callable[..., Any]
    #: The most outputs that it gives; ``None`` for any number.
    outputs: int | None = 1
    precision: Precision = Precision.FOLLOWS
    #: Whether it reads values to learn its results' shapes, so that it cannot be compiled.
    waits: bool = False
    #: Given the keywords and the constant inputs, it names what the function does not honour.
    check: Callable[[Mapping[str, Any]], str | None] | None = None

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function, eval_str=True).parameters

    @functools.cached_property
    def inputs(self) -> dict[str, Input]:
        """By name. The last one repeats if the function `is_variadic`."""
        positional = (p for p in self.parameters.values() if p.kind is not p.KEYWORD_ONLY)
        return {p.name: next(_inputs(p.annotation), Input(Role.TENSOR)) for p in positional}

    @functools.cached_property
    def is_variadic(self) -> bool:
        return any(p.kind is p.VAR_POSITIONAL for p in self.parameters.values())

    @functools.cached_property
    def is_random(self) -> bool:
        return any(each.role is Role.CALLS for each in self.inputs.values())

    def honours(self, attribute: str, value: Any) -> bool:
        """Tell whether the function takes this value of an attribute."""
        if attribute not in self.parameters:
            return False
        annotation = self.parameters[attribute].annotation
        return typing.get_origin(annotation) is not Literal or value in typing.get_args(annotation)


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **fields: Any) -> Callable[[_Function], _Function]:
    """Enter a function in the table, with any of the other fields of `Operator`."""

    def enter(function: _Function) -> _Function:
        OPERATORS.update({name: Operator(name, function, **fields) for name in names})
        return function

    return enter


def _inputs(annotation: Any) -> Iterator[Input]:
    if typing.get_origin(annotation) is Annotated:
        yield Input(*annotation.__metadata__)
    elif typing.get_origin(annotation) in (typing.Union, UnionType):
        for each in typing.get_args(annotation):
            yield from _inputs(each)
