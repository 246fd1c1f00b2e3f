"""The whole interface between the device-independent layers and a device.

A back end gets views and frozen problems. It never sees a `Tensor`, validates an argument,
allocates a result, reads an option, or orders one stream against another unasked.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple

from dnnbind._core.buffer import Queue
from dnnbind._core.capture import Replay
from dnnbind._core.device import Device
from dnnbind._core.dtypes import Array
from dnnbind._core.options import Allocator, Policy
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec
from dnnbind._core.view import View

Scalars = tuple[float, ...]


class MemoryInfo(NamedTuple):
    """Bytes of dnnbind's own on one device."""

    #: Held by live tensors.
    used: int
    #: Taken from the system, for those tensors and for reuse.
    reserved: int


class Route(abc.ABC):
    """One way of solving one problem, ready to run from any thread."""

    engine: str
    workspace_bytes: int = 0
    #: The part of the workspace that no route could do without, if it takes that past the limit.
    excess_bytes: int = 0

    @abc.abstractmethod
    def run(self, views: Sequence[View], queue: Queue, workspace: int, scalars: Scalars) -> None:
        """Queue the work on the problem's inputs and results.

        A result overlaps no input, unless the problem works in place and it coincides with one.
        """

    def record(self, views: Sequence[View], queue: Queue, workspace: int, scalars: Scalars) -> None:
        """Like `run`, on a queue that is being captured."""
        self.run(views, queue, workspace, scalars)

    def explain(self) -> list[str]:
        """Return lines that say what runs, what was refused and why, and what would be faster."""
        return []


class Marker(abc.ABC):
    """A point in a queue's work."""

    @abc.abstractmethod
    def record(self, queue: Queue) -> None:
        """Move the point to the end of what `queue` holds."""

    @abc.abstractmethod
    def hold_back(self, queue: Queue) -> None:
        """Make later work on `queue` wait for this point."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Block until the point is reached."""

    @abc.abstractmethod
    def elapsed_ms(self, end: Any) -> float:
        """Wait for this marker and for `end`, and return the time between them."""


class Backend(abc.ABC):
    """One device."""

    device: Device
    default_queue: Queue
    #: Other people's graphs that hold work of ours.
    foreign_graphs: Sized = ()

    @abc.abstractmethod
    def new_queue(self) -> Queue:
        """Make a stream."""

    @abc.abstractmethod
    def adopt_queue(self, handle: int, owner: Any) -> Queue:
        """Return the queue of a foreign stream. `owner`, if there is one, keeps that alive."""

    @abc.abstractmethod
    def new_marker(self) -> Marker:
        """Make an event."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Block until all of the device's work is done."""

    @abc.abstractmethod
    def capture(self, record: Callable[[Queue], object]) -> Replay:
        """Call `record` with a new queue, and capture the work that it sends there."""

    def divert(self, queue: Queue, current: Queue | None) -> Queue:
        """Return where work for `queue` must go, so that someone else's capture does not miss it.

        `current` is the stream of a framework whose arrays the work uses.
        """
        return queue

    @abc.abstractmethod
    def allocate(self, spec: Spec, queue: Queue, allocator: Allocator | None) -> View:
        """Return uninitialised memory for a dense spec, valid from here on in `queue`.

        A queue that is being captured gets its memory from its recording instead.
        """

    @abc.abstractmethod
    def memory_info(self) -> MemoryInfo:
        """Count the memory that `allocate` has taken."""

    @abc.abstractmethod
    def release_memory(self) -> None:
        """Hand unused memory back to the system."""

    @abc.abstractmethod
    def copy(self, dst: View, src: View, queue: Queue) -> None:
        """Copy between disjoint views of one shape on this device, converting as `convert` does."""

    @abc.abstractmethod
    def fill(self, dst: View, value: Array, queue: Queue) -> None:
        """Set every element to `value`, a 0-d array of the same dtype."""

    @abc.abstractmethod
    def transfer(self, dst: View, src: View, queue: Queue) -> None:
        """Copy the bytes of a dense view between this device and the host, and wait."""

    @abc.abstractmethod
    def prepare(self, problem: Problem, policy: Policy, allocator: Allocator | None) -> Route:
        """Choose and build a route, or raise `NotSupportedError`. Only tuning allocates."""
