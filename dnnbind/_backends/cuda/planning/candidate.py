"""A planned convolution, and how it runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dnnbind._backends.base import Scalars
from dnnbind._backends.cuda.ops.conv.split import Piece
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._backends.cuda.planning.launch_list import Steps, Work
from dnnbind._backends.cuda.runtime.replay import Replayer
from dnnbind._core.options import Policy
from dnnbind.bindings.cuda._context import Context

#: The engine of a pass whose sums are all empty.
IDLE = "direct, with nothing to multiply"


class Pass(NamedTuple):
    """A built route for a problem, or for one piece of it."""

    engine: str
    #: The engine, with the steps before and after it.
    outline: str
    launch: Work
    workspace_bytes: int = 0
    #: The part of the workspace that cuDNN asks for.
    cudnn_bytes: int = 0


class Candidate(Protocol):
    """A route that is not yet checked or built. `str` gives its engine."""

    @property
    def key(self) -> str:
        """What tells it from the problem's other candidates, in any process."""

    @property
    def family(self) -> str:
        """What it shares with the candidates that might share a fault."""

    @property
    def staging_bytes(self) -> int:
        """The room that its repacked tensors take."""

    def build(self, policy: Policy, steps: Steps) -> Pass | str:
        """Fill `steps` and return the pass; or return the reason to refuse it."""


class Program:
    """The passes of one problem, which take turns with the same workspace."""

    def __init__(self, passes: list[tuple[Pass, Piece]], report: Report) -> None:
        self.engine = min((each.engine for each, _ in passes), key=lambda name: name == IDLE)
        self.workspace_bytes = max(each.workspace_bytes for each, _ in passes)
        self.cudnn_bytes = max(each.cudnn_bytes for each, _ in passes)
        whole = len(passes) == 1 and not any(passes[0][1].offsets)
        #: Queues every pass, on the addresses of the whole problem.
        self.launch = passes[0][0].launch if whole else functools.partial(_launch_all, passes)
        self._passes = passes
        self._report = report

    def explain(self) -> list[str]:
        lines = list(dict.fromkeys(f"route: {each.outline}" for each, _ in self._passes))
        if len(self._passes) > 1:
            lines.append(f"split: {len(self._passes)} pieces, as cuDNN cannot take it whole")
        return lines + self._report.notes() + self._report.advice(self.engine)


def _launch_all(
    passes: list[tuple[Pass, Piece]], slots: Sequence[int], stream: int, scalars: Scalars
) -> None:
    for each, piece in passes:
        moved = list(map(operator.add, slots, (*piece.offsets, 0)))
        each.launch(moved, stream, (1.0,) if piece.adds else scalars)


class CudaConv(Replayer):
    """A program on a GPU."""

    def __init__(self, program: Program, policy: Policy, context: Context) -> None:
        super().__init__(context, program.launch, program.workspace_bytes)
        self.engine = program.engine
        if program.workspace_bytes > policy.workspace_limit:
            self.excess_bytes = program.workspace_bytes - program.cudnn_bytes
        self._program = program

    def explain(self) -> list[str]:
        return self._program.explain()
