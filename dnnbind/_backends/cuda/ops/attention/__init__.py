"""Attention: cuDNN's fused engines, and dnnbind's own kernels for what those refuse."""
