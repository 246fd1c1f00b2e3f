"""The cuDNN handle."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from dnnbind._core.arguments import LEGACY_STREAM
from dnnbind.bindings._function import direct
from dnnbind.bindings._handle import HandleCalls, LibraryHandle
from dnnbind.bindings._library import create_handle
from dnnbind.bindings.cuda._capture import check_captured
from dnnbind.bindings.cuda._driver import MIN_SM, DeviceProperties, too_old
from dnnbind.bindings.cuda._launcher import CaptureProbe
from dnnbind.bindings.cuda._memory import Memory, call_with_scratch, malloc
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._library import version

_FIRST_VERSION_WITH_MIN_SM = 91100
_PER_THREAD_STREAM = 2
_MAX_WORKSPACES = 8


class Handle(LibraryHandle):
    """cuDNN's state on the current GPU, with the stream that its work goes to.

    Only one thread may use a handle at a time.
    """

    _title = "cuDNN"

    @classmethod
    def _require_support(cls, properties: DeviceProperties) -> None:
        if version() >= _FIRST_VERSION_WITH_MIN_SM and properties.capability < MIN_SM:
            raise too_old(properties, "cuDNN from 9.11 on")
        super()._require_support(properties)

    @staticmethod
    def _calls() -> HandleCalls:
        return HandleCalls(
            raw.cudnnGetCudartVersion,
            raw.cudnnCreate,
            raw.cudnnDestroy,
            raw.cudnnSetStream,
            raw.cudnnGetStream,
        )

    def close(self) -> None:
        """Release the handle now, and its workspaces. Closing twice does nothing."""
        super().close()
        while self._workspaces:
            self._workspaces.popitem()[1].close()

    @functools.cached_property
    def _workspaces(self) -> dict[int, Memory]:
        """By stream, oldest first. Launches on one stream take turns, and so can share one."""
        return {}

    def _call_with_workspace(self, function: Callable[..., None], nbytes: int, *args: Any) -> None:
        """Call ``function(workspace, *args)``, which queues work on the handle's stream.

        The workspace is kept: allocating in stream order takes milliseconds after each wait for
        the GPU, as the driver's pool then gives its memory back.
        """
        stream = create_handle(direct(raw.cudnnGetStream), self.ptr) or LEGACY_STREAM
        check_captured("work of this cuDNN handle", stream)
        # A captured launch outlives the workspace, and each thread has a stream of that number.
        if stream != LEGACY_STREAM and (
            stream == _PER_THREAD_STREAM or CaptureProbe(stream).is_capturing()
        ):
            self._context.call(call_with_scratch, lambda ptr: function(ptr, *args), nbytes, stream)
            return
        memory = self._workspaces.get(stream)
        if memory is None or memory.nbytes < nbytes:
            if memory or len(self._workspaces) == _MAX_WORKSPACES:
                self._workspaces.pop(stream if memory else next(iter(self._workspaces))).close()
            memory = self._workspaces[stream] = self._context.call(malloc, nbytes)
        function(memory.ptr, *args)
