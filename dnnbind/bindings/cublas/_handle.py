"""The cuBLAS handle."""

from __future__ import annotations

from typing import Any

from dnnbind.bindings._handle import HandleCalls, LibraryHandle
from dnnbind.bindings.cublas import _generated as c
from dnnbind.bindings.cublas._library import lib


class Handle(LibraryHandle):
    """cuBLAS's state on the current GPU, with the stream that its work goes to.

    Half types are summed in float32 throughout. A borrowed handle keeps its owner's settings, and
    must read its scalars from the host.
    """

    _title = "cuBLAS"
    _aim: tuple[int, int, int] | None = None

    def __init__(self, stream: Any = None) -> None:
        super().__init__(stream)
        lib.cublasSetMathMode(self.ptr, c.CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)

    @staticmethod
    def _calls() -> HandleCalls:
        return HandleCalls(
            lib.cublasGetCudartVersion,
            lib.cublasCreate_v2,
            lib.cublasDestroy_v2,
            lib.cublasSetStream_v2,
        )

    def _aimed(self, stream: int, workspace: int, nbytes: int) -> int:
        """Set the stream, then the workspace, which that discards. Returns `ptr`."""
        ptr, aim = self.ptr, (stream, workspace, nbytes)
        if aim != self._aim:
            self._aim = None
            lib.cublasSetStream_v2(ptr, stream)
            lib.cublasSetWorkspace_v2(ptr, workspace, nbytes)
            self._aim = aim
        return ptr
