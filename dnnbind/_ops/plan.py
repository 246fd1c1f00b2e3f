"""`plan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dnnbind._dispatch.plan import BINDERS, Plan, plan_call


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
    bind = next((each for function, each in BINDERS.items() if function is operation), None)
    if bind is None:
        name = getattr(operation, "__name__", type(operation).__name__)
        raise TypeError(f"plan takes an operation first, such as conv2d or matmul, not {name}")
    return plan_call(bind(*args, **kwargs))
