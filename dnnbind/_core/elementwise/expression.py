"""Typed expression trees over the elementwise table. Both back ends evaluate the same tree.

>>> x, y = Input(0, np.dtype("float32")), Input(1, np.dtype("int64"))
>>> apply("where", apply("less", x, y), x, Scalar(0, np.dtype("float64"))).dtype
dtype('float64')
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from dnnbind._core.dtypes import BOOL, FLOAT32, DType, compute_dtype, is_half
from dnnbind._core.elementwise.row import TypeRule
from dnnbind._core.elementwise.table import TABLE
from dnnbind._core.spec import Spec


@dataclass(frozen=True)
class Input:
    """An element of the input at that position. `dtype` is the input's `compute_dtype`."""

    position: int
    dtype: DType


@dataclass(frozen=True)
class Scalar:
    """The call's scalar at that position: a Python float, or an int that `dtype` can hold."""

    position: int
    dtype: DType


@dataclass(frozen=True)
class Constant:
    """A finite number that is compiled in."""

    value: float
    dtype: DType


@dataclass(frozen=True)
class Convert:
    """A value in another type, converted as by `convert`."""

    argument: Expression
    dtype: DType


@dataclass(frozen=True)
class Apply:
    """A row of the table on arguments of the right types. Made by `apply`."""

    name: str
    arguments: tuple[Expression, ...]
    dtype: DType
    # Kept, as hashing a node that is used twice on each level would take exponential time.
    _hash: int = field(repr=False)

    def __hash__(self) -> int:
        return self._hash


Expression: TypeAlias = Input | Scalar | Constant | Convert | Apply


def inputs_for(*specs: Spec) -> list[Expression]:
    """Return the leaves that read these operands, in this order."""
    return [Input(position, compute_dtype(spec.dtype)) for position, spec in enumerate(specs)]


def apply(name: str, *arguments: Expression) -> Expression:
    """Return a row of the table on these arguments, converted as its type rule says."""
    row = TABLE[name]
    if len(arguments) != row.arity:
        raise TypeError(f"{name} takes {row.arity} arguments, not {len(arguments)}")
    if row.rule is TypeRule.ROUNDING and arguments[0].dtype.kind != "f":
        return arguments[0]
    if row.rule is TypeRule.LOGICAL:
        arguments = tuple(convert_to(argument, BOOL) for argument in arguments)
    conditions = int(row.rule is TypeRule.SELECTION)
    common = _common_dtype(name, [argument.dtype for argument in arguments[conditions:]])
    if row.rule is TypeRule.FLOATING and common.kind != "f":
        common = FLOAT32
    if row.rule is TypeRule.ARITHMETIC and common == BOOL:
        raise TypeError(f"{name} takes numbers, not bool")
    if row.rule is TypeRule.BITWISE and common.kind == "f":
        raise TypeError(
            f"{name} takes bool or integers, not floats; for &, | and ^, put each comparison in "
            "parentheses, as in (a > 0) & (b > 0)"
        )
    if row.rule is TypeRule.INTEGER and common.kind not in "iu":
        raise TypeError(f"{name} takes integers, not {'bool' if common == BOOL else 'floats'}")
    wanted = [BOOL] * conditions + [common] * (row.arity - conditions)
    converted = tuple(map(convert_to, arguments, wanted))
    dtype = BOOL if row.rule is TypeRule.COMPARISON else common
    return Apply(name, converted, dtype, hash((name, converted)))


def convert_to(value: Expression, dtype: DType) -> Expression:
    """Return `value` as `dtype`, which is no half type."""
    return value if value.dtype == dtype else Convert(value, dtype)


def total(terms: Sequence[Expression], dtype: DType) -> Expression:
    """Return the sum in `dtype`, from left to right. That of nothing is 0."""
    converted = [convert_to(term, dtype) for term in terms] or [Constant(0, dtype)]
    return functools.reduce(functools.partial(apply, "add"), converted)


def arguments_of(node: Expression) -> tuple[Expression, ...]:
    """Return the nodes that a node is computed from."""
    if isinstance(node, Apply):
        return node.arguments
    return (node.argument,) if isinstance(node, Convert) else ()


def evaluation_order(root: Expression) -> list[Expression]:
    """Return each distinct node once, after its arguments."""
    done: dict[Expression, None] = {}
    pending = [root]
    while pending:
        if missing := [each for each in arguments_of(pending[-1]) if each not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def substitute(root: Expression, leaf: Callable[[Input | Scalar], Expression]) -> Expression:
    """Return a tree with another tree, of the same dtype, in the place of each input and scalar."""
    new: dict[Expression, Expression] = {}
    for node in evaluation_order(root):
        if isinstance(node, Apply):
            new[node] = apply(node.name, *map(new.__getitem__, node.arguments))
        elif isinstance(node, Convert):
            new[node] = Convert(new[node.argument], node.dtype)
        else:
            new[node] = node if isinstance(node, Constant) else leaf(node)
    return new[root]


def as_stored(value: Expression, dtype: DType) -> Expression:
    """Return `value` as an `Input` would load it, had it been stored in `dtype`."""
    if is_half(dtype):
        value = apply(f"as_{dtype}", value)
    return convert_to(value, compute_dtype(dtype))


def _common_dtype(name: str, dtypes: list[DType]) -> DType:
    """As in PyTorch, a float of any width wins over an integer of any width."""
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    common = np.result_type(*(floats or dtypes))
    if common.kind == "f" and not floats:
        raise TypeError(f"{name} has no integer type that holds {' and '.join(map(str, dtypes))}")
    return common
