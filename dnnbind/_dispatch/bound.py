"""What planning binds for one key of the plan cache, and the launches that need staging."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dnnbind._backends import backend_for
from dnnbind._backends.base import Executable, Unprepared
from dnnbind._core.options import Allocator, current_options
from dnnbind._core.problems.base import Scalars
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._dispatch import out as outs
from dnnbind._dispatch.cache import Key, KeyParts
from dnnbind._dispatch.operands import place
from dnnbind._dispatch.workspace import Workspace
from dnnbind._runtime import transfer
from dnnbind._runtime.launch import allocate, launch
from dnnbind._runtime.streams import Stream
from dnnbind._tensor.tensor import Tensor


class BoundCall:
    """An executable, with all that a call would otherwise work out about its operands.

    Args:
        key: What it is for.
        relative: Its executable is shared, if it has the same problem.
        lookup: Returns the cached call of another key, given this one as the relative.
        traced: Whether it is for a trace, and so gets no executable that can run.
    """

    def __init__(
        self,
        key: Key,
        relative: BoundCall | None,
        lookup: Callable[[Key, BoundCall], BoundCall],
        traced: bool = False,
    ) -> None:
        self.parts, self._lookup = KeyParts.of(key), lookup
        operation, arguments, policy, out_specs, home, specs = self.parts
        self._operation, rules = operation, operation.rules(len(specs))
        self.inputs = {name: spec for name, spec in zip(rules, specs, strict=True) if spec}
        self.device, placed = place(self.inputs, home)
        self.backend = backend_for(self.device)
        operation.check_results("out", out_specs)
        problem = operation.infer(list(map(placed.get, rules)), arguments)
        self.problem = problem = outs.writing_to(operation, problem, out_specs)
        self.results, self.returns = problem.results, problem.returns
        if traced:
            self.executable: Executable = Unprepared(operation.name, problem, policy)
        elif relative and relative.problem == problem:
            self.executable = relative.executable
        else:
            self.executable = self.backend.prepare(problem, policy, current_options().allocator)

        given = list(self.inputs.values())
        #: The position of the first input on a GPU, whose stream the call follows.
        self.resident = next((i for i, spec in enumerate(given) if spec.on_gpu), None)
        self.uploads = [
            (i, placed[name])
            for i, (name, spec) in enumerate(self.inputs.items())
            if not spec.on_gpu and placed[name].on_gpu
        ]
        self._downloads = any(spec.on_gpu != self.results[0].on_gpu for spec in out_specs)
        #: Whether an input or an output is on the host, and the work on a GPU.
        self.is_staged = bool(self.uploads or self._downloads)
        self._hazards = outs.hazards(given, out_specs, problem.works_in_place)
        #: Whether `launch` is all that it takes, provided that `out` overlaps no input.
        self.is_plain = len(self.returns) == 1 and not (
            self.uploads
            or operation.check
            or operation.finish
            or (problem.accumulates and not out_specs)
        )

    def needs_temporaries(self, inputs: Sequence[View], outputs: Sequence[View]) -> bool:
        """Tell whether an output is on the host, or overlaps an input other than in place."""
        for written, read, low, high, may_coincide in self._hazards:
            distance = outputs[written].ptr - inputs[read].ptr
            if low < distance < high and (distance or not may_coincide):
                return True
        return self._downloads

    def without_out(self) -> BoundCall:
        """Return the call on the same inputs that writes new results."""
        return self._lookup(self._key_without_out, self)

    @functools.cached_property
    def _key_without_out(self) -> Key:
        return self.parts._replace(out_specs=()).key()

    def launch_staged(
        self,
        stream: DeviceStream,
        inputs: Sequence[View],
        outputs: Sequence[View] | None,
        scalars: Scalars,
        allocator: Allocator | None,
        lent: Workspace | None,
    ) -> Sequence[View]:
        """Like `launch`, with the schema's check, uploads, and temporaries for the outputs."""
        backend, operation, workspace = self.backend, self._operation, lent and lent.view
        if operation.check:
            operation.check(self.problem, _owning(inputs), Stream._of(backend, stream))
        if outputs is None and self.problem.accumulates:
            raise ValueError(outs.missing_out(operation, scalars))
        resident = list(inputs)
        for i, spec in self.uploads:
            resident[i] = allocate(backend, spec, stream, stream.capture(), allocator)
            transfer.copy(resident[i], inputs[i], stream)
        if outputs is None or not self.needs_temporaries(inputs, outputs):
            return launch(
                backend, self.executable, stream, resident, outputs, scalars, allocator, workspace
            )
        executable = self.without_out().executable
        if lent and lent.temporary and len(outputs) == 1:
            results = [lent.temporary.seen_as(executable.results[0])]
        else:
            capture = stream.capture()
            results = [allocate(backend, s, stream, capture, allocator) for s in executable.results]
        if self.problem.accumulates:
            transfer.copy(results[0], outputs[0], stream)
        launch(backend, executable, stream, resident, results, scalars, allocator, workspace)
        for output, result in zip(outputs, results, strict=True):
            transfer.copy(output, result, stream)
        return outputs

    def finish(self, inputs: Sequence[View], results: Sequence[View]) -> Any:
        """Return the value of a call without `out`."""
        if self._operation.finish:
            return self._operation.finish(self.problem, _owning(inputs), results)
        tensors = map(Tensor, results)
        if len(self.returns) == 1:
            return next(tensors)
        return tuple([next(tensors) if is_there else None for is_there in self.returns])


def _owning(views: Sequence[View]) -> list[View]:
    return [view.owning() for view in views]
