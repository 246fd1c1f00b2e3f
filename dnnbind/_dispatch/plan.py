"""The dispatcher: from a call's arrays to its cached plan, and from there to `launch`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from dnnbind._core.arguments import Shape
from dnnbind._core.bounded_cache import BoundedCache
from dnnbind._core.device import Device
from dnnbind._core.options import Allocator, current_options, peek_options
from dnnbind._core.problems.base import Scalars
from dnnbind._core.spec import Spec
from dnnbind._core.view import View
from dnnbind._dispatch import out as outs
from dnnbind._dispatch.bare import BareLauncher
from dnnbind._dispatch.bound import BoundCall
from dnnbind._dispatch.cache import PLANS, Key, KeyParts, plan_cache
from dnnbind._dispatch.operands import bind_arrays, gather, planned_inputs
from dnnbind._dispatch.schema import Operation
from dnnbind._dispatch.workspace import Workspace, borrow_workspace, room_for_temporary
from dnnbind._runtime.launch import as_device_stream, choose_stream, launch, unless_on_other_gpu
from dnnbind._tensor.frameworks import GPU_IMPORTERS
from dnnbind._tensor.pytorch import note_write
from dnnbind._tensor.tensor import Tensor
from dnnbind.bindings._owner import release_dropped

_MAX_VARIANTS = 32
_new, _cached_plan = object.__new__, PLANS.get


def dispatch(
    operation: Operation,
    arrays: Sequence[Any],
    arguments: tuple[Hashable, ...],
    scalars: Scalars,
    out: Any,
    named: Any,
    plan: Plan | None = None,
    workspace: Any = None,
    home: Device | None = None,
) -> Any:
    """Run an operation on one array per operand, on the stream `named`, if any.

    Every public operation ends in this call, and so does the call of a `plan`. The `arguments` are
    part of the plan's key, so they may be equal only if they mean the same. `home` stands in for
    the default device, where no array has one.

    It is one function because each further call would add 3% to a small operation's time.
    """
    options = peek_options()
    if options.defaults.replaced:
        options = current_options()

    # The key. `Tensor`s and frameworks' GPU arrays are viewed here, and all others by `gather`.
    parts: list[Any] = [operation, arguments, options.policy, (), None]
    outputs: Sequence[View] = ()
    inputs, view, current = [], None, None
    for array in arrays:
        if type(array) is Tensor:
            view = array._view
        elif array is None:
            parts.append(None)
            continue
        elif view := (importer := GPU_IMPORTERS.get(type(array))) and importer(array):
            current = current or view.buffer.users[0]
        if view is None:
            break
        inputs.append(view)
        parts.append(view.spec)
    if out is not None and view is not None:
        if type(out) is Tensor:
            view = out._view
        elif view := (importer := GPU_IMPORTERS.get(type(out))) and importer(out):
            current = current or view.buffer.users[0]
        if view is None or view.buffer.readonly or view.spec.overlaps_itself:
            view = None
        else:
            parts[3], outputs = (view.spec,), (view,)
    if view is None:
        home = home if plan is None else plan._bound.device
        key, inputs, outputs, current, copies = gather(parts[:3], arrays, out, home)
    else:
        key, copies = tuple(parts), ()

    # The plan.
    allocator, lent = options.allocator, None
    if options.trace is not None:
        bound = _traced(key if plan is None else plan._new_variant(key).parts.key())
    elif plan is not None:
        bound = plan._variants.get(key) or plan._new_variant(key)
        allocator = allocator if plan._allocator is None else plan._allocator
        lent = None if workspace is None else plan._borrow(workspace, inputs, outputs)
    elif (cached := _cached_plan(key)) is None:
        bound = plan_for(key)._bound
    else:
        bound = cached._bound
        PLANS.hits += 1

    # The stream, and the launch.
    if not bound.results:
        return bound.finish(inputs, ())
    backend, executable, implied = bound.backend, bound.executable, current
    if current is None and bound.resident is not None:
        implied = inputs[bound.resident].buffer.users[0]
    elif current is None and outputs and outputs[0].spec.on_gpu:
        implied = outputs[0].buffer.users[0]
    stream = choose_stream(backend, named, implied, options, current is not None)
    if out is None and lent is None and bound.is_plain:
        tensor = _new(Tensor)
        (tensor._view,) = launch(
            backend, executable, stream, inputs, None, scalars, allocator, None
        )
        return tensor
    if out is None:
        results = bound.launch_staged(stream, inputs, None, scalars, allocator, lent)
        return bound.finish(inputs, results)
    if not bound.is_plain or (type(out) is not Tensor and isinstance(out, tuple)):
        outs.check_form(bound.returns, out)
        outs.check_apart([*outputs, *(copied.raw for copied in copies if copied.raw)])
    if bound.is_plain and not bound.needs_temporaries(inputs, outputs):
        launch(backend, executable, stream, inputs, outputs, scalars, allocator, lent and lent.view)
    else:
        bound.launch_staged(stream, inputs, outputs, scalars, allocator, lent)
    if type(out) is not Tensor:
        for copied in copies:
            copied.write_back(stream)
        note_write(out)
    return out


def prepare(
    operation: Operation,
    arrays: Sequence[Any],
    arguments: tuple[Hashable, ...],
    scalars: Scalars,
    out: Any,
    named: Any,
    home: Device | None = None,
) -> Plan:
    """Return the plan that `dispatch` would run, with the scalars, stream and allocator frozen."""
    options = current_options()
    head = [operation, arguments, options.policy]
    key, inputs, outputs, _, _ = gather(head, arrays, out, home, planning=True)
    plan = plan_for(key)
    bound, stream, temporary_bytes = plan._bound, named, 0
    if stream is None:
        stream = unless_on_other_gpu(bound.backend, options.stream)
    else:
        as_device_stream(bound.backend, stream)  # raises if it is another device's
    if out is not None:
        outs.check_form(bound.returns, out)
        # A `TensorSpec` has no address, and so overlaps nothing.
        if outputs[-1].ptr and plan._result.on_gpu and bound.needs_temporaries(inputs, outputs):
            bound = bound.without_out()
            temporary_bytes = room_for_temporary(bound.executable, options.policy)
    if bound is plan._bound and not scalars and stream is None and options.allocator is None:
        return plan
    return Plan(bound, scalars, stream, options.allocator, temporary_bytes)


def plan_for(key: Key, relative: BoundCall | None = None) -> Plan:
    """Return the cached plan, or a new one, which may share the executable of a `relative`."""
    plans: BoundedCache[Plan] = plan_cache()
    if plan := plans.get(key):
        plans.hits += 1
        return plan
    plan = plans.add(key, Plan(BoundCall(key, relative, _bound_for)))
    release_dropped()  # what was evicted, and the candidates that lost
    return plan


def _bound_for(key: Key, relative: BoundCall) -> BoundCall:
    return plan_for(key, relative)._bound


def _traced(key: Key, relative: BoundCall | None = None) -> BoundCall:
    return BoundCall(key, None, _traced, traced=True)


class Plan:
    """An operation prepared for operands of certain shapes, strides and dtypes. Made by `plan`.

    It is safe to call from any thread and on any stream.
    """

    def __init__(
        self,
        bound: BoundCall,
        scalars: Scalars = (),
        stream: Any = None,
        allocator: Allocator | None = None,
        temporary_bytes: int = 0,
    ) -> None:
        self._bound, self._scalars, self._stream = bound, scalars, stream
        self._allocator, self._temporary_bytes = allocator, temporary_bytes
        # A plan's call takes only the operands that are there.
        operation = bound.parts.operation
        rules = operation.rules(len(bound.parts.specs))
        present = {name: rules[name] for name in bound.inputs}
        self._schema = dataclasses.replace(operation, operands=present, variadic=False)
        self._arity = -1 if operation.variadic else len(present)
        self._variants: BoundedCache[BoundCall] = BoundedCache(_MAX_VARIANTS)

    @property
    def engine(self) -> str:
        """What runs it. Starts with ``"cudnn"``, ``"cublas"``, ``"direct"`` or ``"host"``."""
        return self._bound.executable.engine

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call needs."""
        executable = self._bound.executable
        return executable.workspace_bytes - executable.excess_bytes + self._temporary_bytes

    @property
    def out_shape(self) -> Shape:
        """The result's shape; the first one's, if there are several."""
        return self._result.shape

    @property
    def _result(self) -> Spec:
        return (self._bound.results or list(self._bound.inputs.values()))[0]

    def explain(self) -> str:
        """Say what runs, which candidates were refused and why, and what would be faster."""
        bound, scalars = self._bound, zip(self._schema.scalars, self._scalars, strict=False)
        lines = [f"{name}: {value}" for name, value in (*bound.inputs.items(), *scalars)]
        lines += [f"result: {result} on {bound.device}" for result in bound.results]
        lines += [f"engine: {self.engine}", f"workspace: {self.workspace_bytes:,} bytes"]
        lines += bound.executable.explain()
        uploaded = (list(bound.inputs)[i] for i, _ in bound.uploads)
        lines += (
            f"faster: {name} is uploaded at every call; use asarray once" for name in uploaded
        )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan for {self._result} on {self._bound.device}: {self.engine}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan cannot be copied; plan again in each process")

    def __call__(
        self, *arrays: Any, out: Any = None, stream: Any = None, workspace: Any = None, **named: Any
    ) -> Any:
        """Run on operands like those it was planned for; others are a `ValueError`.

        Nothing is allocated or searched for, given a `workspace` of `workspace_bytes` that is
        aligned to 256 bytes, and an `out` that lies in memory as planned.
        """
        if named or len(arrays) != self._arity:
            arrays = bind_arrays(list(self._bound.inputs), self._arity < 0, arrays, named)
        stream = self._stream if stream is None else stream
        return dispatch(self._schema, arrays, (), self._scalars, out, stream, self, workspace)

    def launch(self, *pointers: int) -> None:
        """Queue it on bare addresses, for a framework that owns the memory and orders its streams.

        They are those of the operands, of the results, and of the workspace if `workspace_bytes` is
        not 0. Each must lie, and be aligned, as planned, and a result must overlap no operand. That
        is not checked, and nothing waits or is kept alive. The work goes to the plan's stream.
        """
        self._bare.launch(pointers)

    @functools.cached_property
    def _bare(self) -> BareLauncher:
        if self._temporary_bytes:
            raise ValueError("launch takes no out that overlaps an operand; call the plan instead")
        return BareLauncher(self._bound, self._scalars, self._stream, self._allocator)

    def _new_variant(self, key: Key) -> BoundCall:
        """Return the call for these operands: another `out`, alignment or place may be allowed."""
        bound, given = self._bound, KeyParts.of(key)
        if given.home not in (None, bound.device):  # which `out` has brought
            raise ValueError(f"out is on {given.home}, but the plan is for {bound.device}")
        inputs = iter(planned_inputs(bound.inputs, given.specs, bound.device))
        specs = tuple(spec and next(inputs) for spec in bound.parts.specs)
        wanted = bound.parts._replace(out_specs=given.out_specs, home=given.home, specs=specs)
        variant = bound if wanted == bound.parts else _bound_for(wanted.key(), bound)
        return self._variants.add(key, variant)

    def _borrow(
        self, workspace: Any, inputs: Sequence[View], outputs: Sequence[View]
    ) -> Workspace | None:
        if not (nbytes := self.workspace_bytes):
            return None
        device, operands = self._bound.device, [*inputs, *outputs]
        return borrow_workspace(workspace, nbytes, self._temporary_bytes, device, operands)
