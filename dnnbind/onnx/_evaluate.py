"""Running one node: on the host if it is shape arithmetic, and else on the default device."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind.onnx._graph import Node
from dnnbind.onnx._operators.table import ARRAY_ROLES, SHARED_DTYPE_ROLES, Role
from dnnbind.onnx._precision import Dtypes, dtypes_for
from dnnbind.onnx._values import (
    MIXED,
    SMALL,
    DType,
    Known,
    Value,
    downloaded,
    each_array,
    members,
    uploaded,
)

_ERRORS = db.NotSupportedError, ValueError, TypeError, IndexError


def evaluate(
    node: Node, inputs: Sequence[Value], is_shape_arithmetic: bool, half: DType | None
) -> list[Value]:
    """Return a node's results. An error names the node."""
    arrays = _with_role(node, inputs, ARRAY_ROLES)
    is_small = all(isinstance(each, Known) and each.size <= SMALL for each in arrays)
    try:
        if is_shape_arithmetic or is_small:
            # A new context has no options, so this work is not part of a trace.
            return contextvars.Context().run(_on_host, node, inputs)
        return [each_array(_as_value, each) for each in _call(node, inputs, half)]
    except (*_ERRORS, ArithmeticError) as error:
        kind = next((each for each in _ERRORS if isinstance(error, each)), ValueError)
        raise kind(f"{node.label}: {error}") from error


def _on_host(node: Node, inputs: Sequence[Value]) -> list[Value]:
    with db.options(device="cpu"):
        results = _call(node, inputs, None)
        return [each_array(lambda array: Known(np.asarray(array)), each) for each in results]


def _as_value(result: Any) -> Value:
    return result if isinstance(result, db.Tensor) else Known(np.asarray(result))


def _with_role(node: Node, inputs: Sequence[Value], roles: Sequence[Role]) -> list[Any]:
    pairs = zip(inputs, node.parameters, strict=True)
    return [array for value, each in pairs if each.role in roles for array in members(value)]


def _call(node: Node, inputs: Sequence[Value], half: DType | None) -> Sequence[Any]:
    operands = _with_role(node, inputs, SHARED_DTYPE_ROLES)
    dtypes = Dtypes() if half is None else dtypes_for(node, operands, half)
    # This operand gives the result its dtype, and must not become a number.
    first = max(operands, key=lambda each: (not _is_number(each), each.ndim), default=None)
    arguments: list[Any] = []
    for value, (role, convert) in zip(inputs, node.parameters, strict=True):
        if value is None or role is Role.LIKE:
            arguments.append(value)
        elif role is Role.HOST:
            arguments.append(convert(downloaded(value).array))  # type: ignore[arg-type]
        elif isinstance(value, Known) and role is Role.EITHER:
            arguments.append(value.array)
        elif role is Role.OPERAND and _can_be_number(value, first):
            arguments.append(downloaded(value).array.item())  # type: ignore[arg-type]
        else:
            dtype = dtypes.operands if role in SHARED_DTYPE_ROLES else None
            arguments.append(each_array(functools.partial(_in_dtype, dtype), value))
    result = node.operator.function(*arguments, **node.attributes)
    results = result if isinstance(result, tuple) else (result,)
    return results if dtypes.results is None else [_in_dtype(dtypes.results, r) for r in results]


def _is_number(value: Value) -> bool:
    return isinstance(value, Known) and value.size == 1


def _can_be_number(value: Any, first: Any) -> bool:
    return _is_number(value) and value is not first and value.ndim <= first.ndim


def _in_dtype(dtype: DType | None, value: db.Tensor | Known) -> Any:
    return uploaded(value, dtype if value.dtype in MIXED else None)
