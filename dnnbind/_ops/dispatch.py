"""The one path from an operation to a back end: placement, the plan cache, `out` and streams.

An operation is a pure ``describe(specs, arguments)``, which checks everything and returns a
problem, and one call of `dispatch`. Describing happens only when the cache misses.
"""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from dnnbind._backends import backend_for
from dnnbind._backends.base import Scalars
from dnnbind._core.arguments import Shape
from dnnbind._core.buffer import Queue, order_after, order_before
from dnnbind._core.device import Device
from dnnbind._core.dtypes import UINT8
from dnnbind._core.options import Policy, current_options
from dnnbind._core.problems import Problem
from dnnbind._core.spec import Spec, packed_spec
from dnnbind._core.view import View
from dnnbind._ops.operands import Context, common_device, gather
from dnnbind._ops.results import check_apart, check_form, planned_for
from dnnbind._ops.workspace import borrow_workspace
from dnnbind._runtime import transfer
from dnnbind._runtime.streams import as_queue
from dnnbind._tensor.foreign import Imported, note_write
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
    options = current_options()
    views, specs, context = gather(operands, out, planning=stream is PLAN_ONLY)
    plan = plan_cache()(describe, arguments, options.policy, tuple(operands), specs, context.device)
    if stream is PLAN_ONLY:
        return plan if out is None else plan._writing_to(out, context.outs)
    stream = options.stream if stream is None else stream
    return plan._run(views, context, out, stream, None, scalars)


