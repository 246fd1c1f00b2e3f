"""Resizing, which is separable: along each axis, an output is a weighted sum of adjacent inputs."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dnnbind._core.dtypes import FLOAT32, FLOAT64, DType
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

# Positions are whole numbers up to twice the product of the two sizes.
_MAX_PRODUCT = 2**60
#: Beyond this float32 cannot tell positions apart.
EXACT_IN_FLOAT32 = 2**24


class Filter(enum.Enum):
    """The weight of a tap, as a function of its distance. sampling.cuh has the same names."""

    NEAREST = enum.auto()
    #: These two repeat the input's border.
    LINEAR = enum.auto()
    CUBIC = enum.auto()
    #: These three leave out taps beyond the border, and divide by the sum of the weights.
    ANTIALIASED_LINEAR = enum.auto()
    ANTIALIASED_CUBIC = enum.auto()
    AREA = enum.auto()

    @property
    def is_normalized(self) -> bool:
        return self not in (Filter.NEAREST, Filter.LINEAR, Filter.CUBIC)

    @property
    def is_cubic(self) -> bool:
        return self in (Filter.CUBIC, Filter.ANTIALIASED_CUBIC)


#: Each mode's filter, without and with antialiasing.
MODES = {
    "nearest": (Filter.NEAREST,),
    "nearest-exact": (Filter.NEAREST,),
    "linear": (Filter.LINEAR, Filter.ANTIALIASED_LINEAR),
    "cubic": (Filter.CUBIC, Filter.ANTIALIASED_CUBIC),
    "area": (Filter.AREA,),
}


class Sampling(NamedTuple):
    """One spatial axis, on a grid of whole numbers, so that no position is rounded.

    Input `i` lies at ``i * pitch``, and output `o` at ``o * step + offset``. The output's taps are
    the inputs whose distance from it is in ``(-before, after]``.
    """

    filter: Filter
    inputs: int
    outputs: int
    pitch: int
    step: int
    offset: int
    before: int
    after: int
    #: The distance at which the filter has its first zero.
    unit: int

    @property
    def is_identity(self) -> bool:
        return self.inputs == self.outputs

    @property
    def taps(self) -> int:
        """The most taps that an output has."""
        return -(-(self.before + self.after) // self.pitch)

    @property
    def readers(self) -> int:
        """The most outputs that an input is a tap of."""
        return -(-(self.before + self.after) // self.step)

    @property
    def rounded_ratio(self) -> float:
        """``inputs / outputs`` in float32 if the nearest input is found with that, and else 0.

        PyTorch finds it so, which for some sizes gives another input than exact arithmetic does.
        """
        is_exact = self.pitch.bit_count() == self.step.bit_count() == 1
        if is_exact or max(self.inputs, self.outputs) > EXACT_IN_FLOAT32:
            return 0
        return float(np.float32(self.inputs) / np.float32(self.outputs))


def sampling(
    inputs: int, outputs: int, mode: str, align_corners: bool, antialias: bool
) -> Sampling:
    """Return PyTorch's rule for an axis."""
    if inputs * outputs > _MAX_PRODUCT:
        raise ValueError(f"resizing {inputs} to {outputs} is over the limit of 2**60 in product")
    if inputs == outputs or 0 in (inputs, outputs):
        return Sampling(Filter.NEAREST, inputs, outputs, 1, 1, 0, 1, 0, 1)
    kind, (n, m) = MODES[mode][antialias], (inputs, outputs)
    align_corners &= inputs > 1  # a single input has no corners
    if align_corners:
        n, m = (inputs - 1, outputs - 1) if outputs > 1 else (0, 1)
    common = math.gcd(n, m)
    n, m = n // common, m // common
    pitch, step = 2 * m, 2 * max(n, 1)  # the step of a single output means nothing
    if kind is Filter.NEAREST:
        return Sampling(kind, inputs, outputs, pitch, step, n * (mode != "nearest"), pitch, 0, 1)
    if kind is Filter.AREA:
        return Sampling(kind, inputs, outputs, m, n, 0, m, n - 1, 1)
    # With antialiasing, `align_corners` changes only the ratio.
    offset = 0 if align_corners and not antialias else n - m
    unit = max(pitch, step) if antialias else pitch
    radius = unit * (2 if kind.is_cubic else 1)
    return Sampling(kind, inputs, outputs, pitch, step, offset, radius, radius, unit)


@dataclass(frozen=True)
class ResizeProblem(Problem):
    """Resizes the last axes of `source`; or with `is_gradient` applies the transpose to dy."""

    source: Spec
    result: Spec
    samplings: tuple[Sampling, ...]
    is_gradient: bool

    @property
    def sum_dtype(self) -> DType:
        return FLOAT64 if FLOAT64 in (self.source.dtype, self.result.dtype) else FLOAT32

    @property
    def resized(self) -> dict[int, Sampling]:
        """The samplings that change their axis, by that axis."""
        return {axis: each for axis, each in enumerate(self.samplings, 2) if not each.is_identity}
