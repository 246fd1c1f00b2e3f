"""cuBLAS: a handle, vector operations and the products of column-major matrices, with 64-bit sizes.

Memory is an int, or anything with ``.ptr`` or ``__cuda_array_interface__``. Ordering that memory
against the handle's stream is up to the caller.
"""

from dnnbind.bindings.cublas import raw
from dnnbind.bindings.cublas._handle import Handle
from dnnbind.bindings.cublas._library import version
from dnnbind.bindings.cublas._products import Op, gemm, gemm_strided_batched, gemv
from dnnbind.bindings.cublas._vectors import axpy, dot, nrm2, scal

__all__ = [
    "Handle",
    "Op",
    "axpy",
    "dot",
    "gemm",
    "gemm_strided_batched",
    "gemv",
    "nrm2",
    "raw",
    "scal",
    "version",
]
