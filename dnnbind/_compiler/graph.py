"""The graph that the passes rewrite: nodes in the order in which they run.

Most values are *single-assigned*: one node writes all of the value, before any reads it. The tracer
sees to that by giving a new value to a temporary that is overwritten whole. Any other value that is
written is *mutable*, and no pass moves a read of it past a write.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from dnnbind._compiler.node import Node
from dnnbind._compiler.values import Ref, Role, Value

if TYPE_CHECKING:
    from dnnbind._compiler.constants import Constants

#: Positions compare as tuples, so there is always room before one. Each ends in infinity.
Position = tuple[float, ...]

_PRIVATE = Role.TEMPORARY, Role.CONSTANT
# A GPU reads and writes about so many bytes again in the time that a small launch takes.
_BYTES_PER_LAUNCH = 4 << 20


class Graph:
    """Knows each value's readers and writers. Without `constants`, no value may become one."""

    def __init__(self, nodes: Iterable[Node], constants: Constants | None) -> None:
        self.constants = constants
        #: The fusions that were refused, and why.
        self.refusals: dict[str, None] = {}
        self._nodes: dict[Position, Node] = {}
        self._positions: dict[Node, Position] = {}
        self._readers: dict[Value, list[Node]] = collections.defaultdict(list)
        self._writers: dict[Value, list[Node]] = collections.defaultdict(list)
        self._serials = itertools.count()
        for node in nodes:
            self._enter(node, (next(self._serials), math.inf))

    def nodes(self, backwards: bool = False) -> Iterator[Node]:
        """Yield what stands, by then, in the place of each node that is there now."""
        return filter(None, map(self._nodes.get, sorted(self._nodes, reverse=backwards)))

    def position(self, node: Node) -> Position:
        return self._positions[node]

    def at(self, position: Position) -> Node | None:
        return self._nodes.get(position)

    def readers(self, value: Value) -> list[Node]:
        return self._readers[value].copy()

    def writers(self, value: Value) -> list[Node]:
        return self._writers[value].copy()

    def producer(self, value: Value) -> Node | None:
        """Return the node that writes a single-assigned temporary or constant."""
        if value.role not in _PRIVATE or len(writers := self._writers[value]) != 1:
            return None
        written = [ref for ref in writers[0].outputs if ref.value is value]
        is_whole = len(written) == 1 and written[0].is_whole
        return writers[0] if is_whole and not writers[0].problem.accumulates else None

    def is_immutable(self, value: Value) -> bool:
        return not self._writers[value] or self.producer(value) is not None

    def may_change(self, value: Value) -> bool:
        """Tell whether a constant is one for a single call, as it rests on borrowed weights."""
        borrowed = self.constants.borrowed if self.constants else set()
        seen, pending = set(), [value] if borrowed else []
        while pending:
            if (each := pending.pop()) not in seen:
                seen.add(each)
                pending += (read for node in self._writers[each] for read in node.reads)
        return not borrowed.isdisjoint(seen)

    def is_known(self, value: Value) -> bool:
        """Tell whether a value is the same in all calls, so that a pass may rely on its content."""
        return value.role is Role.CONSTANT and not self.may_change(value)

    def is_worth_rewriting(self, w: Ref, saved_bytes: int = 0) -> bool:
        """Tell whether a copy of constant weights costs less than a launch, and a pass of bytes."""
        is_free = not self.may_change(w.value) or self.producer(w.value) is not None
        return is_free or w.spec.nbytes <= _BYTES_PER_LAUNCH + saved_bytes

    def only_reader(self, ref: Ref) -> Node | None:
        """Return the one node that reads a single-assigned value."""
        readers = self._readers[ref.value]
        return readers[0] if len(readers) == 1 and self.producer(ref.value) else None

    def can_delay(self, node: Node, until: Node) -> bool:
        """Tell whether a node's inputs are still the same just before a later node."""
        start, stop = self._positions[node], self._positions[until]
        writers = (writer for value in node.reads for writer in self._writers[value])
        return not any(start <= self._positions[writer] < stop for writer in writers)

    def refuse(self, first: Node, second: Node, reason: str) -> None:
        """Note for `explain` why two nodes stay apart."""
        self.refusals[f"{first} with {second}: {reason}"] = None

    # ---- Rewriting

    def insert(self, node: Node, before: Node) -> None:
        self._enter(node, (*self._positions[before][:-1], next(self._serials), math.inf))

    def derive(self, node: Node, before: Node) -> Ref:
        """Insert a node that computes a new value, a constant if its inputs are. Returns that."""
        if all(value.role is Role.CONSTANT for value in node.reads):
            node.output.value.role = Role.CONSTANT
        self.insert(node, before)
        return node.output

    def replace(self, old: Node, new: Node) -> None:
        """Put one node in another's place, and drop the work that only the old one needed."""
        self._enter(new, self._leave(old))
        self._drop_unread(old.reads)

    def remove(self, node: Node) -> None:
        """Drop a node, and the work that only it needed."""
        self._leave(node)
        self._drop_unread(node.reads)

    def is_dead(self, node: Node) -> bool:
        """Tell whether nothing can see what a node writes."""
        return all(v.role in _PRIVATE and not self._readers[v] for v in node.writes)

    def rebased(self, nodes: Iterable[Node], frame: Ref, onto: Ref) -> dict[Node, Node] | None:
        """Return these nodes, as they would use `onto` in the place of the whole view `frame`."""
        changes = {}
        for node in nodes:
            refs = [r.rebased(frame, onto) if r.value is frame.value else r for r in node.refs]
            if None in refs:
                return None
            changes[node] = node.on(list(filter(None, refs)))
        return changes

    def update(self, changes: dict[Node, Node]) -> None:
        """Replace several nodes at once."""
        for old, new in changes.items():
            self._enter(new, self._leave(old))
        self._drop_unread([value for old in changes for value in old.reads])

    def _enter(self, node: Node, position: Position) -> None:
        self._nodes[position], self._positions[node] = node, position
        for value in node.reads:
            self._readers[value].append(node)
        for value in node.writes:
            self._writers[value].append(node)

    def _leave(self, node: Node) -> Position:
        del self._nodes[position := self._positions.pop(node)]
        for value in node.reads:
            self._readers[value].remove(node)
        for value in node.writes:
            self._writers[value].remove(node)
        return position

    def _drop_unread(self, values: Iterable[Value]) -> None:
        pending = list(values)
        while pending:
            for writer in filter(self.is_dead, self.writers(pending.pop())):
                self._leave(writer)
                pending += writer.reads
