"""Frozen arrays and what is computed from them, once for all programs of a function."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dnnbind._backends.base import Backend, Executable
from dnnbind._compiler.externals import Block, External, as_bytes, span_of
from dnnbind._compiler.graph import Graph
from dnnbind._compiler.values import Ref, Value
from dnnbind._core.device import CPU
from dnnbind._core.dtypes import UINT8, Array
from dnnbind._core.options import Policy, current_options
from dnnbind._core.problems.base import Problem, Scalars
from dnnbind._core.spec import Spec, packed_spec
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
    """Either the copy of some of the user's arrays, its `sources`, or the result of a `recipe`."""

    def __init__(self, sources: Sequence[View] = (), recipe: Recipe | None = None) -> None:
        #: They are held so that no other array takes their addresses, by which they are known.
        self.sources = sources
        self.recipe = recipe
        #: ``None`` for a recipe that no program reads itself.
        self.view: View | None = None
        self.on_host: Array | None = None


class ConstantPool:
    """The constants of one function. Each lasts as long as a program needs it."""

    def __init__(self) -> None:
        self.known: weakref.WeakValueDictionary[Hashable, Constant] = weakref.WeakValueDictionary()
        #: The arrays that some program writes. No program may freeze those.
        self.written: weakref.WeakSet[External] = weakref.WeakSet()

    def thaw(self, externals: Sequence[External]) -> bool:
        """Note that these arrays are written. Returns whether any had been frozen."""
        self.written.update(externals)
        spans = [span_of(each.view) for each in externals if each.view]
        known = list(self.known.items()) if spans else []
        stale = [key for key, each in known if any(_meets(view, spans) for view in each.sources)]
        for key in stale:
            del self.known[key]
        return bool(stale)

    def is_written(self, block: Block) -> bool:
        spans = [span_of(each.view) for each in self.written if each.view]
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
        self.frozen: dict[Value, Constant] = {}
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
        self.frozen[block.value] = constant

    def resolve(self, graph: Graph, values: Sequence[Value]) -> list[Constant]:
        """Return the constants that these values of a graph are."""
        found, needed, pending = dict(self.frozen), set(), list(values)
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
        constant = self.frozen.get(ref.value) or self.resolve(graph, [ref.value])[0]
        if constant.on_host is None:
            problems, allocator = problems_for([constant]), current_options().allocator
            self.compute([constant], {p: self._backend.prepare(*p, allocator) for p in problems})
            assert constant.view
            whole = constant.view.seen_as(self._bytes(ref.value.nbytes))
            constant.on_host = transfer.repack(whole, whole.spec.on(CPU), self._stream).numpy()
        spec = ref.spec
        strides = [stride * spec.dtype.itemsize for stride in spec.strides]
        return np.ndarray(spec.shape, spec.dtype, constant.on_host, ref.offset, strides)

    def _bytes(self, nbytes: int) -> Spec:
        return packed_spec((nbytes,), UINT8, self._backend.device)

    def _allocate(self, nbytes: int) -> View:
        return transfer.empty(self._bytes(nbytes), self._stream)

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
