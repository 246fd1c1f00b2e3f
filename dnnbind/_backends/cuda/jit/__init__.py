"""Generating, compiling and launching dnnbind's own kernels."""
