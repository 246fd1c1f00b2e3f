"""The one path from an operation to a back end: placement, the plan cache, `out` and streams.

An operation is a pure ``describe(specs, arguments)``, which checks everything and returns a
problem, and one call of `dispatch`. Describing happens only when the cache misses.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, NoReturn

from dnnbind._backends import backend_for
from dnnbind._backends.base import Scalars
from dnnbind._core.arguments import Shape
from dnnbind._core.buffer import Queue, order_after, order_before
from dnnbind._core.device import Device
from dnnbind._core.dtypes import UINT8
from dnnbind._core.options import Allocator, Policy, current_options
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import BLOCK_ALIGNMENT, Spec, packed_spec
from dnnbind._core.view import View
from dnnbind._dispatch.operands import Context, common_device, gather, gather_any
from dnnbind._dispatch.out import check_apart, check_form, planned_for
from dnnbind._dispatch.repeats import Repeats
from dnnbind._dispatch.workspace import borrow_workspace
from dnnbind._runtime import transfer
from dnnbind._runtime.streams import as_queue
from dnnbind._tensor.pytorch import GLANCES, glance_at, note_write
from dnnbind._tensor.tensor import Tensor

Describe = Callable[[dict[str, Spec], Any], Problem]

#: Passed as an operation's `stream`, it makes the operation return its plan instead of running.
PLAN_ONLY = object()


class Key(NamedTuple):
    """Everything that a plan depends on."""

    describe: Describe
    arguments: Hashable
    policy: Policy
    names: tuple[str, ...]
    specs: tuple[Spec, ...]
    #: Where it runs, if no input says so.
    device: Device | None
    #: The results' specs, if an `out` makes them other than the operation's own.
    outs: tuple[Spec, ...] = ()


def dispatch(
    describe: Describe,
    operands: Mapping[str, Any],
    arguments: Hashable,
    out: Any,
    stream: Any,
    scalars: Scalars = (),
) -> Any:
    """Run an operation on any arrays, and return its result or a tuple of them.

    Each new value of `arguments` makes a new plan. The `scalars` go straight to the route.
    """
    options, names = current_options(), tuple(operands)
    if stream is PLAN_ONLY:
        views, specs, targets, context = gather_any(operands, out, planning=True)
        plan = plan_cache()(describe, arguments, options.policy, names, specs, context.device)
        plan = plan if out is None else plan._planned_with(out, targets, views)
        return plan._with(_scalars=scalars) if scalars else plan
    if stream is None or options.capturing:
        stream = options.stream
    views, specs, targets, context = gather(names, operands.values(), out, stream)
    plan = plan_cache()(describe, arguments, options.policy, names, specs, context.device)
    return plan._run(views, targets, context, out, stream, None, scalars, options.allocator)


@functools.cache
def plan_cache() -> functools._lru_cache_wrapper[Plan]:
    """Return the process's one cache. It takes the fields of `Key`, and is least-recently-used."""
    size = os.environ.get("DNNBIND_PLAN_CACHE_SIZE") or "1024"
    if not size.isdecimal():
        raise ValueError(f"DNNBIND_PLAN_CACHE_SIZE must be a number of plans, not {size!r}")
    return functools.lru_cache(int(size))(lambda *fields: Plan(Key(*fields)))


