"""Choosing among a problem's candidates: the first that the options allow, or the fastest."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable

from dnnbind._backends.base import Executable, Run
from dnnbind._backends.cuda.planning.autotune import Tuner, TuningJob
from dnnbind._backends.cuda.planning.candidate import (
    Built,
    Candidate,
    Choice,
    LazyList,
    OnlyCandidate,
)
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._backends.cuda.planning.fallback import Fallback, Replan
from dnnbind._backends.cuda.planning.launch_list import Gpu, LaunchList
from dnnbind._core.options import Policy
from dnnbind._core.problems.base import Problem
from dnnbind.errors import NativeError, NotSupportedError

_OVER_THE_LIMIT = "needs more than workspace_limit, with its repacked tensors"
_OVER_THE_PLAN = "needs more workspace than the plan has announced; autotune=True avoids this"
# Measured for convolutions, with the descriptors that a plan keeps alive.
_HOST_BYTES_PER_CUDNN_PLAN = 100 << 10


class Search:
    """The planning of one problem, and of any pieces that it is cut into."""

    def __init__(
        self, gpu: Gpu, policy: Policy, tuner: Tuner | None = None, replan: Replan = operator.call
    ) -> None:
        self.gpu = gpu
        self.policy = policy
        self.tuner = tuner
        self.report = Report()
        #: The versions of the libraries that offer candidates. A tuned choice holds only for these.
        self.versions: set[str] = set()
        self._replan = replan

    def choose(self, problem: Problem, offered: Iterable[Candidate]) -> Built:
        """Build the best of some candidates, which come in order of preference."""
        candidates = LazyList(offered)
        candidate, built = best = self._best(problem, candidates)
        if not built.cudnn_plans or isinstance(candidate, OnlyCandidate):
            return built
        replace = functools.partial(self._next, problem, candidates, built.workspace_bytes, set())
        return built._replace(run=Fallback(best, replace, self._replan))

    def _best(self, problem: Problem, candidates: Iterable[Candidate]) -> Choice:
        first = next(iter(candidates), None)
        if first and not isinstance(first, OnlyCandidate):
            limit = self.policy.workspace_limit
            build = functools.partial(self._build_within, problem, limit, _OVER_THE_LIMIT)
            job = TuningJob(problem, self.policy, tuple(sorted(self.versions)), candidates, build)
            if self.tuner and (tuned := self.tuner.choose(job, self.report)):
                return tuned
            if allowed := next(filter(None, map(build, candidates)), None):
                return allowed
        for candidate in candidates:  # scratch memory that none can do without may pass the limit
            if isinstance(built := self._build(problem, candidate), Built):
                return Choice(candidate, built)
        raise self._no_route(problem)

    def _next(
        self,
        problem: Problem,
        candidates: Iterable[Candidate],
        workspace_bytes: int,
        tried: set[str],
        refused: Choice,
        error: NativeError,
    ) -> Choice:
        """Replace a choice that cuDNN refuses to run. The workspace is given, and cannot grow."""
        self.report.refuse(str(refused.candidate), f"declined to run with {error.status_name}")
        tried.add(refused.candidate.key)
        every = itertools.chain(candidates, refused.candidate.substitutes(self.report))
        build = functools.partial(self._build_within, problem, workspace_bytes, _OVER_THE_PLAN)
        for choice in filter(None, (build(each) for each in every if each.key not in tried)):
            self.report.note("fallback", choice.built.engine)
            return choice
        raise self._no_route(problem) from error

    def _build(self, problem: Problem, candidate: Candidate) -> Built | str:
        return candidate.build(LaunchList(self.gpu, self.policy, len(problem.operands)))

    def _build_within(
        self, problem: Problem, limit: int, too_large: str, candidate: Candidate
    ) -> Choice | None:
        """Build a candidate that needs at most `limit` bytes of workspace, or note its refusal."""
        built = too_large if candidate.staging_bytes > limit else self._build(problem, candidate)
        if isinstance(built, Built) and built.workspace_bytes <= limit:
            return Choice(candidate, built)
        self.report.refuse(str(candidate), built if isinstance(built, str) else too_large)
        return None

    def _no_route(self, problem: Problem) -> NotSupportedError:
        engine = self.policy.engine
        remedy = "" if engine == "auto" else f" with engine={engine!r}; use 'auto'"
        lines = [f"no route computes {problem}{remedy}", *self.report.notes()]
        return NotSupportedError("\n".join(lines))


def select(
    gpu: Gpu,
    problem: Problem,
    policy: Policy,
    candidates: Callable[[Problem, Search], Iterable[Candidate]],
    tuner: Tuner | None = None,
    replan: Replan = operator.call,
) -> Executable:
    """Return the executable of a problem's best candidate, or raise `NotSupportedError`."""
    search = Search(gpu, policy, tuner, replan)
    built, report = search.choose(problem, candidates(problem, search)), search.report
    over = built.workspace_bytes > policy.workspace_limit
    executable = Executable(
        built.run,
        built.engine,
        problem.results,
        workspace_bytes=built.workspace_bytes,
        excess_bytes=built.workspace_bytes - built.cudnn_workspace_bytes if over else 0,
        launches=built.launches,
        library_bytes=built.cudnn_plans * _HOST_BYTES_PER_CUDNN_PLAN,
        explain=functools.partial(_explain, built, report),
    )
    if isinstance(built.run, Fallback):
        built.run.on_success = functools.partial(_settle, weakref.ref(executable), report)
    return executable


def _settle(reference: weakref.ref[Executable], report: Report, built: Built, run: Run) -> None:
    """Put the candidate that has run in its fallback's place, so that a warm call skips that."""
    if executable := reference():
        executable.engine, executable.run = built.engine, run
        executable.explain = functools.partial(_explain, built, report)


def _explain(built: Built, report: Report) -> list[str]:
    return [*built.outline, *report.notes(), *report.advice(built.engine)]
