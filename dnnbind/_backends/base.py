"""The whole interface between the device-independent layers and a device.

A back end gets frozen problems and addresses. It never sees a `Tensor`, validates an argument,
allocates a result, reads an option, or orders one stream against another unasked.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple

from dnnbind._core.buffer import Buffer
from dnnbind._core.capture import not_capturable
from dnnbind._core.device import Device
from dnnbind._core.dtypes import UINT8
from dnnbind._core.options import Allocator, Policy
from dnnbind._core.problems.base import Problem, Scalars
from dnnbind._core.spec import Spec, packed_spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View

#: Takes addresses, a stream's handle and scalars, and queues work. Any thread may call it.
Run = Callable[[tuple[int, ...], int, Scalars], None]

_USUAL_HOST_BYTES = 4 << 10


class MemoryInfo(NamedTuple):
    """Bytes of dnnbind's own on one device."""

    #: Held by live tensors.
    used: int
    #: Taken from the system, for those tensors and for reuse.
    reserved: int


class Executable:
    """One way to compute one problem, with everything bound but addresses, stream and scalars.

    Args:
        run: Gets the addresses of the problem's operands, then that of the workspace if it has one.
            A result overlaps no input, unless the problem works in place and the two coincide.
        engine: What does the work.
        results: The specs of the results.
        workspace_bytes: The scratch memory that it needs.
        excess_bytes: The part of that which no candidate could do without, if it breaks the limit.
        launches: How many kernel launches and library calls a run makes.
        library_bytes: An estimate of the host memory that NVIDIA's libraries hold for it.
        explain: Returns lines on what runs, what was refused and why, and what would be faster.
    """

    def __init__(
        self,
        run: Run,
        engine: str,
        results: tuple[Spec, ...],
        *,
        workspace_bytes: int = 0,
        excess_bytes: int = 0,
        launches: int = 1,
        library_bytes: int = 0,
        explain: Callable[[], list[str]] = list,
    ) -> None:
        self.run = run
        self.engine = engine
        self.results = results
        self.workspace_bytes = workspace_bytes
        self.workspace: Spec | None = None
        if workspace_bytes:
            self.workspace = packed_spec((workspace_bytes,), UINT8, results[0].device)
        self.excess_bytes = excess_bytes
        self.launches = launches
        self.host_bytes = _USUAL_HOST_BYTES + library_bytes
        self.explain = explain


class Unprepared(Executable):
    """Stands for an executable in a trace, which needs only the operation's name and problem."""

    def __init__(self, name: str, problem: Problem, policy: Policy) -> None:
        super().__init__(self._refuse, "none", problem.results)
        self.name, self.problem, self.policy = name, problem, policy

    def _refuse(self, pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
        raise not_capturable(f"{self.name}, on another device than the function's,")


class CapturedGraph(NamedTuple):
    """A finished capture. Its `run` needs no addresses, and keeps alive all that the work uses."""

    run: Run
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]


class DeviceEvent(abc.ABC):
    """A point in a stream's work."""

    @abc.abstractmethod
    def record(self, stream: DeviceStream) -> None:
        """Move the point to the end of the work queued on `stream`."""

    @abc.abstractmethod
    def make_wait(self, stream: DeviceStream) -> None:
        """Make later work on `stream` wait for this point."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Block until the point is reached."""

    @abc.abstractmethod
    def elapsed_ms(self, end: Any) -> float:
        """Wait for this event and for `end`, and return the time between them."""


class Backend(abc.ABC):
    """One device."""

    device: Device
    default_stream: DeviceStream
    #: Other libraries' graphs that hold work of ours.
    foreign_graphs: Sized = ()

    @abc.abstractmethod
    def new_stream(self) -> DeviceStream:
        """Make a stream."""

    @abc.abstractmethod
    def adopt_stream(self, handle: int, owner: Any) -> DeviceStream:
        """Return another library's stream. `owner`, if there is one, keeps that alive."""

    @abc.abstractmethod
    def new_event(self) -> DeviceEvent:
        """Make an event."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Block until all of the device's work is done."""

    @abc.abstractmethod
    def capture(self, record: Callable[[DeviceStream], object]) -> CapturedGraph:
        """Call `record` with a new stream, and capture the work that it sends there."""

    def graph_of(self, record: Callable[[int], None]) -> Run | None:
        """Return one launch for all that `record` queues on a stream's handle, if that can be had.

        Nothing is allocated, ordered or kept alive for it. Its `Run` takes no addresses.
        """
        return None

    def redirect(self, stream: DeviceStream, current: DeviceStream | None) -> DeviceStream:
        """Return where work for `stream` must go, so that another library's capture gets it.

        `current` is the stream of a framework whose arrays the work uses.
        """
        return stream

    @abc.abstractmethod
    def allocate(self, spec: Spec, stream: DeviceStream, allocator: Allocator | None) -> View:
        """Return uninitialised memory for a dense spec, valid from here on in `stream`.

        It is asked only if the stream has no free block, and is not being captured.
        """

    def allow_peer_access(self) -> None:  # noqa: B027 - only a GPU has peers
        """Let other GPUs use what `allocate` returns, where the hardware allows it."""

    @abc.abstractmethod
    def memory_info(self) -> MemoryInfo:
        """Count the memory that `allocate` has taken."""

    @abc.abstractmethod
    def release_memory(self) -> None:
        """Hand unused memory back to the system."""

    @abc.abstractmethod
    def prepare(self, problem: Problem, policy: Policy, allocator: Allocator | None) -> Executable:
        """Choose and build an executable, or raise `NotSupportedError`. Only tuning allocates."""

    def prepare_all(
        self,
        problems: Sequence[tuple[Problem, Policy]],
        allocator: Allocator | None,
        advance: Callable[[], None],
    ) -> list[Executable]:
        """Like `prepare` for each, in parallel where that helps. `advance` is called after each."""
        executables = []
        for problem, policy in problems:
            executables.append(self.prepare(problem, policy, allocator))
            advance()
        return executables
