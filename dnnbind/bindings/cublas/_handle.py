"""The cuBLAS handle."""

from __future__ import annotations

from typing import Any

from dnnbind.bindings._handle import HandleCalls, LibraryHandle
from dnnbind.bindings.cublas import raw


class Handle(LibraryHandle):
    """cuBLAS's state on the current GPU, with the stream that its work goes to.

    Half types are summed in float32 throughout. A borrowed handle keeps its owner's settings, and
    must read its scalars from the host.
    """

    _title = "cuBLAS"

    def __init__(self, stream: Any = None) -> None:
        super().__init__(stream)
        raw.cublasSetMathMode(self.ptr, raw.CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)

    @staticmethod
    def _calls() -> HandleCalls:
        return HandleCalls(
            raw.cublasGetCudartVersion,
            raw.cublasCreate_v2,
            raw.cublasDestroy_v2,
            raw.cublasSetStream_v2,
            raw.cublasGetStream_v2,
        )


def set_stream_and_workspace(handle: int, stream: int, workspace: int, nbytes: int) -> None:
    """Set both, in this order, since setting the stream discards the workspace."""
    raw.cublasSetStream_v2(handle, stream)
    raw.cublasSetWorkspace_v2(handle, workspace, nbytes)
