"""`plan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dnnbind._core.options import current_options
from dnnbind._dispatch.plan import PLAN_ONLY, Plan
from dnnbind._ops.conv import conv1d, conv2d, conv3d, conv_transpose
from dnnbind._ops.conv_gradients import conv_backward_data, conv_backward_filter
from dnnbind._ops.filter import filter2d
from dnnbind._runtime.streams import as_queue

_PLANNABLE = (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose,
    conv_backward_data,
    conv_backward_filter,
    filter2d,
)


def plan(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Prepare a convolution, a gradient or `filter2d` under the options now in force.

    Takes the arguments of `operation`. A `TensorSpec` may stand for any array. The plan is called
    with the arrays alone, and with `out`, `stream` and `workspace`. Pass `out` here too, if it
    will have other strides than a new result, or overlap an operand.

    >>> x = db.TensorSpec((8, 16, 32, 32), "float16", "NHWC")
    >>> w = db.TensorSpec((32, 16, 3, 3), "float16", "NHWC")
    >>> db.plan(db.conv2d, x, w, padding=1).out_shape
    (8, 32, 32, 32)
    """
    if not any(operation is each for each in _PLANNABLE):
        names = ", ".join(each.__name__ for each in _PLANNABLE)
        raise TypeError(f"plan takes one of {names} first, not {type(operation).__name__}")
    prepared: Plan = operation(*args, **kwargs | {"stream": PLAN_ONLY})
    options = current_options()
    stream = options.stream if kwargs.get("stream") is None else kwargs["stream"]
    if stream is None and options.allocator is None:
        return prepared
    as_queue(prepared._backend, stream)  # raises if that is no stream of this device
    return prepared._with(_stream=stream, _allocator=options.allocator)
