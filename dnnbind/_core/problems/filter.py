"""Linear filters of any rank, whose result has the input's shape."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from dnnbind._core.dtypes import FLOAT32, FLOAT64, DType
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

BORDERS = ("constant", "replicate", "reflect", "reflect101", "wrap")
#: A kernel is separable if the product of two vectors is this close to each of its entries, and
#: this close on average, weighted by their size. The unit is one rounding: 2^-24 of a float32.
ENTRY_ROUNDINGS, MEAN_ROUNDINGS = 128, 4


class Window(NamedTuple):
    """A filter's extent along one axis: output `i` reads input ``i - anchor + tap``."""

    axis: int
    taps: int
    anchor: int
    #: One of `BORDERS`.
    border: str


class Pass(NamedTuple):
    """A filter along one axis, with weights that the host knows."""

    window: Window
    weights: tuple[float, ...]


@dataclass(frozen=True)
class SeparableProblem(Problem):
    """The sum of some addends, each of which applies its passes to `x`, one after another.

    Each pass has `value` beyond a constant border. So the order of the passes matters only if
    `value` is not 0.
    """

    x: Spec
    result: Spec
    addends: tuple[tuple[Pass, ...], ...]
    value: float


@dataclass(frozen=True)
class CorrelationProblem(Problem):
    """A filter whose weights are an operand of `x`'s rank. A weight of 0 reads nothing."""

    x: Spec
    w: Spec
    result: Spec
    #: One for each axis.
    windows: tuple[Window, ...]
    #: Whether the taps count from the end of `w`.
    flip: bool
    value: float


def sum_dtype(x: Spec, result: Spec) -> DType:
    """Return the type of these problems' sums: float32 if it holds every value of both dtypes."""
    is_wide = (d == FLOAT64 or (d.kind in "iu" and d.itemsize > 2) for d in (x.dtype, result.dtype))
    return FLOAT64 if any(is_wide) else FLOAT32
