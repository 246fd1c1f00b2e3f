"""Choosing a convolution's route: the first acceptable engine of the first form that has one."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dnnbind._backends.cuda.arrangement import Arrangement, Form, even_out, is_pitched
from dnnbind._backends.cuda.conv import IDLE, Execute, Pass, Program
from dnnbind._backends.cuda.ranking import GENERIC_ENGINE, ranked
from dnnbind._backends.cuda.report import Report
from dnnbind._backends.cuda.split import split
from dnnbind._backends.cuda.steps import Steps
from dnnbind._core.conv import ConvProblem, Direction
from dnnbind._core.dtypes import FLOAT32, is_half
from dnnbind._core.options import Policy
from dnnbind.bindings.cudnn._generated import NumericalNote as Note
from dnnbind.bindings.cudnn._graph import Descriptor, Engine, ExecutionPlan
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.errors import CudnnError, NotSupportedError, OutOfMemoryError

_log = logging.getLogger("dnnbind")

# Compiling takes a quarter of a second. Below this many products, even the generic engine is done
# in the time that a launch takes.
_WORTH_COMPILING = 1 << 20
# From this many products on, a Winograd or FFT engine can halve the time of float32 sums.
_WORTH_TRANSFORMING = 1 << 26
# Categories of status with which cuDNN declines a graph or an engine. The others mean that the
# library or the GPU is in trouble, which no other engine would mend.
_DECLINED = (2, 3, 4)
_OVER_THE_LIMIT = "needs more than workspace_limit, with its repacked tensors"


class Candidate(NamedTuple):
    """An engine for one arrangement, not yet checked or built."""

    arrangement: Arrangement
    engine: Engine
    #: Whether a later form is likely to do better than the generic engine in this one.
    optional: bool

    def __str__(self) -> str:
        return f"cudnn engine {self.engine.index}, {self.arrangement.form}"


class Planner:
    """Plans for the GPU that `target` stands for. Only one thread may use it at a time."""

    def __init__(
        self, target: Handle | Descriptor, new_steps: Callable[[], Steps], execute: Execute
    ) -> None:
        self._target = target
        self._new_steps = new_steps
        self._execute = execute

    def plan(self, problem: ConvProblem, policy: Policy) -> Program:
        """Return the passes that solve `problem`: one, unless it is too large for cuDNN."""
        if policy.engine == "direct":
            raise NotSupportedError(
                "dnnbind has no direct kernel for this convolution; use engine='auto' or 'cudnn'"
            )
        report = Report(problem, policy)
        passes: dict[ConvProblem, Pass] = {}
        pieces = list(split(problem))
        for piece in pieces:
            if piece.problem not in passes:
                choice = self._choose(piece.problem, policy, report)
                passes[piece.problem] = Pass(*choice, self._new_steps(), self._execute)
        program = Program([(passes[piece.problem], piece) for piece in pieces], report)
        _log.debug("planned %s: %s", problem, program.engine)
        return program

    def candidates(self, problem: ConvProblem, report: Report) -> Iterator[Candidate]:
        """Yield every engine that cuDNN offers for any form, in order of preference."""
        for form, optional, fallback in _forms(problem):
            arrangement = Arrangement(problem, form)
            try:
                graph = arrangement.graph(self._target)
                engines = graph.engines(fallback=True) if fallback else ranked(graph, arrangement)
            except CudnnError as error:
                report.refuse(str(form), _declined(error))
                continue
            if not engines:
                report.refuse(str(form), "cuDNN offers no engine")
            yield from (Candidate(arrangement, engine, optional) for engine in engines)

    def build(self, candidate: Candidate, policy: Policy) -> ExecutionPlan | str:
        """Return a candidate's plan, or the reason to refuse it."""
        if objection := _objection(candidate, policy):
            return objection
        try:
            plan = candidate.engine.build()
        except CudnnError as error:
            return _declined(error)
        if plan.workspace_bytes > policy.workspace_limit:
            return f"needs {plan.workspace_bytes:,} bytes, more than workspace_limit"
        return plan

    def _choose(
        self, problem: ConvProblem, policy: Policy, report: Report
    ) -> tuple[str, Arrangement, ExecutionPlan | None]:
        if not problem.has_products:
            return IDLE, Arrangement(problem, Form(False)), None
        last_resort = None  # for operands that every form must repack, whatever the limit is
        for candidate in self.candidates(problem, report):
            room = policy.workspace_limit - candidate.arrangement.staging_bytes
            plan = _OVER_THE_LIMIT if last_resort and room < 0 else self.build(candidate, policy)
            if isinstance(plan, ExecutionPlan):
                choice = str(candidate), candidate.arrangement, plan
                if plan.workspace_bytes <= room:
                    return choice
                last_resort, plan = last_resort or choice, _OVER_THE_LIMIT
            report.refuse(str(candidate), plan)
        if last_resort:
            return last_resort
        lines = [f"cuDNN has no engine for {problem}", *report.lines()]
        raise NotSupportedError("\n".join(lines))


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


def _objection(candidate: Candidate, policy: Policy) -> str | None:
    problem = candidate.arrangement.problem
    notes, dtype, products = candidate.engine.notes, problem.x.dtype, problem.products
    if candidate.optional and candidate.engine.index == GENERIC_ENGINE:
        return "the generic engine, which is slower than the next form"
    if products < _WORTH_COMPILING and candidate.engine.compiles_at_run_time:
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


def _transforms(candidate: Candidate) -> bool:
    """Tell whether an engine works on Fourier or Winograd transforms.

    The Winograd engine for a filter's gradient has no note. It is as fixed as its siblings are, and
    as otherwise only the matrix products for 1x1 filters are.
    """
    problem, engine = candidate.arrangement.problem, candidate.engine
    if any(note.name.startswith(("FFT", "WINOGRAD")) for note in engine.notes):
        return True
    slides = math.prod(problem.w.shape[2:]) > 1 and max(problem.geometry.stride) == 1
    return problem.direction is Direction.FILTER and slides and engine.is_fixed


def _declined(error: CudnnError) -> str:
    if error.status // 1000 not in _DECLINED or isinstance(error, OutOfMemoryError):
        raise error
    return f"declined with {error.status_name}"
