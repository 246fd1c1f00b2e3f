"""Autotuning: the fastest candidate that a second one agrees with, remembered on disk."""

from __future__ import annotations

import collections
import logging
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from dnnbind._backends.cuda.jit.compile import kernel_files, kernel_source
from dnnbind._backends.cuda.planning.candidate import Candidate, Choice
from dnnbind._backends.cuda.planning.explain import Report
from dnnbind._backends.cuda.planning.harness import Harness, agree
from dnnbind._core import disk_cache
from dnnbind._core.options import Policy
from dnnbind._core.problems.base import Problem
from dnnbind.bindings.cuda._kernel import compiler_version
from dnnbind.errors import DnnbindError, NativeError

_log = logging.getLogger("dnnbind")

# The harness makes a copy of each operand, and reads results back to the host.
_MAX_TENSOR_BYTES = 2**31 - 1
_MAX_PER_GROUP, _MAX_SLOW_BUILDS = 24, 3
# Within the first factor of the best, a candidate gets a second run; within the next, five rounds.
_HOPELESS = 10
_PROMISING, _MAX_FINALISTS = 1.4, 12
_ROUNDS, _ROUND_MICROSECONDS, _MAX_CALLS = 5, 300, 12
_MAX_CHECKED, _MAX_REFERENCES = 3, 2


class TuningJob(NamedTuple):
    """What the selector wants tuned."""

    problem: Problem
    policy: Policy
    #: Those of the libraries that offer candidates.
    versions: tuple[str, ...]
    #: In order of preference. They are gone through more than once.
    candidates: Iterable[Candidate]
    #: Gives nothing for a candidate that the options refuse.
    build: Callable[[Candidate], Choice | None]


class Tuner:
    """For the GPU and driver that `platform` names. `harness` takes a problem and its workspace."""

    def __init__(self, platform: str, harness: Callable[[Problem, int], Harness]) -> None:
        self._platform = platform
        self._harness = harness

    def choose(self, job: TuningJob, report: Report) -> Choice | None:
        """Return the remembered choice, or find it. Gives nothing where tuning is not possible."""
        problem, sources = job.problem, map(kernel_source, kernel_files())
        versions = self._platform, *job.versions, str(compiler_version()), *sources
        key = *versions, repr(job.policy), problem.signature
        name, _, summary = (disk_cache.load("choice", key) or b"").decode().partition("\n")
        named = (each for each in job.candidates if each.key == name)
        if name and (choice := next(map(job.build, named), None)):
            _log.debug("remembered for %s: %s", problem, summary)
            report.note("tuning", f"remembered: {summary}")
            return choice
        winner, summary = self._find(job)
        _log.info("%s %s: %s", "tuned" if winner else "did not tune", problem, summary)
        report.note("tuning", summary)
        if winner:
            content = f"{winner.candidate.key}\n{summary}".encode()
            setting = ", ".join(map(str, (*problem.settings, job.policy, self._platform)))
            disk_cache.store("choice", key, f"{problem}: {winner.candidate} ({setting})", content)
        return winner

    def _find(self, job: TuningJob) -> tuple[Choice | None, str]:
        problem, start = job.problem, time.perf_counter()
        if any(s.reach[1] - s.reach[0] > _MAX_TENSOR_BYTES for s in problem.operands.values()):
            return None, "a tensor spans more than 2 GiB"
        entries = list(_entries(job))
        if len(entries) < 2:
            return None, "there are no two routes within the options"
        try:
            harness = self._harness(problem, max(each.built.workspace_bytes for each in entries))
        except (MemoryError, RuntimeError) as error:  # PyTorch's allocator raises the latter
            if isinstance(error, DnnbindError) and not isinstance(error, MemoryError):
                raise
            return None, f"there is no room for scratch tensors: {error}"
        times = _time_all(entries, harness)
        fastest = sorted(times, key=times.__getitem__)
        for i in _one_per_family(entries, fastest)[:_MAX_CHECKED]:
            entry = entries[i]
            if reference := _reference(entries, i, list(times), harness, job.policy):
                first = min(times)
                return entry, (
                    f"{entry.candidate} takes {times[i]:.1f} us and agrees with "
                    f"{reference.candidate}; the first choice, {entries[first].candidate}, takes "
                    f"{times[first]:.1f} us; {len(times)} routes took "
                    f"{time.perf_counter() - start:.1f} s to try"
                )
            _log.warning("no other route agrees with %s on %s", entry.candidate, problem)
        _log.warning("%s takes the route that it would without tuning, unchecked", problem)
        return None, "no two routes agree"


def _entries(job: TuningJob) -> Iterator[Choice]:
    """Build the candidates that are worth timing, the most preferred first."""
    per_group: collections.Counter[Hashable] = collections.Counter()
    slow_builds, served = 0, set()
    for candidate in job.candidates:
        if (
            per_group[candidate.group] >= _MAX_PER_GROUP
            or (candidate.is_slow_to_build and slow_builds >= _MAX_SLOW_BUILDS)
            or (candidate.is_last_resort and type(candidate) in served)
        ):
            continue
        if entry := job.build(candidate):
            per_group[candidate.group] += 1
            slow_builds += candidate.is_slow_to_build
            if not candidate.is_last_resort:
                served.add(type(candidate))
            yield entry


def _time_all(entries: list[Choice], harness: Harness) -> dict[int, float]:
    """Return the microseconds of the entries that run, by their index."""
    times = {}
    for i, entry in enumerate(entries):
        try:
            times[i] = harness.microseconds(entry.built, 1)
            if times[i] < _HOPELESS * min(times.values()):  # the run may have been disturbed
                times[i] = min(times[i], harness.microseconds(entry.built, 1))
        except NativeError as error:
            if not entry.candidate.declines(error):
                raise
            _log.debug("%s does not run: declined with %s", entry.candidate, error.status_name)
    ranked = sorted(times, key=times.__getitem__)[:_MAX_FINALISTS]
    finalists = {i for i in ranked if times[i] <= _PROMISING * times[ranked[0]]}
    finalists.update(list(times)[:1])  # the first choice, to compare with
    rounds = collections.defaultdict(list)
    for _ in range(_ROUNDS):  # the finalists take turns, so that clock drift hits all alike
        for i in finalists:
            calls = min(int(_ROUND_MICROSECONDS / times[i]) + 1, _MAX_CALLS)
            rounds[i].append(harness.microseconds(entries[i].built, calls))
    return times | {i: statistics.median(each) for i, each in rounds.items()}


def _reference(
    entries: list[Choice], index: int, indices: list[int], harness: Harness, policy: Policy
) -> Choice | None:
    """Return an entry that gives the same results, of another family if there is one."""
    _, *unrelated = _one_per_family(entries, [index, *indices])
    results = harness.results(entries[index].built)
    for other in (unrelated or [i for i in indices if i != index])[:_MAX_REFERENCES]:
        pairs = zip(results, harness.results(entries[other].built), strict=True)
        if all(agree(*pair, policy.tf32) for pair in pairs):
            return entries[other]
    return None


def _one_per_family(entries: list[Choice], indices: list[int]) -> list[int]:
    firsts: dict[str, int] = {}
    for i in indices:
        firsts.setdefault(entries[i].candidate.family, i)
    return list(firsts.values())
