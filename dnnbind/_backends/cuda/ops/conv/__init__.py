"""Convolutions: the candidates, and dnnbind's own kernels among them."""
