"""cuBLAS: a handle, and the products of column-major matrices, with 64-bit sizes.

Memory is an int, or anything with ``.ptr`` or ``__cuda_array_interface__``. Ordering that memory
against the handle's stream is up to the caller.
"""

from dnnbind.bindings.cublas import raw
from dnnbind.bindings.cublas._handle import Handle
from dnnbind.bindings.cublas._library import version
from dnnbind.bindings.cublas._products import Op, gemm, gemv

__all__ = ["Handle", "Op", "gemm", "gemv", "raw", "version"]
