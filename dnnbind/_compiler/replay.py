"""A program's steps, and the CUDA graphs that take their place.

A graph holds its addresses. So it gets only the runs of steps whose addresses stay the same from
call to call, and the others are launched around it. Usually those are the first and the last, which
read the arguments and write the results, and so nothing has to be copied in or out.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dnnbind._backends.base import Backend, Executable, Run
from dnnbind._core.problems.base import Scalars

# A graph of fewer launches takes the host as long as they do.
_MIN_LAUNCHES = 3


class Step(NamedTuple):
    """An executable whose addresses are at `offsets` from the call's addresses in `slots`."""

    executable: Executable
    slots: tuple[int, ...]
    offsets: tuple[int, ...]
    scalars: Scalars

    def run(self, pointers: tuple[int, ...], stream: int, scalars: Scalars = ()) -> None:
        own = map(operator.add, map(pointers.__getitem__, self.slots), self.offsets)
        self.executable.run(tuple(own), stream, self.scalars)


def run_steps(
    steps: Sequence[Step], pointers: tuple[int, ...], stream: int, scalars: Scalars = ()
) -> None:
    """Launch each step."""
    for step in steps:
        step.run(pointers, stream)


class Replay:
    """Runs steps in one arena, and so on one thread at a time. `varying` slots never join a graph.

    The first call launches every step, since cuDNN may load code or replace a plan as it first runs
    it. The second captures. An address that then changes counts as varying from there on.
    """

    def __init__(
        self,
        backend: Backend,
        steps: Sequence[Step],
        varying: Iterable[int],
        pointers: tuple[int, ...],
    ) -> None:
        self._backend, self._steps = backend, steps
        self._varying = set(varying)
        self._calls = 0
        self._start_over(pointers)

    def run(self, pointers: tuple[int, ...], stream: int) -> None:
        self._calls += 1
        if self._pick_fixed(pointers) != self._fixed:
            pairs = enumerate(zip(pointers, self._pointers, strict=True))
            self._varying.update([slot for slot, (new, old) in pairs if new != old])
            self._start_over(pointers)
        if self._next_capture and self._calls >= self._next_capture:
            self._capture(pointers)
        for run in self._runs:
            run(pointers, stream, ())

    def _start_over(self, pointers: tuple[int, ...]) -> None:
        """Drop the graphs, and expect these addresses in all slots that have never changed."""
        self._runs: list[Run] = [step.run for step in self._steps]
        #: The call that tries to capture, if any does.
        self._next_capture = 2
        fixed_slots = (slot for slot in range(len(pointers)) if slot not in self._varying)
        self._pointers, self._pick_fixed = pointers, operator.itemgetter(*fixed_slots)
        self._fixed = self._pick_fixed(pointers)

    def _capture(self, pointers: tuple[int, ...]) -> None:
        """After a failure the steps stay as they are, and are tried again ever more seldom."""
        self._next_capture, runs = 2 * self._calls, list[Run]()
        for is_fixed, group in itertools.groupby(self._steps, self._has_fixed_addresses):
            steps = list(group)
            if not is_fixed or sum(step.executable.launches for step in steps) < _MIN_LAUNCHES:
                runs += (step.run for step in steps)
            elif graph := self._backend.graph_of(functools.partial(run_steps, steps, pointers)):
                runs.append(graph)
            else:
                return
        self._runs, self._next_capture = runs, 0

    def _has_fixed_addresses(self, step: Step) -> bool:
        return self._varying.isdisjoint(step.slots)