class Plan:
    """An operation prepared for operands of certain shapes, strides and dtypes. Made by `plan`.

    It is safe to call from any thread and on any stream.
    """

    def __init__(self, key: Key) -> None:
        self._key = key
        # What `plan` freezes into a copy.
        self._stream: Any = None
        self._allocator: Allocator | None = None
        self._scalars: Scalars = ()
        self._detour_bytes = 0
        named = dict(zip(key.names, key.specs, strict=True))
        self._device = device = common_device(named) or key.device
        self._backend = backend_for(device)
        # A host array is uploaded for a GPU, and read in place by the CPU.
        follows = [i for i, spec in enumerate(key.specs) if spec.device is None]
        on_gpu = self._backend.device.index is not None
        self._uploads = [(i, key.specs[i].packed(device)) for i in follows if on_gpu]
        self._resident = next((i for i, spec in enumerate(key.specs) if spec.on_gpu), None)
        placed = {name: spec.on(device) for name, spec in named.items()}
        placed |= {key.names[i]: spec for i, spec in self._uploads}
        problem = key.describe(placed, key.arguments)
        self._problem = problem = problem.writing_to(key.outs) if key.outs else problem
        self._results = problem.results
        self._result = self._results[0]
        #: The spec of the last `out` that the route could write as it is.
        self._known_out = self._result if len(self._results) == 1 else None
        self._route = self._backend.prepare(problem, key.policy, current_options().allocator)
        nbytes = self._route.workspace_bytes
        self._workspace = packed_spec((nbytes,), UINT8, device) if nbytes else None
        self._workspace_bytes = nbytes - self._route.excess_bytes
        self._repeats = Repeats(self._backend, self._route, self._workspace, len(key.names) + 1)

    @property
    def engine(self) -> str:
        """What runs it. Starts with ``"cudnn"``, ``"direct"`` or ``"host"``."""
        return self._route.engine

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call needs."""
        return self._workspace_bytes + self._detour_bytes

    @property
    def out_shape(self) -> Shape:
        """The result's shape."""
        return self._result.shape

    def explain(self) -> str:
        """Say what runs, which candidates were refused and why, and what would be faster."""
        key = self._key
        lines = [f"{name}: {spec}" for name, spec in zip(key.names, key.specs, strict=True)]
        lines += [f"result: {self._result} on {self._device}", f"engine: {self.engine}"]
        lines += [f"workspace: {self.workspace_bytes:,} bytes", *self._route.explain()]
        for i, _ in self._uploads:
            lines.append(f"faster: {key.names[i]} is uploaded at every call; use asarray once")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan for {self._result} on {self._device}: {self.engine}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan cannot be copied; plan again in each process")

    def __call__(
        self, *arrays: Any, out: Any = None, stream: Any = None, workspace: Any = None, **named: Any
    ) -> Any:
        """Run on operands like those it was planned for; others are a `ValueError`.

        Nothing is allocated or searched for, given a `workspace` of `workspace_bytes` that is
        aligned to 256 bytes, and an `out` that lies in memory as planned.
        """
        key, options = self._key, current_options()
        if options.capturing or (stream is None and (stream := self._stream) is None):
            stream = options.stream
        if named or len(arrays) != len(key.names):
            arrays = self._bind(arrays, named)
        allocator = options.allocator if self._allocator is None else self._allocator
        seen = None
        if type(out) in GLANCES:
            lent = workspace is not None and self._workspace_bytes
            seen = glance_at((*arrays, out, workspace) if lent else (*arrays, out))
            if seen and self._repeats.run(seen, stream, allocator, self._scalars):
                note_write(out)
                return out
        views, specs, targets, context = gather(key.names, arrays, out, stream, self._device)
        plan = self if specs == key.specs else self._reading(specs, context)
        if out is None:
            if self._problem.accumulates:
                raise ValueError("this plan has a beta, which scales out; pass out")
            plan = plan._own()
        out = plan._run(views, targets, context, out, stream, workspace, self._scalars, allocator)
        as_planned = plan is self and targets and targets[0].spec is self._known_out
        if seen and as_planned and self._can_write(targets[0], views):
            self._repeats.add(seen)
        return out

    # Its relatives

    def _with(self, **frozen: Any) -> Plan:
        bound = object.__new__(Plan)
        vars(bound).update(vars(self), **frozen)
        return bound

    def _own(self) -> Plan:
        """Return the plan that makes its own results."""
        return plan_cache()(*self._key[:-1]) if self._key.outs else self

    def _bind(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = self._key.names
        given = {name: operand for name, operand in named.items() if operand is not None}
        rest = names[len(arrays) :]
        if len(arrays) > len(names) or given.keys() != set(rest):
            raise ValueError(
                f"this plan takes {', '.join(names)}, but got {len(arrays)} arrays"
                + "".join(f" and {name}" for name in given)
            )
        return (*arrays, *map(given.get, rest))

    def _reading(self, specs: tuple[Spec, ...], context: Context) -> Plan:
        """Return the plan for operands that differ only in alignment, or in being uploaded."""
        key, same = self._key, context.device == self._key.device
        for name, spec, planned in zip(key.names, specs, key.specs, strict=True):
            alike = spec.shape == planned.shape and spec.dtype == planned.dtype
            if not (alike and spec.has_strides(planned.strides)):
                raise ValueError(f"{name} is {spec}, but was planned as {planned}; plan again")
            if (device := spec.device or context.device) not in (None, self._device):
                raise ValueError(f"{name} is on {device}, but the plan is for {self._device}")
            same = same and (spec.device, spec.alignment) == (planned.device, planned.alignment)
        return self if same else plan_cache()(*key[:4], specs, context.device)

    def _writing_to(self, out: Any, targets: list[View]) -> Plan:
        """Return the plan that writes straight to such arrays, or to what is downloaded to them."""
        check_form(out, self._results)
        given = tuple([target.spec for target in targets])
        if given == self._results:
            return self
        specs = tuple(map(planned_for, given, self._results))
        if specs == self._results:
            self._known_out = given[0] if len(given) == 1 else None
            return self
        if self._key.outs:
            return self._own()._writing_to(out, targets)
        return plan_cache()(*self._key[:-1], specs)

    def _planned_with(self, out: Any, targets: list[View], views: list[View]) -> Plan:
        """Like `_writing_to`. If the result must take a detour, the workspace has room for it."""
        plan, (target,) = self._writing_to(out, targets), targets
        # A `TensorSpec` has no address.
        if not (target.ptr and self._result.on_gpu) or plan._can_write(target, views):
            return plan
        room = -self._workspace_bytes % BLOCK_ALIGNMENT + self._result.nbytes
        fits = self._route.workspace_bytes + room <= self._key.policy.workspace_limit
        return self._with(_detour_bytes=room) if fits else self

    # Running it

    def _run(
        self,
        views: list[View],
        targets: list[View],
        context: Context,
        out: Any,
        stream: Any,
        workspace: Any,
        scalars: Scalars,
        allocator: Allocator | None,
    ) -> Any:
        if stream is not None:
            queue = as_queue(self._backend, stream)
        elif context.queue and self._result.on_gpu:
            queue = context.queue
        elif self._resident is not None:
            queue = views[self._resident].buffer.users[0]
        elif targets and targets[0].spec.device == self._device:
            queue = targets[0].buffer.users[0]
        else:
            queue = self._backend.default_queue
        if self._backend.foreign_graphs or (stream is not None and context.queue):
            queue = self._backend.divert(queue, context.queue)
        scratch = None
        if workspace is not None and (nbytes := self._workspace_bytes + self._detour_bytes):
            scratch = borrow_workspace(workspace, nbytes, self._backend.device, queue)
            if scratch and any(map(scratch.overlaps, views + targets)):
                raise ValueError("workspace overlaps an operand or out")
        if out is None:
            results = self._compute(views, [], queue, scratch, scalars, allocator)
            return Tensor(results[0]) if len(results) == 1 else tuple(map(Tensor, results))
        plan = self
        if isinstance(out, tuple) or targets[0].spec is not self._known_out:
            plan = self._writing_to(out, targets)
            check_apart(targets + [copied.raw for copied in context.copies if copied.raw])
        for target in targets:
            if not self._can_write(target, views):
                self._detour(views, targets, queue, scratch, scalars, allocator)
                break
        else:
            plan._compute(views, targets, queue, scratch, scalars, allocator)
        if type(out) is not Tensor:
            for copied in context.copies:
                copied.write_back(queue)
            note_write(out)
        return out

    def _can_write(self, target: View, views: list[View]) -> bool:
        for view in views:
            if target.overlaps(view) and not (
                self._problem.works_in_place and target.coincides(view)
            ):
                return False
        return target.spec.on_gpu == self._result.on_gpu

    def _detour(
        self,
        views: list[View],
        targets: list[View],
        queue: Queue,
        scratch: View | None,
        scalars: Scalars,
        allocator: Allocator | None,
    ) -> None:
        """Compute into other memory, and copy that to `targets`."""
        own = self._own()
        if scratch and self._detour_bytes:
            results = [scratch.seen_as(own._result, self.workspace_bytes - own._result.nbytes)]
        else:
            source = queue.recording() or self._backend
            results = [source.allocate(spec, queue, allocator) for spec in own._results]
        if self._problem.accumulates:
            transfer.copy(results[0], targets[0], queue)
        own._compute(views, results, queue, scratch, scalars, allocator)
        for target, result in zip(targets, results, strict=True):
            transfer.copy(target, result, queue)

    def _compute(
        self,
        views: list[View],
        results: list[View],
        queue: Queue,
        scratch: View | None,
        scalars: Scalars,
        allocator: Allocator | None,
    ) -> list[View]:
        """Queue the route as `submit` would. Without `results` it makes them."""
        recording = queue.recording()
        source = recording or self._backend
        for i, spec in self._uploads:
            host, views[i] = views[i], source.allocate(spec, queue, allocator)
            transfer.copy(views[i], host, queue)
        reads, writes = [view.buffer for view in views], []
        if results:
            writes = [result.buffer for result in results]
        else:
            for spec in self._results:
                results.append(source.allocate(spec, queue, allocator))
        if self._workspace is None:
            scratch = None
        elif scratch and scratch.spec.nbytes >= self._workspace.nbytes:
            writes.append(scratch.buffer)
        else:
            scratch = source.allocate(self._workspace, queue, allocator)
        call = views + results, queue, scratch.ptr if scratch else 0, scalars
        if recording:
            recording.add(queue, reads, writes, self._route.record, *call)
            return results
        ticket = order_before(queue, reads, writes)
        try:
            self._route.run(*call)
        finally:
            order_after(queue, reads, writes, ticket)
        return results
