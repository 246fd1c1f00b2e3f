"""Convolutions: the candidates, and dnnbind's own direct and stem kernels."""