@functools.cache
def plan_cache() -> Callable[..., Plan]:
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
        self._stream: Any = None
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
        self._route = self._backend.prepare(problem, key.policy)
        nbytes = self._route.workspace_bytes
        self._workspace = packed_spec((nbytes,), UINT8, device) if nbytes else None

    @property
    def engine(self) -> str:
        """What runs it. Starts with ``"cudnn"``, ``"direct"`` or ``"host"``."""
        return self._route.engine

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call needs."""
        return self._route.workspace_bytes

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

    def __call__(
        self, *arrays: Any, out: Any = None, stream: Any = None, workspace: Any = None, **named: Any
    ) -> Any:
        """Run on operands like those it was planned for; others are a `ValueError`.

        Nothing is allocated, given an `out` with the planned strides that overlaps no operand, and
        a `workspace` of `workspace_bytes` that is aligned to 256 bytes.
        """
        key = self._key
        views, specs, context = gather(self._bind(arrays, named), out, home=self._device)
        plan = self
        if specs != key.specs:
            self._check_alike(specs, context)
            plan = plan_cache()(*key[:4], specs, context.device)
        elif key.outs and key.outs != tuple([each.view.spec for each in context.outs]):
            plan = plan_cache()(*key[:-1])
        scratch = None
        if workspace is not None:
            scratch = borrow_workspace(workspace, self.workspace_bytes, self._backend.device)
        if stream is None:
            stream = current_options().stream if self._stream is None else self._stream
        return plan._run(views, context, out, stream, scratch, ())

    def _on(self, stream: Any) -> Plan:
        """Return this plan with a stream for the calls that name none."""
        as_queue(self._backend, stream)
        bound = copy.copy(self)
        bound._stream = stream
        return bound

    def _bind(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        names = self._key.names
        given = [name for name, operand in named.items() if operand is not None]
        if len(arrays) > len(names) or set(given) != set(names[len(arrays) :]):
            raise ValueError(
                f"this plan takes {', '.join(names)}, but got {len(arrays)} arrays"
                + "".join(f" and {name}" for name in given)
            )
        return {name: arrays[i] if i < len(arrays) else named[name] for i, name in enumerate(names)}

    def _check_alike(self, specs: tuple[Spec, ...], context: Context) -> None:
        """Allow operands to differ only in alignment, and in whether they must be uploaded."""
        for name, spec, planned in zip(self._key.names, specs, self._key.specs, strict=True):
            alike = spec.shape == planned.shape and spec.dtype == planned.dtype
            if not (alike and spec.has_strides(planned.strides)):
                raise ValueError(f"{name} is {spec}, but was planned as {planned}; plan again")
            if (device := spec.device or context.device) not in (None, self._device):
                raise ValueError(f"{name} is on {device}, but the plan is for {self._device}")

    def _writing_to(self, out: Any, targets: tuple[Imported, ...]) -> Plan:
        """Return the plan that writes straight to such arrays, or to what is downloaded to them."""
        check_form(out, self._results)
        specs = tuple([target.view.spec for target in targets])
        if specs != self._results:
            specs = tuple(map(planned_for, specs, self._results))
        return self if specs == self._results else plan_cache()(*self._key[:-1], specs)

    def _run(
        self,
        views: list[View],
        context: Context,
        out: Any,
        stream: Any,
        scratch: View | None,
        scalars: Scalars,
    ) -> Any:
        targets = context.outs
        if stream is not None:
            queue = as_queue(self._backend, stream)
        elif context.queue and self._result.on_gpu:
            queue = context.queue
        elif self._resident is not None:
            queue = views[self._resident].buffer.users[0]
        elif targets and targets[0].view.spec.device == self._device:
            queue = targets[0].view.buffer.users[0]
        else:
            queue = self._backend.default_queue
        if out is None:
            results = self._compute(views, [], queue, scratch, scalars)
            return Tensor(results[0]) if len(results) == 1 else tuple(map(Tensor, results))
        plan = self._writing_to(out, targets)
        if len(targets) > 1:
            check_apart([target.raw or target.view for target in targets])
        plan._fill(views, [target.view for target in targets], queue, scratch, scalars)
        for target, array in zip(targets, out if len(targets) > 1 else (out,), strict=True):
            target.write_back(queue)
            note_write(array)
        return out

    def _fill(
        self,
        views: list[View],
        targets: list[View],
        queue: Queue,
        scratch: View | None,
        scalars: Scalars,
    ) -> None:
        """Compute into `targets`: directly if the route can, else by way of new memory."""
        if scratch and any(map(scratch.overlaps, targets)):
            raise ValueError("workspace overlaps out")
        if all(self._can_write(target, views) for target in targets):
            self._compute(views, targets, queue, scratch, scalars)
            return
        own = plan_cache()(*self._key[:-1]) if self._key.outs else self
        results = []
        if self._problem.accumulates:
            results = [transfer.repack(targets[0], own._result, queue)]
        results = own._compute(views, results, queue, scratch, scalars)
        for target, result in zip(targets, results, strict=True):
            transfer.copy(target, result, queue)

    def _can_write(self, target: View, views: list[View]) -> bool:
        for view in filter(target.overlaps, views):
            if not (self._problem.works_in_place and target.coincides(view)):
                return False
        return target.spec.on_gpu == self._result.on_gpu

    def _compute(
        self,
        views: list[View],
        results: list[View],
        queue: Queue,
        scratch: View | None,
        scalars: Scalars,
    ) -> list[View]:
        """Queue the route, in order with all other work on its operands."""
        if scratch and any(map(scratch.overlaps, views)):
            raise ValueError("workspace overlaps an operand")
        for i, spec in self._uploads:
            views[i] = transfer.repack(views[i], spec, queue)
        reads, writes = [view.buffer for view in views], []
        if results:
            writes = [result.buffer for result in results]
        else:
            for spec in self._results:
                results.append(self._backend.allocate(spec, queue))
        if self._workspace is None:
            scratch = None
        elif scratch and scratch.spec.nbytes >= self._workspace.nbytes:
            writes.append(scratch.buffer)
        else:
            scratch = self._backend.allocate(self._workspace, queue)
        ticket = order_before(queue, reads, writes)
        try:
            self._route.run(views + results, queue, scratch.ptr if scratch else 0, scalars)
        finally:
            order_after(queue, reads, writes, ticket)
        return results
