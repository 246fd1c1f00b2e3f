"""Autotuning: the fastest route that a second one agrees with, remembered on disk."""

from __future__ import annotations

import collections
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dnnbind._backends.cuda.cudnn.engines import EngineCandidate, declined
from dnnbind._backends.cuda.cudnn.lowering import LARGEST_TENSOR, Arrangement
from dnnbind._backends.cuda.jit.launch import kernel_source
from dnnbind._backends.cuda.planning.candidate import Candidate, Pass
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._backends.cuda.planning.harness import Trials
from dnnbind._core import disk_cache as cache
from dnnbind._core.options import Policy
from dnnbind._core.problems.conv import ConvProblem
from dnnbind.bindings.cuda._kernel import compiler_version
from dnnbind.errors import CudnnError, DnnbindError

_log = logging.getLogger("dnnbind")

# Of cuDNN's configurations, the most to build for one form; and for all, of those that compile.
_MOST_PER_FORM, _MOST_COMPILED = 24, 3
# Within the first factor of the best, a route gets a second run; within the next, five rounds.
_HOPELESS = 10
_PROMISING, _MOST_FINALISTS = 1.4, 12
_ROUNDS, _ROUND_MICROSECONDS, _MOST_CALLS = 5, 300, 12
_MOST_CHECKED, _MOST_WITNESSES = 3, 2


class Search(NamedTuple):
    """What the planner wants tuned."""

    problem: ConvProblem
    policy: Policy
    #: Names cuDNN's version, if that takes part.
    library: str
    #: Starts again from the most preferred.
    candidates: Callable[[], Iterator[Candidate]]
    #: Gives nothing for one that the options refuse.
    build: Callable[[Candidate], Pass | None]


class _Entrant(NamedTuple):
    candidate: Candidate
    built: Pass


class Tuner:
    """For the GPU and driver that `platform` names. `trials` takes a problem and its workspace."""

    def __init__(self, platform: str, trials: Callable[[ConvProblem, int], Trials]) -> None:
        self._platform = platform
        self._trials = trials

    def choose(self, search: Search, report: Report) -> Pass | None:
        """Return the remembered route, or find it. Gives nothing where tuning is not possible."""
        problem = search.problem
        sources = map(kernel_source, ("ops/conv/direct.cu", "ops/conv/stem.cu"))
        versions = self._platform, search.library, str(compiler_version()), *sources
        key = *versions, repr(search.policy), problem.signature
        name, _, summary = (cache.load("choice", key) or b"").decode().partition("\n")
        named = (each for each in search.candidates() if each.key == name)
        if name and (built := next(map(search.build, named), None)):
            _log.debug("remembered for %s: %s", problem, summary)
            report.note("tuning", f"remembered: {summary}")
            return built
        winner, summary = self._find(search)
        _log.info("%s %s: %s", "tuned" if winner else "did not tune", problem, summary)
        report.note("tuning", summary)
        if winner:
            content = f"{winner.candidate.key}\n{summary}".encode()
            setting = f"{problem.geometry}, {search.policy}, {self._platform}"
            cache.store("choice", key, f"{problem}: {winner.candidate} ({setting})", content)
        return winner.built if winner else None

    def _find(self, search: Search) -> tuple[_Entrant | None, str]:
        problem, start = search.problem, time.perf_counter()
        if any(s.reach[1] - s.reach[0] > LARGEST_TENSOR for s in problem.operands.values()):
            return None, "a tensor spans more than 2 GiB"
        entrants = list(_entrants(search))
        if len(entrants) < 2:
            return None, "there are no two routes within the options"
        try:
            trials = self._trials(problem, max(each.built.workspace_bytes for each in entrants))
        except (MemoryError, RuntimeError) as error:  # PyTorch's allocator raises the latter
            if isinstance(error, DnnbindError) and not isinstance(error, MemoryError):
                raise
            return None, f"there is no room for scratch tensors: {error}"
        times = _race(entrants, trials)
        fastest = sorted(times, key=times.__getitem__)
        for place in _one_per_family(entrants, fastest)[:_MOST_CHECKED]:
            entrant = entrants[place]
            if witness := _witness(entrants, place, list(times), trials, search.policy):
                first = min(times)
                return entrant, (
                    f"{entrant.candidate} takes {times[place]:.1f} us and agrees with "
                    f"{witness.candidate}; the first choice, {entrants[first].candidate}, takes "
                    f"{times[first]:.1f} us; {len(times)} routes took "
                    f"{time.perf_counter() - start:.1f} s to try"
                )
            _log.warning("no other route agrees with %s on %s", entrant.candidate, problem)
        _log.warning("%s takes the route that it would without tuning, unchecked", problem)
        return None, "no two routes agree"


def _entrants(search: Search) -> Iterator[_Entrant]:
    """Build the candidates that are worth timing, the most preferred first."""
    built_for: collections.Counter[Arrangement] = collections.Counter()
    compiled = 0
    for candidate in search.candidates():
        engine = candidate if isinstance(candidate, EngineCandidate) else None
        if engine:
            arrangement, compiles = engine.arrangement, engine.engine.compiles_at_run_time
            needless = arrangement.form.padded and not all(each.form.padded for each in built_for)
            enough = built_for[arrangement] >= _MOST_PER_FORM
            if needless or enough or (compiles and compiled >= _MOST_COMPILED):
                continue
        if built := search.build(candidate):
            if engine:
                built_for[arrangement] += 1
                compiled += compiles
            yield _Entrant(candidate, built)


def _race(entrants: list[_Entrant], trials: Trials) -> dict[int, float]:
    """Return the microseconds of those that run, by their place in the list."""
    times = {}
    for place, entrant in enumerate(entrants):
        try:
            times[place] = trials.microseconds(entrant.built, 1)
            if times[place] < _HOPELESS * min(times.values()):  # it may have been disturbed
                times[place] = min(times[place], trials.microseconds(entrant.built, 1))
        except CudnnError as error:
            _log.debug("%s does not run: %s", entrant.candidate, declined(error))
    ranked = sorted(times, key=times.__getitem__)[:_MOST_FINALISTS]
    finalists = {place for place in ranked if times[place] <= _PROMISING * times[ranked[0]]}
    finalists.update(list(times)[:1])  # the first choice, to compare with
    rounds = collections.defaultdict(list)
    for _ in range(_ROUNDS):  # they take turns, so that drift hits all alike
        for place in finalists:
            calls = min(int(_ROUND_MICROSECONDS / times[place]) + 1, _MOST_CALLS)
            rounds[place].append(trials.microseconds(entrants[place].built, calls))
    return times | {place: statistics.median(each) for place, each in rounds.items()}


def _witness(
    entrants: list[_Entrant], place: int, places: list[int], trials: Trials, policy: Policy
) -> _Entrant | None:
    """Return a route that gives the same result. It is of another family, if there is one."""
    _, *strangers = _one_per_family(entrants, [place, *places])
    result = trials.result(entrants[place].built)
    for other in (strangers or [each for each in places if each != place])[:_MOST_WITNESSES]:
        if trials.agree(result, trials.result(entrants[other].built), policy.tf32):
            return entrants[other]
    return None


def _one_per_family(entrants: list[_Entrant], places: list[int]) -> list[int]:
    firsts: dict[str, int] = {}
    for place in places:
        firsts.setdefault(entrants[place].candidate.family, place)
    return list(firsts.values())
