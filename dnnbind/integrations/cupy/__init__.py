"""CuPy's memory pool for dnnbind, and the layers that CuPy 14 dropped with ``cupyx.cudnn``.

The functions have CuPy 13's signatures, and take cuDNN's numbers for modes. They run on CuPy's
current stream, with memory from its pool. They also take NumPy's arrays, with or without a GPU. A
new result is a C-contiguous array of the kind that was given.
"""

from dnnbind.integrations.cupy._activation import (
    activation_backward,
    activation_forward,
    softmax_backward,
    softmax_forward,
)
from dnnbind.integrations.cupy._batch_norm import (
    batch_normalization_backward,
    batch_normalization_forward_inference,
    batch_normalization_forward_training,
)
from dnnbind.integrations.cupy._convolution import (
    convolution_backward_data,
    convolution_backward_filter,
    convolution_forward,
)
from dnnbind.integrations.cupy._memory import allocator
from dnnbind.integrations.cupy._pooling import pooling_backward, pooling_forward

__all__ = [
    "activation_backward",
    "activation_forward",
    "allocator",
    "batch_normalization_backward",
    "batch_normalization_forward_inference",
    "batch_normalization_forward_training",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
    "pooling_backward",
    "pooling_forward",
    "softmax_backward",
    "softmax_forward",
]
