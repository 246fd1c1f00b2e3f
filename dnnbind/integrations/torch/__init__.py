"""dnnbind in PyTorch: a back end for ``torch.compile``, and layers with autograd and autocast.

The work goes to PyTorch's current stream, and the memory comes from its allocator.
"""

from dnnbind.integrations.torch._backend import backend
from dnnbind.integrations.torch._convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from dnnbind.integrations.torch._interpolation import interpolate
from dnnbind.integrations.torch._memory import allocator
from dnnbind.integrations.torch._modules import Conv2d, convert
from dnnbind.integrations.torch._norms import group_norm, layer_norm
from dnnbind.integrations.torch._pooling import avg_pool2d, max_pool2d

__all__ = [
    "Conv2d",
    "allocator",
    "avg_pool2d",
    "backend",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "group_norm",
    "interpolate",
    "layer_norm",
    "max_pool2d",
]
