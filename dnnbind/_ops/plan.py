"""`plan`."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeGuard, cast

from dnnbind._dispatch.plan import Plan, dispatch, prepare


def plan(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Prepare any operation under the options now in force.

    Takes the arguments of `operation`. A `TensorSpec` may stand for any array. The plan is called
    with the arrays alone, and with `out`, `stream` and `workspace`; numbers are frozen. Pass `out`
    here too, if it will have other strides than a new result, or overlap an operand.

    >>> x = db.TensorSpec((8, 16, 32, 32), "float16", "NHWC")
    >>> w = db.TensorSpec((32, 16, 3, 3), "float16", "NHWC")
    >>> db.plan(db.conv2d, x, w, padding=1).out_shape
    (8, 32, 32, 32)
    """
    if not is_operation(operation):
        name = getattr(operation, "__name__", type(operation).__name__)
        raise TypeError(f"plan takes an operation first, such as conv2d or matmul, not {name}")
    # A copy of the function that checks the same arguments, and ends in `prepare` instead.
    names = operation.__globals__ | {"dispatch": prepare}
    planner = FunctionType(operation.__code__, names, argdefs=operation.__defaults__)
    planner.__kwdefaults__ = operation.__kwdefaults__
    return cast(Plan, planner(*args, **kwargs))


def is_operation(function: Any) -> TypeGuard[FunctionType]:
    """Tell whether a function ends in ``return dispatch(...)``."""
    return (
        type(function) is FunctionType
        and "dispatch" in function.__code__.co_names
        and function.__globals__.get("dispatch") is dispatch
    )
