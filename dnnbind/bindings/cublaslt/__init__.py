"""cuBLASLt: matrix products with epilogues, in `raw`. Its failures are a `CublasError`."""

from dnnbind.bindings.cublaslt import raw

__all__ = ["raw"]
