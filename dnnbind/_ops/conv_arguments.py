"""The arguments that convolutions and pooling share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dnnbind._core.arguments import Shape

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

_AXES = {1: "(N, C, W)", 2: "(N, C, H, W)", 3: "(N, C, D, H, W)"}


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
