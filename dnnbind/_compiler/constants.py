"""Frozen arrays and what is computed from them, once for all programs of a function."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dnnbind._backends.base import Backend, Executable
from dnnbind._compiler.externals import Block, External, as_bytes, span_of
from dnnbind._compiler.graph import Graph
from dnnbind._compiler.values import Ref, Value
from dnnbind._core.device import CPU
from dnnbind._core.dtypes import UINT8, Array, bits_dtype
from dnnbind._core.options import Policy, current_options
from dnnbind._core.problems.base import Problem, Scalars
from dnnbind._core.spec import packed_spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._runtime import transfer
from dnnbind._runtime.launch import launch


class Recipe(NamedTuple):
    """How a constant is computed: as one of a problem's results."""

    problem: Problem
    policy: Policy
    scalars: Scalars
    #: Each with the offset of its operand.
    inputs: tuple[tuple[Constant, int], ...]
    output: int


class Constant:
    """Some of the user's arrays or their copy, of `sources`; or the result of a `recipe`."""

    def __init__(self, sources: Sequence[View] = (), recipe: Recipe | None = None) -> None:
        #: They are held so that no other array takes their addresses, by which they are known.
        self.sources = sources
        self.recipe = recipe
        #: ``None`` for a recipe that no program reads itself.
        self.view: View | None = None
        #: What `Constants.read` and `magnitudes` have learnt, by their arguments.
        self.on_host: dict[Hashable, Array] = {}


class ConstantPool:
    """The constants of one function. Each lasts as long as a program needs it."""

    def __init__(self) -> None:
        self.known: weakref.WeakValueDictionary[Hashable, Constant] = weakref.WeakValueDictionary()
        #: The arrays that some trace has written, by their first byte. None may be frozen.
        self._written: dict[int, View] = {}
        self._kept: list[Constant] = []

    def thaw(self, written: Sequence[View], drop_programs: Callable[[], None]) -> None:
        """Note that these arrays are written. If one was frozen, all programs must go."""
        for view in written:
            own, known = span_of(view), self._written.get(span_of(view).start)
            if not (known and own.stop <= span_of(known).stop):
                self._written[own.start] = view
        spans = list(map(span_of, written))
        frozen = {key: each for key, each in self.known.items() if each.sources} if spans else {}
        if stale := {
            k for k, each in frozen.items() if any(_meets(v, spans) for v in each.sources)
        }:
            self._kept = [each for key, each in frozen.items() if key not in stale]
            drop_programs()
            for key in stale:
                del self.known[key]

    def is_written(self, block: Block) -> bool:
        spans = list(map(span_of, self._written.values()))
        return any(each.view and _meets(each.view, spans) for each in block.members)


def _meets(view: View, spans: Iterable[range]) -> bool:
    own = span_of(view)
    return any(own.start < span.stop and span.start < own.stop for span in spans)


