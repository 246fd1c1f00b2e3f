"""The dispatcher: from a call's arrays to its cached plan, and from there to `launch`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec

from dnnbind._backends import backend_for
from dnnbind._backends.base import Executable
from dnnbind._core.arguments import Shape
from dnnbind._core.bounded_cache import BoundedCache
from dnnbind._core.device import Device
from dnnbind._core.options import Allocator, Options, current_options, peek_options
from dnnbind._core.problems.base import Scalars
from dnnbind._core.spec import Spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._dispatch import out as outs
from dnnbind._dispatch.cache import Key, plan_cache
from dnnbind._dispatch.operands import Gathered, bind_arrays, gather_any, place, planned_inputs
from dnnbind._dispatch.schema import Call, Operation
from dnnbind._dispatch.workspace import Workspace, borrow_workspace, room_for_temporary
from dnnbind._runtime import transfer
from dnnbind._runtime.launch import allocate, as_device_stream, choose_stream, launch
from dnnbind._runtime.streams import Stream
from dnnbind._tensor.frameworks import GPU_IMPORTERS
from dnnbind._tensor.pytorch import note_write
from dnnbind._tensor.tensor import Tensor
from dnnbind.bindings._owner import release_dropped

_P = ParamSpec("_P")
_MAX_VARIANTS = 32

#: Each operation's public function, and the body that returns its `Call`.
BINDERS: dict[Callable[..., Any], Callable[..., Call]] = {}


def dispatched(bind: Callable[_P, Call]) -> Callable[_P, Any]:
    """Make an operation's public function, which runs the `Call` that its body returns."""

    @functools.wraps(bind)
    def dispatch(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        operation, arrays, arguments, scalars, out, stream = bind(*args, **kwargs)
        options = peek_options()
        if options.defaults.replaced:
            options = current_options()
        gathered = gather(operation, arrays, out, None)
        key, plans = (operation, arguments, options.policy, gathered[0]), plan_cache()
        if plan := plans.get(key):
            plans.hits += 1
        else:
            plan = plan_for(key)
        return plan._run(gathered, out, stream, options, scalars, options.allocator, None)

    bind.__annotations__["return"] = "Any"  # which is what help() is to show
    BINDERS[dispatch] = bind
    return dispatch


def gather(operation: Operation, arrays: Sequence[Any], out: Any, home: Device | None) -> Gathered:
    """View a call's arrays. Any but `Tensor`s and frameworks' GPU arrays need `gather_any`."""
    views: list[View] = []
    specs: list[Spec | None] = []
    current = None
    for array in arrays if out is None else (*arrays, out):
        if type(array) is Tensor:
            view = array._view
        elif array is None:
            specs.append(None)
            continue
        elif view := (importer := GPU_IMPORTERS.get(type(array))) and importer(array):
            current = current or view.buffer.users[0]
        if view is None:
            return gather_any(operation, arrays, out, home)
        views.append(view)
        specs.append(view.spec)
    if out is None:
        return (tuple(specs), (), None), views, current, ()
    if views[-1].buffer.readonly or views[-1].spec.overlaps_itself:
        return gather_any(operation, arrays, out, home)
    del specs[-1]
    return (tuple(specs), (views[-1].spec,), None), views, current, ()


def plan_for(key: Key, relative: Plan | None = None) -> Plan:
    """Return the cached plan, or a new one, which may share the executable of a `relative`."""
    plans: BoundedCache[Plan] = plan_cache()
    if plan := plans.get(key):
        plans.hits += 1
        return plan
    plan = plans.add(key, Plan(key, relative))
    release_dropped()  # what was evicted, and the candidates that lost
    return plan


def plan_call(call: Call) -> Plan:
    """Return the plan of a call, with its scalars and the stream and allocator frozen into it."""
    operation, arrays, arguments, scalars, out, stream = call
    options = current_options()
    signature, views, _, _ = gather_any(operation, arrays, out, None, planning=True)
    plan = plan_for((operation, arguments, options.policy, signature))
    frozen = {
        "_scalars": scalars,
        "_stream": options.stream if stream is None else stream,
        "_allocator": options.allocator,
    }
    if frozen["_stream"] is not None:
        as_device_stream(plan._backend, frozen["_stream"])  # raises if it is another device's
    if out is not None:
        outs.check_form(len(plan._results), out)
        # A `TensorSpec` has no address, and so overlaps nothing.
        if views[-1].ptr and plan._result.on_gpu and plan._needs_temporaries(views):
            plan = plan._allocating()
            frozen["_temporary_bytes"] = room_for_temporary(plan._executable, options.policy)
    return plan if all(getattr(plan, n) is v for n, v in frozen.items()) else plan._with(frozen)


class Plan:
    """An operation prepared for operands of certain shapes, strides and dtypes. Made by `plan`.

    It is safe to call from any thread and on any stream.
    """

    def __init__(self, key: Key, relative: Plan | None = None) -> None:
        operation, arguments, policy, (specs, out_specs, home) = self._key = key
        rules = operation.rules(len(specs))
        self._inputs = {name: spec for name, spec in zip(rules, specs, strict=True) if spec}
        self._device, placed = place(self._inputs, home)
        self._backend = backend_for(self._device)
        problem = operation.infer([placed.get(name) for name in rules], arguments)
        self._problem = problem = outs.writing_to(operation, problem, out_specs)
        self._results = problem.results
        if relative and relative._problem == problem:
            self._executable: Executable = relative._executable
        else:
            self._executable = self._backend.prepare(problem, policy, current_options().allocator)

        # All that `_run` would otherwise work out at each call.
        given = [*self._inputs.values(), *out_specs]
        self._resident = next((i for i, spec in enumerate(given) if spec.on_gpu), None)
        self._uploads = [
            (i, placed[name])
            for i, (name, spec) in enumerate(self._inputs.items())
            if placed[name].on_gpu and not spec.on_gpu
        ]
        self._downloads = any(spec.on_gpu != self._result.on_gpu for spec in out_specs)
        self._hazards = outs.hazards(given, len(self._inputs), problem.works_in_place)
        self._accumulates = problem.accumulates
        self._check = operation.check
        self._finish = operation.finish or (_as_tensors if len(self._results) > 1 else None)

        # Likewise for `__call__`, which takes only the operands that are there.
        present = {name: rules[name] for name in self._inputs}
        self._schema = dataclasses.replace(operation, operands=present, variadic=False)
        self._arity = -1 if operation.variadic else len(present)
        self._signature = tuple(self._inputs.values()), out_specs, home
        self._variants: BoundedCache[Plan] = BoundedCache(_MAX_VARIANTS)

        # What `plan` freezes into a copy.
        self._scalars: Scalars = ()
        self._stream: Any = None
        self._allocator: Allocator | None = None
        self._temporary_bytes = 0

    @property
    def engine(self) -> str:
        """What runs it. Starts with ``"cudnn"``, ``"cublas"``, ``"direct"`` or ``"host"``."""
        return self._executable.engine

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call needs."""
        executable = self._executable
        return executable.workspace_bytes - executable.excess_bytes + self._temporary_bytes

    @property
    def out_shape(self) -> Shape:
        """The result's shape; the first one's, if there are several."""
        return self._result.shape

    @property
    def _result(self) -> Spec:
        return self._results[0] if self._results else next(iter(self._inputs.values()))

    def explain(self) -> str:
        """Say what runs, which candidates were refused and why, and what would be faster."""
        scalars = zip(self._schema.scalars, self._scalars, strict=False)
        lines = [f"{name}: {value}" for name, value in (*self._inputs.items(), *scalars)]
        lines += [f"result: {result} on {self._device}" for result in self._results]
        lines += [f"engine: {self.engine}", f"workspace: {self.workspace_bytes:,} bytes"]
        lines += self._executable.explain()
        uploaded = (list(self._inputs)[i] for i, _ in self._uploads)
        lines += (
            f"faster: {name} is uploaded at every call; use asarray once" for name in uploaded
        )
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
        options = peek_options()
        if options.defaults.replaced:
            options = current_options()
        if named or len(arrays) != self._arity:
            arrays = bind_arrays(list(self._inputs), self._arity < 0, arrays, named)
        gathered = gather(self._schema, arrays, out, self._device)
        signature, plan, lent = gathered[0], self, None
        if signature != self._signature:
            plan = self._variants.get(signature) or self._variants.add(
                signature, self._variant(*signature)
            )
        if workspace is not None and (nbytes := self.workspace_bytes):
            lent = borrow_workspace(
                workspace, nbytes, self._temporary_bytes, self._device, gathered[1]
            )
        stream = self._stream if stream is None else stream
        allocator = options.allocator if self._allocator is None else self._allocator
        return plan._run(gathered, out, stream, options, self._scalars, allocator, lent)

    def _run(
        self,
        gathered: Gathered,
        out: Any,
        named: Any,
        options: Options,
        scalars: Scalars,
        allocator: Allocator | None,
        lent: Workspace | None,
    ) -> Any:
        _, views, current, copies = gathered
        if not self._results:
            return self._finish and self._finish(self._problem, views, ())
        implied = current
        if current is None and self._resident is not None:
            implied = views[self._resident].buffer.users[0]
        backend = self._backend
        stream = choose_stream(backend, named, implied, options, current is not None)
        if self._check:
            self._check(self._problem, views, Stream._of(backend, stream))
        if out is None:
            if self._accumulates:
                raise ValueError(outs.missing_out(self._schema, scalars))
            if self._uploads:
                views = self._uploaded(views, stream, allocator)
            workspace = lent and lent.view
            results = launch(
                backend, self._executable, stream, views, None, scalars, allocator, workspace
            )
            if self._finish:
                return self._finish(self._problem, views, results)
            tensor = object.__new__(Tensor)
            tensor._view = results[0]
            return tensor
        inputs, outputs = views[: len(self._inputs)], views[len(self._inputs) :]
        if type(out) is not Tensor and isinstance(out, tuple):
            outs.check_form(len(self._results), out)
            outs.check_apart(outputs + [copied.raw for copied in copies if copied.raw])
        if self._uploads:
            inputs = self._uploaded(inputs, stream, allocator)
        if self._needs_temporaries(views):
            self._allocating()._run_and_copy(inputs, outputs, stream, scalars, allocator, lent)
        else:
            workspace = lent and lent.view
            launch(
                backend, self._executable, stream, inputs, outputs, scalars, allocator, workspace
            )
        if type(out) is not Tensor:
            for copied in copies:
                copied.write_back(stream)
            note_write(out)
        return out

    def _uploaded(
        self, inputs: list[View], stream: DeviceStream, allocator: Allocator | None
    ) -> list[View]:
        resident = inputs.copy()
        for i, spec in self._uploads:
            resident[i] = allocate(self._backend, spec, stream, stream.capture(), allocator)
            transfer.copy(resident[i], inputs[i], stream)
        return resident

    def _needs_temporaries(self, views: list[View]) -> bool:
        """Tell whether an output is on the host, or overlaps an input other than in place."""
        for written, read, low, high, may_coincide in self._hazards:
            distance = views[written].ptr - views[read].ptr
            if low < distance < high and (distance or not may_coincide):
                return True
        return self._downloads

    def _run_and_copy(
        self,
        inputs: list[View],
        outputs: list[View],
        stream: DeviceStream,
        scalars: Scalars,
        allocator: Allocator | None,
        lent: Workspace | None,
    ) -> None:
        """Compute into temporaries, and copy those to `outputs`."""
        backend, workspace = self._backend, lent and lent.view
        if lent and lent.temporary and len(self._results) == 1:
            results = [lent.temporary.seen_as(self._result)]
        else:
            capture = stream.capture()
            results = [allocate(backend, s, stream, capture, allocator) for s in self._results]
        if self._accumulates:
            transfer.copy(results[0], outputs[0], stream)
        launch(backend, self._executable, stream, inputs, results, scalars, allocator, workspace)
        for output, result in zip(outputs, results, strict=True):
            transfer.copy(output, result, stream)

    def _allocating(self) -> Plan:
        """Return the plan for the same inputs that writes new results."""
        operation, arguments, policy, (specs, _, home) = self._key
        return plan_for((operation, arguments, policy, (specs, (), home)), self)

    def _variant(
        self, given: tuple[Spec | None, ...], out_specs: tuple[Spec, ...], home: Device | None
    ) -> Plan:
        """Return the plan for another `out`, or for inputs of another alignment or on the host."""
        operation, arguments, policy, (specs, _, _) = self._key
        if home not in (None, self._device):  # which `out` has brought
            raise ValueError(f"out is on {home}, but the plan is for {self._device}")
        inputs = iter(planned_inputs(self._inputs, given, self._device))
        signature = tuple(spec and next(inputs) for spec in specs), out_specs, home
        return plan_for((operation, arguments, policy, signature), self)

    def _with(self, frozen: dict[str, Any]) -> Plan:
        copy = object.__new__(Plan)
        for name, value in (vars(self) | frozen).items():
            setattr(copy, name, value)
        return copy


def _as_tensors(problem: Any, inputs: Sequence[View], results: Sequence[View]) -> Any:
    return tuple(map(Tensor, results))
