"""Loading cuBLASLt."""

from dnnbind.bindings._library import Library
from dnnbind.errors import check_cublas

library = Library("cublasLt", "cuBLASLt", check_cublas)
