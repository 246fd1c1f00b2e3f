"""cuDNN's candidates for a convolution, in order of preference, and the reasons to refuse one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dnnbind._backends.base import Scalars
from dnnbind._backends.cuda.cudnn.heuristics import GENERIC_ENGINE, ranked
from dnnbind._backends.cuda.cudnn.lowering import Arrangement, Form, even_out, is_pitched
from dnnbind._backends.cuda.jit.launch import WORTH_COMPILING
from dnnbind._backends.cuda.planning.candidate import IDLE, Pass
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._backends.cuda.planning.launch_list import WORKSPACE, Place, Steps, Work
from dnnbind._core import disk_cache as cache
from dnnbind._core.dtypes import FLOAT32, UINT8, is_half
from dnnbind._core.options import Policy
from dnnbind._core.problems.conv import ConvProblem, Direction
from dnnbind._core.spec import packed_spec
from dnnbind.bindings import cudnn
from dnnbind.bindings.cuda._driver import sticky_error
from dnnbind.bindings.cudnn._generated import NumericalNote as Note
from dnnbind.bindings.cudnn._graph import Descriptor, Engine, ExecutionPlan
from dnnbind.bindings.cudnn._library import lib
from dnnbind.errors import CudnnError, OutOfMemoryError

# From this many products on, a Winograd or FFT engine can halve the time of float32 sums.
_WORTH_TRANSFORMING = 1 << 26
# Categories of status with which cuDNN declines a graph or an engine. The others mean that the
# library or the GPU is in trouble, which no other engine would mend.
_BAD_PARAM, _NOT_SUPPORTED, _INTERNAL = _DECLINED = 2, 3, 4


class Executor:
    """The cuDNN handle that runs a GPU's plans. Its lock guards the plans too."""

    def __init__(self) -> None:
        self._handle = cudnn.Handle()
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


class Cudnn(NamedTuple):
    """cuDNN, for one GPU."""

    #: What stands for the GPU in planning. It is not the executor's handle, so that a slow search
    #: holds no launch up.
    target: cudnn.Handle | Descriptor
    #: `Executor.execute`.
    execute: Callable[[ExecutionPlan, Sequence[int], int, Scalars], None]
    #: The GPU's model and the versions, for which a saved plan holds.
    platform: str

    def candidates(self, problem: ConvProblem, report: Report) -> Iterator[EngineCandidate]:
        """Yield every engine that cuDNN offers for any form."""
        for form, optional, fallback in _forms(problem):
            arrangement = Arrangement(problem, form)
            try:
                graph = arrangement.graph(self.target)
                engines = graph.engines(fallback=True) if fallback else ranked(graph, arrangement)
            except CudnnError as error:
                report.refuse(str(form), declined(error))
                continue
            if not engines:
                report.refuse(str(form), "cuDNN offers no engine")
            yield from (EngineCandidate(self, arrangement, each, optional) for each in engines)


class EngineCandidate(NamedTuple):
    """One configuration of an engine, for one arrangement."""

    library: Cudnn
    arrangement: Arrangement
    engine: Engine
    #: Whether a later form is likely to do better than the generic engine in this one.
    optional: bool

    def __str__(self) -> str:
        return f"{self.family}, {self.arrangement.form}"

    @property
    def key(self) -> str:
        return f"{self}, {self.engine.place}"

    @property
    def family(self) -> str:
        return f"cudnn engine {self.engine.index}"

    @property
    def staging_bytes(self) -> int:
        return self.arrangement.staging_bytes

    def build(self, policy: Policy, steps: Steps) -> Pass | str:
        if objection := _objection(self, policy):
            return objection
        try:
            plan = self._kept_plan() if self.engine.compiles_at_run_time else self.engine.build()
        except CudnnError as error:
            return declined(error)
        if plan.workspace_bytes > policy.workspace_limit:
            return f"needs {plan.workspace_bytes:,} bytes, more than workspace_limit"
        work = functools.partial(self.library.execute, plan)
        return _assemble(str(self), self.arrangement, steps, work, plan.workspace_bytes)

    def _kept_plan(self) -> ExecutionPlan:
        """Build the plan, unless the disk has it."""
        problem = self.arrangement.problem
        key = self.library.platform, problem.signature, self.key
        if saved := cache.load("plan", key):
            with contextlib.suppress(CudnnError):
                return self.engine.graph.restore(saved)
        plan = self.engine.build()
        with contextlib.suppress(CudnnError):  # not every engine can save one
            cache.store("plan", key, f"{problem}: {self}", plan.saved())
        return plan


