"""The arguments that convolutions and their gradients share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dnnbind._core.arguments import Shape, flag, integer
from dnnbind._core.geometry import Conv2dParam

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


class _Default(int):
    """A default that can be told from the same number, passed on purpose."""


ZERO, ONE = _Default(0), _Default(1)
_PLAIN = frozenset((int, _Default))
_AXES = {1: "(N, C, W)", 2: "(N, C, H, W)", 3: "(N, C, D, H, W)"}


def window_fields(
    param: Any, stride: Any, padding: Any, dilation: Any, groups: Any, flip: Any
) -> tuple[Any, ...]:
    """Return the fields of a `Window`. Types are checked here, as 1.0 would hit 1's cached plan."""
    if param is not None:
        if not isinstance(param, Conv2dParam):
            raise TypeError(
                f"param must be a Conv2dParam, not {type(param).__name__}; "
                "pass the other arguments by keyword"
            )
        if not (stride is ONE and padding is ZERO and dilation is ONE):
            raise TypeError("pass either param, or stride, padding and dilation; not both")
        stride, padding = (param.u, param.v), (param.pad_h, param.pad_w)
        dilation = (param.dilation_h, param.dilation_w)
    return (
        stride if type(stride) in _PLAIN else nested("stride", stride),
        padding if type(padding) in _PLAIN else nested("padding", padding),
        dilation if type(dilation) in _PLAIN else nested("dilation", dilation),
        groups if type(groups) is int else integer("groups", groups),
        flip is not False and flag("flip", flip),
    )


def nested(name: str, value: Any) -> Any:
    """Return a string, an integer, or nested tuples of integers."""
    if isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim):
        return tuple([each if type(each) is int else nested(name, each) for each in value])
    return value if isinstance(value, str) else integer(name, value)


def check_ranks(operation: str, shapes: Mapping[str, Shape], rank: int | None = None) -> None:
    """Raise unless all have `rank` spatial axes; without one, the same number from 1 to 3."""
    first, leading = next(iter(shapes.items()))
    rank = rank or len(leading) - 2
    if rank not in _AXES:
        raise ValueError(
            f"{operation} takes {first} with 3 to 5 axes, as in {_AXES[2]}, not shape {leading}"
        )
    for name, shape in shapes.items():
        if len(shape) != rank + 2:
            raise ValueError(
                f"{operation} takes {name} with {rank + 2} axes, as in {_AXES[rank]}, "
                f"not shape {shape}"
            )
