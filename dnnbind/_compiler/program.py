"""What a compiled function keeps for one set of input specs: steps that one `launch` queues."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dnnbind._backends.base import Backend, Executable, Run
from dnnbind._compiler.arenas import MAX_IDLE, Arenas
from dnnbind._compiler.constants import Constant
from dnnbind._compiler.externals import External
from dnnbind._compiler.memory_plan import plan_memory
from dnnbind._compiler.node import Node
from dnnbind._compiler.replay import Replay, Step, run_steps
from dnnbind._compiler.translate import Translation
from dnnbind._compiler.values import Role, Value
from dnnbind._core.bounded_cache import BoundedCache
from dnnbind._core.dtypes import UINT8
from dnnbind._core.options import Allocator
from dnnbind._core.ordering import SteadyReads
from dnnbind._core.problems.base import Scalars
from dnnbind._core.spec import packed_spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._runtime import transfer
from dnnbind._runtime.launch import allocate, launch
from dnnbind._tensor.tensor import Tensor

#: Each takes the number in a result, by that result's position, and may raise.
Checks = Mapping[int, Callable[[Any], None]]

# For a step and its node in a graph.
_HOST_BYTES_PER_STEP = 8 << 10


class _Phase(NamedTuple):
    """The steps up to a check, which no later write may pass; or up to the end."""

    plain: Executable
    replayed: Executable
    checked_result: int | None


class Program:
    """The addresses of its steps are: 0, externals read, externals written, results, the arena.

    Constants, and the arrays that the function closes over and only reads, are at offsets from 0.
    """

    def __init__(
        self,
        backend: Backend,
        translation: Translation,
        externals: Sequence[External],
        executables: Mapping[Node, Executable],
        constants: Mapping[Value, Constant],
        checks: Checks,
        cuda_graph: bool,
    ) -> None:
        self.backend = backend
        # Holding the constants keeps them in the pool, also those that became scalars.
        leaves = translation.graph.constants.leaves if translation.graph.constants else {}
        self._constants = [*constants.values(), *leaves.values()]
        self.constant_bytes = sum(value.nbytes for value in constants)
        self._results = [ref.spec for ref in translation.results]

        blocks = [block for block in translation.blocks if block.value.role is Role.EXTERNAL]
        live = {each for block in blocks for each in block.members}
        steady: dict[Any, View] = {
            value: each.view for value, each in constants.items() if each.view
        }
        steady |= {
            m: m.view for m in externals if m in live and m.view and not (m.is_written or m.staged)
        }
        self._steady_views = list(steady.values())
        self._steady = SteadyReads(view.buffer for view in self._steady_views)
        passed = live - steady.keys()
        self._reads = [i for i, m in enumerate(externals) if m in passed and not m.is_written]
        self._writes = [i for i, m in enumerate(externals) if m in live and m.is_written]
        self._uploads = [(i, m.staged) for i, m in enumerate(externals) if m in live and m.staged]

        read, written = ([externals[i] for i in each] for each in (self._reads, self._writes))
        returned = [ref.value for ref in translation.results]
        slots = {each: slot for slot, each in enumerate([*read, *written, *returned], 1)}
        starts = {each: (slot, 0) for each, slot in slots.items()}
        starts |= {each: (0, view.ptr) for each, view in steady.items()}
        places = {value: starts[value] for value in (*constants, *returned)}
        for value, base, (first, *_) in blocks:
            places[value] = starts[first][0], starts[first][1] + base - first.ptr
        self.steps, self.memory_bytes = _steps(executables, places, arena=len(slots) + 1)

        distinct = {step.executable for step in self.steps}
        self.host_bytes = _HOST_BYTES_PER_STEP * len(self.steps)
        self.host_bytes += sum(each.host_bytes for each in distinct)
        varying = [slots[each] for each in (*returned, *live) if _is_new_each_call(each)]
        uses_graphs = cuda_graph and backend.default_stream.on_gpu
        self._checks, self._phases, start = checks, list[_Phase](), 0
        checked = {returned[position]: position for position in checks}
        for stop, node in enumerate(executables, 1):
            if node.output.value in checked or stop == len(self.steps):
                steps, start = self.steps[start:stop], stop
                plain = self._executable(functools.partial(run_steps, steps))
                replayed = self._executable(_replaying(backend, steps, varying))
                position = checked.get(node.output.value)
                self._phases.append(_Phase(plain, replayed if uses_graphs else plain, position))

    def run(
        self, sources: list[View], stream: DeviceStream, allocator: Allocator | None, arenas: Arenas
    ) -> list[View]:
        """Queue a call on a view for each external, and return its results."""
        backend, capture = self.backend, stream.capture()
        given = sources.copy() if self._uploads else sources
        for i, spec in self._uploads:
            sources[i] = transfer.repack(given[i], spec, stream)
        reads = [sources[i] for i in self._reads]
        results = [allocate(backend, spec, stream, capture, allocator) for spec in self._results]
        writes = [sources[i] for i in self._writes] + results
        # A capture gives its own memory, and is a graph already.
        arena = None if capture else arenas.take(self.memory_bytes, stream)
        for plain, replayed, position in self._phases:
            executable = plain if capture else replayed
            token = None if capture else self._steady.token_for(stream)
            inputs = reads if token else reads + self._steady_views
            launch(backend, executable, stream, inputs, writes, (), allocator, arena)
            if token:
                self._steady.after_launch(stream, token)
            if position is not None:
                self._checks[position](Tensor(results[position]).item())
        if arena:
            arenas.give_back(arena)
        for i, _ in self._uploads:
            if i in self._writes:
                transfer.copy(given[i], sources[i], stream)
        return results

    def _executable(self, run: Run) -> Executable:
        read, rest = len(self._reads), len(self._writes) + len(self._results) + 1

        def run_on_slots(pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
            """The steady arrays may come after the externals read, only to be ordered."""
            run((0, *pointers[:read], *pointers[-rest:]), stream, scalars)

        executable = Executable(run_on_slots, "program", ())
        executable.workspace_bytes = nbytes = max(self.memory_bytes, 1)
        executable.workspace = packed_spec((nbytes,), UINT8, self.backend.device)
        return executable


def _is_new_each_call(memory: Any) -> bool:
    return isinstance(memory, Value) or bool(memory.staged)


def _replaying(backend: Backend, steps: Sequence[Step], varying: Sequence[int]) -> Run:
    """Each arena, whose address comes last, has graphs of its own."""
    replays: BoundedCache[Replay] = BoundedCache(2 * MAX_IDLE)

    def run(pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
        if (replay := replays.get(pointers[-1])) is None:
            replay = replays.add(pointers[-1], Replay(backend, steps, varying, pointers))
        replay.run(pointers, stream)

    return run


def _steps(
    executables: Mapping[Node, Executable], places: dict[Value, tuple[int, int]], arena: int
) -> tuple[list[Step], int]:
    """Return the steps and the arena's size, given the slots and offsets of all other values."""
    plan = plan_memory(list(executables), [each.workspace_bytes for each in executables.values()])
    places = places | {value: (arena, offset) for value, offset in plan.values.items()}
    steps = []
    for (node, executable), workspace in zip(executables.items(), plan.workspaces, strict=True):
        own = [(places[ref.value][0], places[ref.value][1] + ref.offset) for ref in node.refs]
        slots, offsets = zip(*own, *[(arena, workspace)] * bool(executable.workspace), strict=True)
        steps.append(Step(executable, slots, offsets, node.scalars))
    return steps, plan.nbytes
