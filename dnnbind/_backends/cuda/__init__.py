"""The GPU back end: streams, a memory pool, JIT kernels, and lowerings to cuDNN and cuBLAS."""
