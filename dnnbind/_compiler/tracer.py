"""Running a function on tensors that have no memory, to learn the problems that it asks for.

Operations take their usual path as far as `launch`, which hands them to the `Tracer` as it would to
any capture. A traced temporary has an address that no real memory has, so views and the checks for
overlap work as ever. An argument keeps its real address, which tells what it overlaps.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

from dnnbind._backends.base import Backend, Unprepared
from dnnbind._compiler.externals import External
from dnnbind._compiler.source import calling_line
from dnnbind._compiler.values import Role, Value
from dnnbind._core.arguments import LEGACY_STREAM
from dnnbind._core.buffer import Buffer, Streams
from dnnbind._core.capture import Buffers, Trace, not_capturable
from dnnbind._core.options import Allocator, current_options
from dnnbind._core.problems.base import Scalars
from dnnbind._core.spec import BLOCK_ALIGNMENT, Spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind._runtime import transfer
from dnnbind.errors import NotSupportedError

_FIRST_ADDRESS = 1 << 64


class Use(NamedTuple):
    """An operand: where it lies, how many bytes past that one's `ptr`, and the array's own spec."""

    memory: Value | External
    offset: int
    spec: Spec


class Call(NamedTuple):
    """A launch that the function has asked for."""

    work: Unprepared
    uses: list[Use]
    scalars: Scalars
    line: str


class _TracedBuffer(Buffer):
    """Stands for an argument or a temporary."""

    def __init__(self, stream: _TraceStream, memory: Value | External, ptr: int) -> None:
        super().__init__(stream)
        self.memory, self.ptr = memory, ptr

    def require_memory(self) -> NoReturn:
        if self.users[0].capture() is current_options().trace:
            raise not_capturable("taking a tensor's address or values")
        raise _strayed()

    def set_streams(self, users: Streams, shared: Streams) -> NoReturn:
        raise _strayed()


def _strayed() -> NotSupportedError:
    return NotSupportedError(
        "this tensor was made while compile traced a function, and has no values outside that "
        "trace; return it from the function, or keep state in place, with out= or t[...] ="
    )


class _TraceStream(DeviceStream):
    """Takes all of the function's work."""

    handle = LEGACY_STREAM
    capturable = True

    def __init__(self, tracer: Tracer, on_gpu: bool) -> None:
        self.tracer: Tracer | None = tracer
        self.on_gpu = on_gpu
        self.free_lists = {}

    @property
    def handle_is_valid(self) -> bool:
        return True

    def capture(self) -> Tracer:
        if self.tracer is None:
            raise _strayed()
        return self.tracer

    def wait(self, other: DeviceStream) -> None:
        """A program runs on one stream, in the order of the function's calls."""

    def synchronize(self) -> NoReturn:
        raise _strayed()

    def keep_alive(self, buffers: list[Buffer]) -> None:
        pass

    def all_streams(self) -> DeviceStream:
        return self


