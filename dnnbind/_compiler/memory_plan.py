"""Places in one arena for a program's temporaries and workspaces, by when each is needed."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Role, Value
from dnnbind._core.spec import aligned


class MemoryPlan(NamedTuple):
    """Offsets in the arena, and its size."""

    values: dict[Value, int]
    #: One for each node.
    workspaces: list[int]
    nbytes: int


class _Arena:
    """Gives out the lowest gap that fits, which is also the likeliest to be in the cache."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._taken: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> tuple[int, int]:
        start, nbytes = 0, aligned(nbytes)
        for low, high in self._taken:
            if low - start >= nbytes:
                break
            start = max(start, high)
        bisect.insort(self._taken, place := (start, start + nbytes))
        self.nbytes = max(self.nbytes, place[1])
        return place

    def give_back(self, place: tuple[int, int]) -> None:
        self._taken.remove(place)


def plan_memory(nodes: Sequence[Node], workspace_bytes: Sequence[int]) -> MemoryPlan:
    """Return the plan for nodes that run in this order, with workspaces of these sizes."""
    last_use = {ref.value: node for node in nodes for ref in node.refs}
    arena, offsets, workspaces = _Arena(), {}, []
    live: dict[Value, tuple[int, int]] = {}
    for node, nbytes in zip(nodes, workspace_bytes, strict=True):
        used = [v for v in dict.fromkeys(node.reads + node.writes) if v.role is Role.TEMPORARY]
        for value in (value for value in used if value not in offsets):
            dying = (each for each in node.reads if each in live and last_use[each] is node)
            donor = next((each for each in dying if _may_overwrite(node, each, value)), None)
            live[value] = live.pop(donor) if donor else arena.take(value.nbytes)
            offsets[value] = live[value][0]
        workspace = arena.take(nbytes)
        workspaces.append(workspace[0])
        arena.give_back(workspace)
        for value in used:
            if last_use[value] is node and value in live:
                arena.give_back(live.pop(value))
    return MemoryPlan(offsets, workspaces, arena.nbytes)


def _may_overwrite(node: Node, old: Value, new: Value) -> bool:
    """Tell whether a node can work in place, with its result in the memory of an input."""
    if not node.problem.works_in_place or node.writes != (new,) or new in node.reads:
        return False
    in_place = node.output._replace(value=old)
    reads = (ref for ref in node.inputs if ref.value is old)
    return old.nbytes == new.nbytes and all(map(in_place.same_as, reads))
