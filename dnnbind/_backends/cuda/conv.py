"""Running a planned convolution."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Sequence

from dnnbind._backends.base import Scalars
from dnnbind._backends.cuda.arrangement import Arrangement
from dnnbind._backends.cuda.replay import Replayer
from dnnbind._backends.cuda.report import Report
from dnnbind._backends.cuda.split import Piece
from dnnbind._backends.cuda.steps import WORKSPACE, Place, Steps
from dnnbind._core.dtypes import UINT8
from dnnbind._core.options import Policy
from dnnbind._core.spec import packed_spec
from dnnbind.bindings import cudnn
from dnnbind.bindings.cuda._driver import Context
from dnnbind.bindings.cudnn._graph import ExecutionPlan
from dnnbind.bindings.cudnn._library import lib

#: The engine of a pass whose sums are all empty.
IDLE = "direct, with nothing to multiply"
#: `Executor.execute`.
Execute = Callable[[ExecutionPlan, Sequence[int], int, Scalars], None]


class Executor:
    """The cuDNN handle that runs a GPU's plans. Its lock guards the plans too."""

    def __init__(self, context: Context) -> None:
        self._handle = context.call(cudnn.Handle)
        self._ptr: int = self._handle.ptr
        self._stream = 0
        self._lock = threading.Lock()

    def execute(
        self, plan: ExecutionPlan, pointers: Sequence[int], stream: int, _: Scalars
    ) -> None:
        with self._lock:
            if stream != self._stream:
                lib.cudnnSetStream(self._ptr, stream)
                self._stream = stream
            plan.execute(self._ptr, tuple(pointers))


class Pass:
    """One cuDNN plan, with the steps before and after it. cuDNN's workspace follows theirs."""

    def __init__(
        self,
        engine: str,
        arrangement: Arrangement,
        plan: ExecutionPlan | None,
        steps: Steps,
        execute: Execute,
    ) -> None:
        before, after = arrangement.before, arrangement.after
        self.engine = engine
        self.outline = ", then ".join(
            [*(s.label for s in before), engine, *(s.label for s in after)]
        )
        self.cudnn_bytes = plan.workspace_bytes if plan else 0
        self.workspace_bytes = arrangement.staging_bytes + self.cudnn_bytes
        self.launch = steps.launch
        for step in before:
            steps.add(step.build(steps.compiler), *step.places)
        if plan:
            room = packed_spec((self.cudnn_bytes,), UINT8, None)
            workspace = Place(WORKSPACE, room, arrangement.staging_bytes)
            steps.add(functools.partial(execute, plan), *arrangement.tensors.values(), workspace)
        for step in after:
            steps.add(step.build(steps.compiler), *step.places, scalars=step.scalars)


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
        return lines + self._report.lines()


def _launch_all(
    passes: list[tuple[Pass, Piece]], slots: Sequence[int], stream: int, scalars: Scalars
) -> None:
    for each, piece in passes:
        moved = list(map(operator.add, slots, (*piece.offsets, 0)))
        each.launch(moved, stream, (1.0,) if piece.adds else scalars)


class CudaConv(Replayer):
    """A program on a GPU."""

    def __init__(self, program: Program, policy: Policy, context: Context) -> None:
        super().__init__(context, program.launch)
        self.engine = program.engine
        self.workspace_bytes = program.workspace_bytes
        if program.workspace_bytes > policy.workspace_limit:
            self.excess_bytes = program.workspace_bytes - program.cudnn_bytes
        self._program = program

    def explain(self) -> list[str]:
        return self._program.explain()
