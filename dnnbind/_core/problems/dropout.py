"""Dropout, and the definition of its mask."""

from __future__ import annotations

from dataclasses import dataclass

from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

#: An element's random number is below this.
DRAW_RANGE = 2**32
#: The elements that share a call of the generator.
DRAWS_PER_CALL = 8


@dataclass(frozen=True)
class DropoutProblem(Problem):
    """``x * scale`` where an element's random number is at least `threshold`, and else 0.

    The scalars are `threshold`, `scale`, and the seed as a uint64, unless `seed` holds it.

    The generator is Philox4x32-10 (Salmon et al., 2011), with the seed as its key. The element at
    the row-major position `i` takes 16-bit field ``i % 8`` of two results: the high half of its
    number from the counter ``i // 8``, and the low half from ``2**64 + i // 8``. Keys, counters and
    results are little-endian. The low half matters only if the high half equals the threshold's,
    so one call nearly always settles eight elements.
    """

    works_in_place = True

    x: Spec
    seed: Spec | None
    result: Spec
