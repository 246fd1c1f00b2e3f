"""The two halves of `nonzero`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._core.dtypes import BOOL, INT64, UINT8
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.nonzero import ListNonzeroProblem, MarkNonzeroProblem
from dnnbind._core.view import View


def mark_nonzero(problem: MarkNonzeroProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Pack a bit for each element, and count them by tiles."""
    a, bits, counts = (view.numpy() for view in views)
    packed = np.packbits(a.astype(BOOL, copy=False), bitorder="little")
    bits[-1] = 0
    bits.reshape(-1).view(UINT8)[: packed.size] = packed
    np.cumsum(np.bitwise_count(bits).sum(1, INT64), out=counts)


def list_nonzero(problem: ListNonzeroProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Unpack the bits, and take their positions apart."""
    bits, _, result = (view.numpy() for view in views)
    positions = np.flatnonzero(np.unpackbits(bits.view(UINT8), bitorder="little").view(BOOL))
    for row, coordinates in zip(result, np.unravel_index(positions, problem.shape), strict=True):
        row[: positions.size] = coordinates
