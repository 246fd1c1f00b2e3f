"""Work that is captured for later, instead of run."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence

from dnnbind._core import ordering
from dnnbind._core.buffer import Buffer
from dnnbind._core.options import Allocator, current_options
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

    def share(self, buffer: Buffer, stream: DeviceStream) -> None:
        """Let another library use `buffer` on `stream`, which is part of this capture."""
        self.add(stream, [], [buffer], lambda: None)
        ordering.share(buffer, stream, wait=False)


def not_capturable(what: str) -> NotSupportedError:
    """Return the error for something that a graph could not repeat."""
    return NotSupportedError(f"{what} cannot be captured; do it before or after the capture")


def refuse_in_capture(what: str) -> None:
    """Raise if the caller is inside a function that `capture` is recording."""
    if current_options().capturing:
        raise not_capturable(what)
