"""Work that is captured for later, instead of run."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

from dnnbind._core import ordering
from dnnbind._core.buffer import Buffer
from dnnbind._core.options import Allocator, current_options
from dnnbind._core.problems.base import Scalars
from dnnbind._core.spec import Spec
from dnnbind._core.stream import DeviceStream
from dnnbind._core.view import View
from dnnbind.errors import NotSupportedError

Buffers = Sequence[Buffer]


class Capture(abc.ABC):
    """A capture in progress. It waits for no work outside it: whoever launches the graph does."""

    @abc.abstractmethod
    def allocate(self, spec: Spec, stream: DeviceStream, allocator: Allocator | None) -> View:
        """Return memory that lasts as long as the graph can be launched."""

    @abc.abstractmethod
    def add(
        self, stream: DeviceStream, reads: Buffers, writes: Buffers, work: Callable[[], None]
    ) -> None:
        """Capture ``work()``, and keep alive both the function and the buffers."""

    def launch(
        self,
        stream: DeviceStream,
        executable: Any,
        reads: Sequence[View],
        writes: Sequence[View],
        scalars: Scalars,
    ) -> None:
        """Capture an executable's run on these views, of which the last may be its workspace."""
        pointers = tuple(view.ptr for view in (*reads, *writes))
        buffers = ([view.buffer.owning() for view in views] for views in (reads, writes))
        work = functools.partial(executable.run, pointers, stream.handle, scalars)
        self.add(stream, next(buffers), next(buffers), work)

    def share(self, buffer: Buffer, stream: DeviceStream) -> None:
        """Let another library use `buffer` on `stream`, which is part of this capture."""
        self.add(stream, [], [buffer], lambda: None)
        ordering.share(buffer, stream, wait=False)


class Trace(Capture):
    """The capture of a function that `compile` traces. It takes problems, and prepares nothing."""

    @abc.abstractmethod
    def resident(self, view: View) -> View:
        """Return what stands for a view on the GPU: for a host array, each call's upload."""

    @abc.abstractmethod
    def check_later(self, number: View, check: Callable[[Any], None]) -> None:
        """Have each call read a number when its work is done, and give that to `check`."""


def not_capturable(what: str) -> NotSupportedError:
    """Return the error for something that a graph could not repeat."""
    if current_options().trace:
        return NotSupportedError(f"{what} cannot be compiled; do it outside the function")
    return NotSupportedError(f"{what} cannot be captured; do it before or after the capture")


def refuse_in_capture(what: str) -> None:
    """Raise if the caller is inside a function that `capture` or `compile` is recording."""
    if current_options().capturing:
        raise not_capturable(what)
