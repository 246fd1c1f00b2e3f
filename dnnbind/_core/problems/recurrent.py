"""Recurrent layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from dnnbind._core.elementwise.activations import Activation
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

#: By the kind of cell, how many rows of `w` and `r` a hidden unit has.
GATES = {"lstm": 4, "gru": 3, "rnn": 1}
#: For each direction, whether each of its passes goes from the last step to the first.
DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class RecurrentProblem(Problem):
    """One layer over all steps of `x`. The scalar bounds the gates' inputs, and may be infinite."""

    outputs: ClassVar[tuple[str, ...]] = ("y", "last_h", "last_c")

    x: Spec
    w: Spec
    r: Spec
    bias: Spec | None
    recurrent_bias: Spec | None
    h: Spec | None
    c: Spec | None
    lengths: Spec | None
    peepholes: Spec | None
    y: Spec
    last_h: Spec
    #: Only an LSTM has it.
    last_c: Spec | None
    cell: str
    direction: str
    activations: tuple[Activation, ...]
    #: Whether a GRU's reset gate multiplies `h` before the product with `r`.
    resets_first: bool

    @property
    def returns(self) -> tuple[bool, ...]:
        """The other cells return a pair, with no gap for `last_c`."""
        return (True,) * len(self.results)

    @property
    def settings(self) -> tuple[object, ...]:
        return self.cell, self.direction, self.activations, self.resets_first
