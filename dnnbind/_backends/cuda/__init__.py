"""The GPU back end: streams, a memory pool, kernels, and routes through cuDNN and cuBLAS."""
