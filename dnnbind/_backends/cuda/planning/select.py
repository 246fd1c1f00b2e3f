"""Choosing a convolution's route: the first candidate that the options allow, or the fastest."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator

from dnnbind._backends.cuda.cudnn.engines import Cudnn, idle_pass
from dnnbind._backends.cuda.jit.launch import WORTH_COMPILING
from dnnbind._backends.cuda.ops.conv import direct, stem
from dnnbind._backends.cuda.ops.conv.heuristics import Own, direct_wins, stem_wins
from dnnbind._backends.cuda.ops.conv.split import Piece, fits_cudnn, split, whole
from dnnbind._backends.cuda.planning.autotune import Search, Tuner
from dnnbind._backends.cuda.planning.candidate import Candidate, Pass, Program
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._backends.cuda.planning.launch_list import Steps
from dnnbind._core.options import Policy
from dnnbind._core.problems.conv import ConvProblem, ImageProblem
from dnnbind.bindings.cuda._driver import Card
from dnnbind.errors import NotSupportedError

_log = logging.getLogger("dnnbind")

_OVER_THE_LIMIT = "needs more than workspace_limit, with its repacked tensors"

#: Some of "direct" and "cudnn", the better first.
Order = tuple[str, ...]


class Planner:
    """Plans for one GPU. Only one thread may use it at a time.

    It calls `cudnn` only once it needs that, so a direct route starts without the library.
    """

    def __init__(
        self, card: Card, cudnn: Callable[[], Cudnn], new_steps: Callable[[], Steps]
    ) -> None:
        self._card = card
        self._cudnn = cudnn
        self._new_steps = new_steps

    def plan(self, problem: ConvProblem, policy: Policy, tuner: Tuner | None = None) -> Program:
        """Return the passes that solve `problem`: one, unless it is too large for cuDNN."""
        report = Report(problem, policy)
        order = _order(problem, self._own(problem), policy, report)
        passes: dict[ConvProblem, Pass] = {}
        pieces = _pieces(problem, order)
        for piece in pieces:
            if piece.problem not in passes:
                passes[piece.problem] = self._choose(piece.problem, order, policy, report, tuner)
        program = Program([(passes[piece.problem], piece) for piece in pieces], report)
        _log.debug("planned %s: %s", problem, program.engine)
        return program

    def candidates(self, problem: ConvProblem, order: Order, report: Report) -> Iterator[Candidate]:
        """Yield the routes of those engines, the most preferred first."""
        for engine in order:
            if engine == "direct":
                yield from self._own(problem)
            elif fits_cudnn(problem):
                yield from self._cudnn().candidates(problem, report)

    def _own(self, problem: ConvProblem) -> list[Own]:
        """Return the routes of dnnbind's own kernels, the most promising first."""
        plain = direct.candidates(problem) if problem.has_products else []
        stems = stem.candidates(plain[0].work[0], self._card) if plain else []
        return [*stems, *plain] if stems and stem_wins(stems[0]) else [*plain, *stems]

    def _choose(
        self,
        problem: ConvProblem,
        order: Order,
        policy: Policy,
        report: Report,
        tuner: Tuner | None,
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
            return self.candidates(problem, order, report)

        if tuner and order:
            library = self._cudnn().platform if "cudnn" in order else ""
            if tuned := tuner.choose(Search(problem, policy, library, candidates, build), report):
                return tuned
        if first := next(filter(None, map(build, candidates())), None):
            return first
        for candidate in candidates():  # copies that no route can do without may pass the limit
            if isinstance(built := candidate.build(policy, self._new_steps()), Pass):
                return built
        remedy = "" if policy.engine == "auto" else f" with engine={policy.engine!r}; use 'auto'"
        raise NotSupportedError(
            "\n".join([f"no route computes {problem}{remedy}", *report.notes()])
        )


def _order(problem: ConvProblem, own: list[Own], policy: Policy, report: Report) -> Order:
    """Return the engines to try, and note why."""
    if not problem.has_products:
        return ()
    usual: Order = ("direct",)
    if isinstance(problem, ImageProblem):  # at any size, so that a crop gives the same bits
        if policy.engine == "cudnn" and not problem.is_plain:
            report.refuse("cudnn", "it takes only one float type, and a border of zeros")
            return ()
    elif not own:
        report.refuse("direct", str(direct.objection(problem)))
        return () if policy.engine == "direct" else ("cudnn",)
    else:
        usual = ("direct", "cudnn") if direct_wins(own[0], policy) else ("cudnn", "direct")
    report.note("order", f"for such a problem, engine='auto' tries {' before '.join(usual)}")
    if policy.engine not in ("auto", usual[0]) and problem.products >= WORTH_COMPILING:
        report.note("faster", f"engine='auto', instead of {policy.engine!r}")
    return usual if policy.engine == "auto" else (policy.engine,)


def _pieces(problem: ConvProblem, order: Order) -> list[Piece]:
    try:
        return list(split(problem)) if order[:1] == ("cudnn",) else [whole(problem)]
    except NotSupportedError:
        if "direct" not in order:
            raise
        return [whole(problem)]
