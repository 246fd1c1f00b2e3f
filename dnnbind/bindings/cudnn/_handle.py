"""The cuDNN handle."""

from __future__ import annotations

from dnnbind.bindings._handle import HandleCalls, LibraryHandle
from dnnbind.bindings.cudnn._library import lib


class Handle(LibraryHandle):
    """cuDNN's state on the current GPU, with the stream that its work goes to.

    Only one thread may use a handle at a time.
    """

    _title = "cuDNN"

    @staticmethod
    def _calls() -> HandleCalls:
        return HandleCalls(
            lib.cudnnGetCudartVersion,
            lib.cudnnCreate,
            lib.cudnnDestroy,
            lib.cudnnSetStream,
            lib.cudnnGetStream,
        )
