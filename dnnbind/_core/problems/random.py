"""Random numbers, and their definition."""

from __future__ import annotations

from dataclasses import dataclass

from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

_DROPPED_BITS = {"bfloat16": 16, "float16": 13}


@dataclass(frozen=True)
class RandomProblem(Problem):
    """Uniform or standard normal numbers. The scalar is the seed as a uint64, unless `seed` has it.

    The generator is that of `DropoutProblem`. The elements at the row-major positions ``2 * i`` and
    ``2 * i + 1`` share the counter ``(series << 64) + i``, whose result is two 64-bit integers.

    An integer's *fraction* is its top 24 bits over ``2**24``, or for float64 its top 53 over
    ``2**53``. A uniform element is that, rounded towards zero.

    A normal pair is ``sqrt(-2 * log(u))`` times the cosine and the sine of an angle (Box and
    Muller). `u` is ``(first | 1) / 2**64``, rounded to float32 or float64, and so is never 0. The
    angle is the second integer's fraction of a turn.
    """

    seed: Spec | None
    result: Spec
    is_normal: bool

    @property
    def series(self) -> int:
        """The counters' high half. Dropout has 0 and 1, so one seed may serve all three."""
        return 3 if self.is_normal else 2

    @property
    def dropped_bits(self) -> int:
        """The low bits of a fraction's significand for which the result has no room."""
        return _DROPPED_BITS.get(self.result.dtype.name, 0)
