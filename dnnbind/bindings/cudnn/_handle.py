"""The cuDNN handle."""

from __future__ import annotations

import functools

from dnnbind.bindings._handle import HandleCalls, LibraryHandle
from dnnbind.bindings.cuda._driver import MIN_SM, DeviceProperties, too_old
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._library import version
from dnnbind.bindings.cudnn._workspaces import Workspaces

_FIRST_VERSION_WITH_MIN_SM = 91100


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
        if workspaces := vars(self).pop("_workspaces", None):
            workspaces.close()

    @functools.cached_property
    def _workspaces(self) -> Workspaces:
        return Workspaces(self.ptr, self._context)