class Constants:
    """The constants of one graph. Their work goes to `stream`."""

    def __init__(self, pool: ConstantPool, backend: Backend, stream: DeviceStream) -> None:
        self.pool = pool
        #: The memory that this graph has added to the pool.
        self.new_bytes = 0
        #: The constants that no node computes: frozen copies, and borrowed arrays.
        self.leaves: dict[Value, Constant] = {}
        #: The `leaves` that are the user's own arrays, and may change between calls.
        self.borrowed: set[Value] = set()
        self._backend, self._stream = backend, stream

    def freeze(self, block: Block) -> None:
        """Copy a block's arrays, unless an earlier trace has done so."""
        members = block.members
        key = self._backend.device, *((each.key, each.ptr - block.base) for each in members)
        if (constant := self.pool.known.get(key)) is None:
            constant = Constant([m.view for m in members if m.view and not m.is_private])
            constant.view = room = self._allocate(block.value.nbytes)
            for each in members:
                self._copy_in(room, each, block.base)
            self.pool.known[key] = constant
            self.new_bytes += block.value.nbytes
        self.leaves[block.value] = constant

    def borrow(self, block: Block, position: int) -> None:
        """Let a block's arrays count as a constant where they are, for ``fold=True``.

        Another weight may take their address later, so their `position` in the trace counts too.
        """
        first, span = block.members[0].view, range(block.base, block.base + block.value.nbytes)
        assert first
        constant = self.pool.known.setdefault((self._backend.device, span, position), Constant())
        constant.view = as_bytes(first, span)
        self.leaves[block.value] = constant
        self.borrowed.add(block.value)

    def resolve(self, graph: Graph, values: Sequence[Value]) -> list[Constant]:
        """Return the constants that these values of a graph are."""
        found, needed, pending = dict(self.leaves), set(), list(values)
        while pending:
            if (node := graph.producer(pending.pop())) and node not in needed:
                needed.add(node)
                pending += node.reads
        for node in sorted(needed, key=graph.position):
            inputs = tuple((found[ref.value], ref.offset) for ref in node.inputs)
            for i, ref in enumerate(node.outputs):
                recipe = Recipe(node.problem, node.policy, node.scalars, inputs, i)
                key = recipe._replace(scalars=(repr(node.scalars),))  # for NaN and -0.0
                found[ref.value] = self.pool.known.setdefault(key, Constant(recipe=recipe))
        return [found[value] for value in values]

    def compute(
        self, wanted: Sequence[Constant], executables: Mapping[tuple[Problem, Policy], Executable]
    ) -> None:
        """Give each of these constants its `view`. What lies on the way there is not kept."""
        made: dict[Constant, View] = {}
        for constant, (problem, policy, scalars, inputs, output) in recipes_for(wanted).items():
            sources = ((each.view or made[each], offset) for each, offset in inputs)
            places = zip(sources, problem.operands.values(), strict=False)
            views = [view.seen_as(spec, offset) for (view, offset), spec in places]
            results = [self._allocate(s.nbytes).seen_as(s) for s in problem.results]
            executable, allocator = executables[problem, policy], current_options().allocator
            launch(self._backend, executable, self._stream, views, results, scalars, allocator)
            made[constant] = results[output]
        for constant in made.keys() & wanted:
            constant.view = made[constant]
            self.new_bytes += constant.view.spec.nbytes

    def read(self, graph: Graph, ref: Ref) -> Array:
        """Return the values in a view of a constant. The first time, that waits for the device."""
        return self._learn(graph, ref, None, np.array)

    def magnitudes(self, graph: Graph, ref: Ref, axis: int) -> Array:
        """Like `read`, for the largest magnitude of floats at each position along an axis."""

        def largest(values: Array) -> Array:
            # The bits of floats are in the order of their magnitudes, and NumPy is quicker on them.
            bits = values.view(bits_dtype(values.dtype))
            others = tuple(each for each in range(values.ndim) if each != axis)
            return np.asarray((bits & np.iinfo(bits.dtype).max // 2).max(others)).view(values.dtype)

        return self._learn(graph, ref, axis, largest)

    def _learn(
        self, graph: Graph, ref: Ref, topic: Hashable, summary: Callable[[Array], Array]
    ) -> Array:
        constant = self.leaves.get(ref.value) or self.resolve(graph, [ref.value])[0]
        if (key := (topic, ref.offset, ref.spec)) not in constant.on_host:
            problems, allocator = problems_for([constant]), current_options().allocator
            self.compute([constant], {p: self._backend.prepare(*p, allocator) for p in problems})
            assert constant.view
            view = constant.view.seen_as(ref.spec, ref.offset)
            span = span_of(view)
            block = as_bytes(view, span)  # which needs no kernel to download
            block = transfer.repack(block, block.spec.packed(CPU), self._stream)
            constant.on_host[key] = summary(block.seen_as(ref.spec, view.ptr - span.start).numpy())
        return constant.on_host[key]

    def _allocate(self, nbytes: int) -> View:
        return transfer.empty(packed_spec((nbytes,), UINT8, self._backend.device), self._stream)

    def _copy_in(self, room: View, external: External, base: int) -> None:
        assert external.view
        if external.staged:
            source, target = external.view, room.seen_as(external.staged)
        else:  # with any gaps, so that the strides of the trace hold
            source = as_bytes(external.view, span_of(external.view))
            target = room.restride(source.spec.shape, (1,), external.span.start - base)
        transfer.copy(target, source, self._stream)


def recipes_for(wanted: Sequence[Constant]) -> dict[Constant, Recipe]:
    """Return what is left to compute for these constants, each after its inputs."""
    ordered: dict[Constant, Recipe] = {}
    pending = list(wanted)
    while pending:
        constant = pending.pop()
        if constant.view or constant in ordered or not constant.recipe:
            continue
        inputs = (each for each, _ in constant.recipe.inputs)
        if missing := [each for each in inputs if not (each.view or each in ordered)]:
            pending += constant, *missing
        else:
            ordered[constant] = constant.recipe
    return ordered


def problems_for(wanted: Sequence[Constant]) -> list[tuple[Problem, Policy]]:
    """Return what `Constants.compute` needs executables for."""
    return [(recipe.problem, recipe.policy) for recipe in recipes_for(wanted).values()]
