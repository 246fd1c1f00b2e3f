"""What the handles of cuDNN and cuBLAS have in common."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from dnnbind._core.arguments import integer, stream_handle
from dnnbind._core.options import current_options
from dnnbind.bindings._library import answer_slot, create_handle, pointer_argument
from dnnbind.bindings._owner import Owner, release_deferred
from dnnbind.bindings.cuda._capture import check_captured
from dnnbind.bindings.cuda._context import current_context
from dnnbind.bindings.cuda._driver import DeviceProperties, require_cuda, require_support

HELD, _WANTED = "held", "wanted"
# A change of threads takes tens of microseconds.
_TURN_SECONDS = 300e-6


class HandleCalls(NamedTuple):
    """One library's functions."""

    cuda_version: Callable[[], int]
    create: Callable[..., Any]
    destroy: Callable[..., Any]
    set_stream: Callable[..., Any]
    get_stream: Callable[..., Any]


class LibraryHandle(Owner):
    """A library's state on the GPU that was current when it was made."""

    _synchronizes = True
    _title: ClassVar[str]

    @staticmethod
    def _calls() -> HandleCalls:
        raise NotImplementedError

    @classmethod
    def _require_support(cls, properties: DeviceProperties) -> None:
        """Raise `DeviceUnavailableError` if a GPU is too old for the library."""
        require_support(properties, cls._title, cls._calls().cuda_version() // 1000)

    def __init__(self, stream: Any = None) -> None:
        self._context = current_context()
        calls = self._calls()
        self._require_support(self._context.properties)
        require_cuda(self._title, calls.cuda_version() // 1000)
        release_deferred()
        self._own(create_handle(calls.create), self._context.bound(calls.destroy))
        if stream is not None:
            self.set_stream(stream)

    @classmethod
    def borrow(cls, ptr: int) -> Self:
        """Wrap someone else's handle, made on the current GPU. Closing it destroys nothing."""
        handle = cls.__new__(cls)
        handle._own(integer("ptr", ptr, 1), None)
        handle._context = current_context()
        return handle

    def set_stream(self, stream: Any) -> None:
        """Send later work to `stream`, and keep that alive. ``None`` is the default stream."""
        self._context.call(self._calls().set_stream, self.ptr, stream_handle(stream))
        self._stream = stream

    def _launch(self, function: Callable[..., Any], *args: Any) -> None:
        """Call ``function(ptr, *args)``, which queues work on the handle's stream."""
        if current_options().capturing:
            stream = create_handle(self._calls().get_stream, self.ptr)
            check_captured(f"work of this {self._title} handle", stream)
        self._context.call(function, self.ptr, *args)


class SharedHandle:
    """The handle on which all threads run a GPU's work for one library.

    To use it: if it has a `claim`, take what `wait_for_turn` returns. Then, under its `lock`, set
    `claim` to `HELD`, launch, and clear a claim that is still `HELD`. A claim that an interrupt has
    left behind costs the next launch one wait.
    """

    def __init__(self, kind: type[LibraryHandle]) -> None:
        self._handle = kind()
        self.ptr = self._handle.ptr
        self.argument = pointer_argument(self.ptr)
        self.lock = threading.RLock()
        self.claim: str | None = None
        #: For `cuCtxGetCurrent`, under the lock.
        self.context_slot, self.context = answer_slot()
        #: Stands for the stream and whatever else is set on the handle; ``None`` if it is unknown.
        self.state: object = None
        self._turnstile = threading.RLock()

    def wait_for_turn(self) -> Self:
        """Return the handle to use, at a time when its lock is worth waiting for.

        A launch releases the GIL, so threads that simply blocked on the lock would wake each other
        at every call, which takes several times as long as the launch. Instead they queue here, and
        the running thread keeps the handle for a turn.
        """
        # A signal handler must not change the stream between its own thread's setting and launch.
        if self.lock._is_owned():  # type: ignore[attr-defined]
            return self._spare.wait_for_turn() if self._spare.claim else self._spare
        with self._turnstile:
            time.sleep(_TURN_SECONDS)
            self.claim = _WANTED
        return self

    @functools.cached_property
    def _spare(self) -> Self:
        return type(self)(type(self._handle))

    def set_state(self, state: object, setter: Callable[..., Any], *args: Any) -> None:
        """Call ``setter(ptr, *args)``. If that fails or is interrupted, the state is unknown."""
        self.state = None
        setter(self.ptr, *args)
        self.state = state
