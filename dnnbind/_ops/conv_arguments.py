"""The arguments that convolutions and pooling share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dnnbind._core.arguments import Shape, integer

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

_AXES = {1: "(N, C, W)", 2: "(N, C, H, W)", 3: "(N, C, D, H, W)"}


def nested(name: str, value: Any) -> Any:
    """Return a string, an integer, or nested tuples of integers."""
    if type(value) is int:
        return value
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
