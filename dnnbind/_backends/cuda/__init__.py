"""The GPU back end: streams, a memory pool, elementwise kernels, and routes through cuDNN."""
