"""Choosing a convolution's route: the first candidate that the options allow, or the fastest."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator

from dnnbind._backends.cuda import direct
from dnnbind._backends.cuda.conv import Candidate, Pass, Program
from dnnbind._backends.cuda.crossover import direct_wins
from dnnbind._backends.cuda.engines import Cudnn, idle_pass
from dnnbind._backends.cuda.launch import WORTH_COMPILING
from dnnbind._backends.cuda.report import Report
from dnnbind._backends.cuda.split import fits_cudnn, split, whole
from dnnbind._backends.cuda.steps import Steps
from dnnbind._backends.cuda.tuning import Search, Tuner
from dnnbind._core.conv import ConvProblem
from dnnbind._core.options import Policy
from dnnbind.errors import NotSupportedError

_log = logging.getLogger("dnnbind")

_OVER_THE_LIMIT = "needs more than workspace_limit, with its repacked tensors"


class Planner:
    """Plans for one GPU. Only one thread may use it at a time.

    It calls `cudnn` only once it needs that, so a direct route starts without the library.
    """

    def __init__(self, cudnn: Callable[[], Cudnn], new_steps: Callable[[], Steps]) -> None:
        self._cudnn = cudnn
        self._new_steps = new_steps

    def plan(self, problem: ConvProblem, policy: Policy, tuner: Tuner | None = None) -> Program:
        """Return the passes that solve `problem`: one, unless it is too large for cuDNN."""
        report = Report(problem, policy)
        if problem.has_products:
            _note_order(problem, policy, report)
        passes: dict[ConvProblem, Pass] = {}
        cut = _may_use_cudnn(problem, policy) and not _direct_leads(problem, policy)
        pieces = list(split(problem)) if cut else [whole(problem)]
        for piece in pieces:
            if piece.problem not in passes:
                passes[piece.problem] = self._choose(piece.problem, policy, report, tuner)
        program = Program([(passes[piece.problem], piece) for piece in pieces], report)
        _log.debug("planned %s: %s", problem, program.engine)
        return program

    def candidates(
        self, problem: ConvProblem, policy: Policy, report: Report
    ) -> Iterator[Candidate]:
        """Yield the routes of the engines that `policy` names, in order of preference."""
        own = [] if policy.engine == "cudnn" else direct.candidates(problem)
        leads = _direct_leads(problem, policy)
        if leads:
            yield from own
        if _may_use_cudnn(problem, policy) and fits_cudnn(problem):
            yield from self._cudnn().candidates(problem, report)
        if not leads:
            yield from own

    def _choose(
        self, problem: ConvProblem, policy: Policy, report: Report, tuner: Tuner | None
    ) -> Pass:
        if not problem.has_products:
            return idle_pass(problem, self._new_steps())

        def build(candidate: Candidate) -> Pass | None:
            over = candidate.staging_bytes > policy.workspace_limit
            built = _OVER_THE_LIMIT if over else candidate.build(policy, self._new_steps())
            if isinstance(built, Pass) and built.workspace_bytes <= policy.workspace_limit:
                return built
            report.refuse(str(candidate), built if isinstance(built, str) else _OVER_THE_LIMIT)
            return None

        def candidates() -> Iterator[Candidate]:
            return self.candidates(problem, policy, report)

        if tuner:
            library = self._cudnn().platform if _may_use_cudnn(problem, policy) else ""
            if tuned := tuner.choose(Search(problem, policy, library, candidates, build), report):
                return tuned
        if first := next(filter(None, map(build, candidates())), None):
            return first
        for candidate in candidates():  # every form must repack the operands, whatever the limit is
            if isinstance(built := candidate.build(policy, self._new_steps()), Pass):
                return built
        remedy = "" if policy.engine == "auto" else f" with engine={policy.engine!r}; use 'auto'"
        raise NotSupportedError(
            "\n".join([f"no route computes {problem}{remedy}", *report.notes()])
        )


def _may_use_cudnn(problem: ConvProblem, policy: Policy) -> bool:
    return policy.engine != "direct" and problem.is_plain


def _direct_leads(problem: ConvProblem, policy: Policy) -> bool:
    if policy.engine == "cudnn" or direct.objection(problem):
        return False
    return policy.engine == "direct" or direct_wins(problem, policy)


def _note_order(problem: ConvProblem, policy: Policy, report: Report) -> None:
    """Say why cuDNN or the direct kernel comes first, and if a forced engine is the slower."""
    if not problem.is_plain:
        report.refuse("cudnn", "it takes only one float type, and a border of zeros")
    elif objection := direct.objection(problem):
        report.refuse("direct", objection)
    else:
        usual = "direct" if direct_wins(problem, policy) else "cudnn"
        report.note("order", f"engine='auto' tries {usual} first for problems like this one")
        if policy.engine not in ("auto", usual) and problem.products >= WORTH_COMPILING:
            report.note("faster", f"engine='auto', instead of {policy.engine!r}")
