"""The cuDNN handle."""

from __future__ import annotations

from typing import Any, Self

from dnnbind._core.arguments import integer, stream_handle
from dnnbind.bindings._library import create_handle
from dnnbind.bindings._owner import Owner, release_deferred
from dnnbind.bindings.cuda._driver import current_context, driver_version
from dnnbind.bindings.cudnn._library import lib
from dnnbind.errors import DeviceUnavailableError


class Handle(Owner):
    """cuDNN's state on the current GPU, with the stream that its work goes to.

    Only one thread may use a handle at a time.
    """

    _waits = True

    def __init__(self, stream: Any = None) -> None:
        self._context = current_context()
        built_for, supported = lib.cudnnGetCudartVersion() // 1000, driver_version() // 1000
        if built_for > supported:
            raise DeviceUnavailableError(
                f"This cuDNN needs CUDA {built_for}, but the driver supports CUDA {supported}. "
                f"Update the driver, or install dnnbind's cu{supported} extra instead."
            )
        release_deferred()
        self._own(create_handle(lib.cudnnCreate), self._context.bound(lib.cudnnDestroy))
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
        self._context.call(lib.cudnnSetStream, self.ptr, stream_handle(stream))
        self._stream = stream
