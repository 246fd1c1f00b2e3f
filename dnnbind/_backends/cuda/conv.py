"""Running a planned convolution."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Sequence

from dnnbind._backends.base import Route, Scalars
from dnnbind._backends.cuda.arrangement import Arrangement
from dnnbind._backends.cuda.launch import Compiler
from dnnbind._backends.cuda.memory import Pool
from dnnbind._backends.cuda.replay import Replayer
from dnnbind._backends.cuda.report import Report
from dnnbind._backends.cuda.split import Offsets
from dnnbind._backends.cuda.steps import Place, aligned
from dnnbind._core.buffer import Queue
from dnnbind._core.dtypes import UINT8
from dnnbind._core.options import Policy
from dnnbind._core.spec import packed_spec
from dnnbind._core.view import View
from dnnbind.bindings import cudnn
from dnnbind.bindings.cuda._driver import Context
from dnnbind.bindings.cudnn._graph import ExecutionPlan
from dnnbind.bindings.cudnn._library import lib


class Executor:
    """The cuDNN handle that runs a GPU's plans. Its lock guards the plans too."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._handle = context.call(cudnn.Handle)
        self._ptr: int = self._handle.ptr
        self._stream = 0
        self._lock = threading.Lock()

    def execute(self, plan: ExecutionPlan, pointers: tuple[int, ...], stream: int) -> None:
        with self._lock:
            if stream != self._stream:
                lib.cudnnSetStream(self._ptr, stream)
                self._stream = stream
            plan.execute(self._ptr, pointers)


class Pass:
    """One cuDNN plan, with the compiled steps before and after it."""

    def __init__(
        self, engine: str, arrangement: Arrangement, plan: ExecutionPlan | None, compiler: Compiler
    ) -> None:
        self.engine = engine
        self.workspace_bytes = plan.workspace_bytes if plan else 0
        self.staging_bytes = arrangement.staging_bytes
        self.outline = ", then ".join(
            [step.label for step in arrangement.before]
            + [engine]
            + [step.label for step in arrangement.after]
        )
        self._plan = plan
        self._before = [(step.build(compiler), step.places) for step in arrangement.before]
        self._after = [(step.build(compiler), step.places) for step in arrangement.after]
        self._tensors = tuple(arrangement.tensors.values())
        self._pick = operator.itemgetter(*(place.slot for place in self._tensors), -1)

    def launch(self, executor: Executor, slots: tuple[int, ...], stream: int) -> None:
        """Queue the pass. `slots` are the operands, the staging memory and cuDNN's workspace."""
        for kernel, places in self._before:
            kernel(_addresses(places, slots), stream)
        if self.staging_bytes and self._plan:
            executor.execute(self._plan, (*_addresses(self._tensors, slots), slots[-1]), stream)
        elif self._plan:
            executor.execute(self._plan, self._pick(slots), stream)
        for kernel, places in self._after:
            kernel(_addresses(places, slots), stream)


def _addresses(places: Sequence[Place], slots: tuple[int, ...]) -> list[int]:
    return [slots[slot] + offset for slot, _, offset in places]


class Program:
    """The passes of one problem, which take turns with the same scratch memory."""

    def __init__(self, passes: list[tuple[Pass, Offsets]], report: Report) -> None:
        self.passes = passes
        self.engine = passes[0][0].engine
        self.workspace_bytes = max(each.workspace_bytes for each, _ in passes)
        self.staging_bytes = max(each.staging_bytes for each, _ in passes)
        self._report = report

    def launch(self, executor: Executor, slots: tuple[int, ...], stream: int) -> None:
        """Queue every pass, on the slots of the whole problem."""
        if len(self.passes) == 1:
            self.passes[0][0].launch(executor, slots, stream)
            return
        for each, offsets in self.passes:
            each.launch(executor, tuple(map(operator.add, slots, (*offsets, 0, 0))), stream)

    def explain(self) -> list[str]:
        lines = list(dict.fromkeys(f"route: {each.outline}" for each, _ in self.passes))
        if len(self.passes) > 1:
            lines.append(f"split: {len(self.passes)} pieces, to keep each tensor under 2 GiB")
        return lines + self._report.lines()


class CudaConv(Route):
    """A program on a GPU.

    Repacked operands go into the workspace. If that would exceed the limit they come from the
    pool at each call instead, since no route could do without them.
    """

    def __init__(self, program: Program, policy: Policy, executor: Executor, pool: Pool) -> None:
        self.engine = program.engine
        self._program = program
        self._pool = pool
        self._replayer = Replayer(executor.context, functools.partial(program.launch, executor))
        self.workspace_bytes = program.workspace_bytes
        self._staging_at = aligned(program.workspace_bytes)
        self._pooled = None
        if self._staging_at + program.staging_bytes <= policy.workspace_limit:
            if program.staging_bytes:
                self.workspace_bytes = self._staging_at + program.staging_bytes
        elif program.staging_bytes:
            self._pooled = packed_spec((program.staging_bytes,), UINT8, None)

    def run(self, views: Sequence[View], queue: Queue, workspace: int, scalars: Scalars) -> None:
        pooled = self._pooled and self._pool.allocate(self._pooled, queue)
        staging = pooled.ptr if pooled else workspace + self._staging_at
        self._replayer.run((*[view.ptr for view in views], staging, workspace), queue)

    def explain(self) -> list[str]:
        return self._program.explain()
