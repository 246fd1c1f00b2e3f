"""JIT: generating, compiling and launching dnnbind's own kernels."""