def idle_pass(problem: ConvProblem, steps: Steps) -> Pass:
    """Return the pass for a problem without products, which is its epilogue alone."""
    return _assemble(IDLE, Arrangement(problem, Form(False)), steps, None, 0)


def _assemble(
    engine: str, arrangement: Arrangement, steps: Steps, work: Work | None, nbytes: int
) -> Pass:
    """Put an arrangement's steps around cuDNN's work, whose workspace follows theirs."""
    before, after = arrangement.before, arrangement.after
    for step in before:
        steps.add(step.build(steps.compiler), *step.places)
    if work:
        workspace = Place(WORKSPACE, packed_spec((nbytes,), UINT8, None), arrangement.staging_bytes)
        steps.add(work, *arrangement.tensors.values(), workspace)
    for step in after:
        steps.add(step.build(steps.compiler), *step.places, scalars=step.scalars)
    outline = ", then ".join([*(s.label for s in before), engine, *(s.label for s in after)])
    return Pass(engine, outline, steps.launch, arrangement.staging_bytes + nbytes, nbytes)


def _forms(problem: ConvProblem) -> Iterator[tuple[Form, bool, bool]]:
    """Yield (form, whether it is optional, whether to ask for fallback engines), best first."""
    plain = Form(problem.first.channels_last)
    if problem.direction is Direction.FORWARD:
        readings = [dataclasses.replace(plain, pitched=True)] if is_pitched(problem.x) else []
        if _is_fusable(problem):
            for form in (*readings, plain):
                yield dataclasses.replace(form, fused=True), True, False
        for form in readings:
            yield form, True, False
    required = [plain, Form(not plain.channels_last)]
    if any(map(any, problem.geometry.padding)):
        padded = [dataclasses.replace(form, padded=True) for form in required]
        required = padded if _needs_border(problem) else required + padded
    for fallback in (False, True):
        for form in required:
            yield form, False, fallback


def _needs_border(problem: ConvProblem) -> bool:
    """Some of cuDNN's engines take a filter's gradient with uneven padding, and get it wrong."""
    uneven = any(before != after for before, after in even_out(problem).padding)
    return uneven and problem.direction is Direction.FILTER


def _is_fusable(problem: ConvProblem) -> bool:
    """Tell whether cuDNN has fused engines that are as fast as its plain ones."""
    return (
        problem.has_epilogue and problem.activation in (None, "relu") and not problem.is_depthwise
    )


def _objection(candidate: EngineCandidate, policy: Policy) -> str | None:
    problem = candidate.arrangement.problem
    notes, dtype, products = candidate.engine.notes, problem.x.dtype, problem.products
    if candidate.optional and candidate.engine.index == GENERIC_ENGINE:
        return "the generic engine, which is slower than the next form"
    if products < WORTH_COMPILING and candidate.engine.compiles_at_run_time:
        return "compiles a kernel for each shape, which so little work cannot repay"
    if Note.DOWN_CONVERT_INPUTS in notes:
        return "rounds its inputs to a narrower type"
    if Note.TENSOR_CORE in notes and dtype == FLOAT32 and not policy.tf32:
        return "computes in TF32"
    if Note.REDUCED_PRECISION_REDUCTION in notes and not is_half(dtype):
        return "sums in reduced precision"
    may_transform = problem.is_gradient and dtype == FLOAT32 and products >= _WORTH_TRANSFORMING
    if not may_transform and _transforms(candidate):
        return "works on transformed data, which rounds even where the sums are exact"
    if Note.NONDETERMINISTIC in notes and policy.deterministic:
        return "is not deterministic"
    return None


def _transforms(candidate: EngineCandidate) -> bool:
    """Tell whether an engine works on Fourier or Winograd transforms.

    The Winograd engine for a filter's gradient has no note. It is as fixed as its siblings are, and
    as otherwise only the matrix products for 1x1 filters are.
    """
    problem, engine = candidate.arrangement.problem, candidate.engine
    if any(note.name.startswith(("FFT", "WINOGRAD")) for note in engine.notes):
        return True
    slides = math.prod(problem.w.shape[2:]) > 1 and max(problem.geometry.stride) == 1
    return problem.direction is Direction.FILTER and slides and engine.is_fixed


def declined(error: CudnnError) -> str:
    """Return the reason for a refusal, or raise an error that is none."""
    category = error.status // 1000
    if category not in _DECLINED or isinstance(error, OutOfMemoryError):
        raise error
    if category == _INTERNAL and sticky_error():
        raise error
    return f"declined with {error.status_name}"
