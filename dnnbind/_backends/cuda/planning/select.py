"""Choosing among a problem's candidates: the first that the options allow, or the fastest."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from dnnbind._backends.base import Executable
from dnnbind._backends.cuda.planning.autotune import Contest, Tuner
from dnnbind._backends.cuda.planning.candidate import Built, Candidate, LazyList, OnlyCandidate
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._backends.cuda.planning.launch_list import Gpu, LaunchList
from dnnbind._core.options import Policy
from dnnbind._core.problems.base import Problem
from dnnbind.errors import NotSupportedError

_OVER_THE_LIMIT = "needs more than workspace_limit, with its repacked tensors"
# Measured for convolutions, with the descriptors that a plan keeps alive.
_HOST_BYTES_PER_CUDNN_PLAN = 100 << 10


class Search:
    """The planning of one problem, and of any pieces that it is cut into."""

    def __init__(self, gpu: Gpu, policy: Policy, tuner: Tuner | None = None) -> None:
        self.gpu = gpu
        self.policy = policy
        self.tuner = tuner
        self.report = Report()
        #: The versions of the libraries that offer candidates. A tuned choice holds only for these.
        self.versions: set[str] = set()

    def choose(self, problem: Problem, offered: Iterable[Candidate]) -> Built:
        """Build the best of some candidates, which come in order of preference."""
        candidates, limit = LazyList(offered), self.policy.workspace_limit

        def build(candidate: Candidate) -> Built | str:
            return candidate.build(LaunchList(self.gpu, self.policy, len(problem.operands)))

        def build_if_allowed(candidate: Candidate) -> Built | None:
            built = _OVER_THE_LIMIT if candidate.staging_bytes > limit else build(candidate)
            if isinstance(built, Built) and built.workspace_bytes <= limit:
                return built
            self.report.refuse(str(candidate), built if isinstance(built, str) else _OVER_THE_LIMIT)
            return None

        first = next(iter(candidates), None)
        if first and not isinstance(first, OnlyCandidate):
            versions = tuple(sorted(self.versions))
            contest = Contest(problem, self.policy, versions, candidates, build_if_allowed)
            if self.tuner and (tuned := self.tuner.choose(contest, self.report)):
                return tuned
            if allowed := next(filter(None, map(build_if_allowed, candidates)), None):
                return allowed
        for candidate in candidates:  # scratch memory that none can do without may pass the limit
            if isinstance(built := build(candidate), Built):
                return built
        engine = self.policy.engine
        remedy = "" if engine == "auto" else f" with engine={engine!r}; use 'auto'"
        lines = [f"no route computes {problem}{remedy}", *self.report.notes()]
        raise NotSupportedError("\n".join(lines))


def select(
    gpu: Gpu,
    problem: Problem,
    policy: Policy,
    candidates: Callable[[Problem, Search], Iterable[Candidate]],
    tuner: Tuner | None = None,
) -> Executable:
    """Return the executable of a problem's best candidate, or raise `NotSupportedError`."""
    search = Search(gpu, policy, tuner)
    built, report = search.choose(problem, candidates(problem, search)), search.report
    over = built.workspace_bytes > policy.workspace_limit
    return Executable(
        built.run,
        built.engine,
        problem.results,
        workspace_bytes=built.workspace_bytes,
        excess_bytes=built.workspace_bytes - built.cudnn_workspace_bytes if over else 0,
        library_bytes=built.cudnn_plans * _HOST_BYTES_PER_CUDNN_PLAN,
        explain=lambda: [*built.outline, *report.notes(), *report.advice(built.engine)],
    )