class Tracer(Trace):
    """Collects the `calls` of one run of a function, and the `externals` that those use."""

    def __init__(self, backend: Backend) -> None:
        self.device = backend.device
        self.stream = _TraceStream(self, backend.default_stream.on_gpu)
        self.calls: list[Call] = []
        #: The arrays that a call allocates: those that it returns, and those of `checks`.
        self.results: list[Use] = []
        #: By position in `results`.
        self.checks: dict[int, Callable[[Any], None]] = {}
        self._externals: dict[Hashable, External] = {}
        self._buffers: list[weakref.ref[Buffer]] = []
        self._next_address = _FIRST_ADDRESS
        self._arguments = itertools.count()

    @property
    def externals(self) -> list[External]:
        return [each for each in self._externals.values() if each.is_read or each.is_written]

    def argument(self, view: View) -> View:
        """Return what stands for the call's next array."""
        if view.spec.on_gpu == self.stream.on_gpu:
            traced = view.seen_as(view.spec.on(self.device))
        else:
            traced = self._unbacked(view.spec.packed(self.device))
        position = next(self._arguments)
        external = self._externals[position] = External.of(position, view, traced)
        traced.buffer = self._buffer(external, traced.ptr)
        traced.buffer.readonly = view.buffer.readonly
        return traced

    def result(self, view: View) -> int:
        """Have each call copy a view to a new array. Returns its position in `results`."""
        if view.spec.on_gpu and view.spec.device != self.device:
            raise not_capturable(f"returning an array on {view.spec.device}, from {self.device},")
        copy = self.allocate(view.spec.packed(self.device), self.stream, None)
        transfer.copy(copy, view, self.stream)
        self.results.append(use := self._use(copy))
        assert isinstance(use.memory, Value)
        use.memory.role = Role.RESULT
        return len(self.results) - 1

    def finish(self) -> None:
        """End the trace. Any of its tensors that are still held raise an error from now on."""
        self.stream.tracer = None

    def has_leaked(self) -> bool:
        """Tell whether the function has kept one of the trace's tensors."""
        if any(buffer() for buffer in self._buffers):
            gc.collect()
        return any(buffer() for buffer in self._buffers)

    # ---- What the launch path calls

    def allocate(self, spec: Spec, stream: DeviceStream, allocator: Allocator | None) -> View:
        view = self._unbacked(spec)
        view.buffer = self._buffer(Value(spec.nbytes), view.ptr)
        return view

    def launch(
        self,
        stream: DeviceStream,
        executable: Any,
        reads: Sequence[View],
        writes: Sequence[View],
        scalars: Scalars,
    ) -> None:
        if not isinstance(executable, Unprepared):
            raise not_capturable("replaying a Graph, or work of another thread,")
        if not any(view.spec.size for view in writes):
            return
        uses, accumulates = list(map(self._use, reads)), executable.problem.accumulates
        for use in uses:
            if isinstance(use.memory, External):
                use.memory.is_read = True
        for view in writes:
            use = self._use(view)
            if isinstance(use.memory, External):
                use.memory.is_written = True
            elif view.spec.nbytes == use.memory.nbytes and view.spec.is_dense and not accumulates:
                use = self._renamed(view, use)
            uses.append(use)
        self.calls.append(Call(executable, uses, scalars, calling_line()))

    def add(
        self, stream: DeviceStream, reads: Buffers, writes: Buffers, work: Callable[[], None]
    ) -> NoReturn:
        raise not_capturable("handing a tensor to another library")

    def resident(self, view: View) -> View:
        if view.spec.on_gpu or not self.stream.on_gpu:
            return view if view.spec.device else view.seen_as(view.spec.on(self.device))
        view.buffer.require_memory()
        traced = self._unbacked(view.spec.packed(self.device))
        if (key := (view.ptr, view.spec)) not in self._externals:
            self._externals[key] = External.of(None, view, traced)
        traced.ptr = self._externals[key].ptr
        traced.buffer = self._buffer(self._externals[key], traced.ptr)
        return traced

    def check_later(self, number: View, check: Callable[[Any], None]) -> None:
        self.checks[self.result(number)] = check

    def _unbacked(self, spec: Spec) -> View:
        ptr = self._next_address
        self._next_address += (spec.nbytes // BLOCK_ALIGNMENT + 2) * BLOCK_ALIGNMENT
        return View(Buffer(self.stream), ptr, spec)

    def _buffer(self, memory: Value | External, ptr: int) -> Buffer:
        self._buffers.append(weakref.ref(buffer := _TracedBuffer(self.stream, memory, ptr)))
        return buffer

    def _use(self, view: View) -> Use:
        buffer = view.buffer
        if isinstance(buffer, _TracedBuffer) and buffer.users[0] is not self.stream:
            raise _strayed()
        if not view.spec.size:
            return Use(Value(0), 0, view.spec)
        if isinstance(buffer, _TracedBuffer):
            return Use(buffer.memory, view.ptr - buffer.ptr, view.spec)
        if (key := (view.ptr, view.spec)) not in self._externals:
            self._externals[key] = External.of(None, view, view)
        return Use(self._externals[key], 0, view.spec)

    def _renamed(self, view: View, use: Use) -> Use:
        """Give a temporary that is overwritten whole a new value, which all its views then see."""
        if isinstance(view.buffer, _TracedBuffer) and view.spec.size:
            view.buffer.memory = Value(view.spec.nbytes)
            return use._replace(memory=view.buffer.memory)
        return use
