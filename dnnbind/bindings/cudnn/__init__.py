"""cuDNN: its classic API of descriptors and layers, its graph API, and `raw` for all the rest.

Memory is an int, or anything with ``.ptr`` or ``__cuda_array_interface__``. Ordering that memory
against the handle's stream is up to the caller.
"""

from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._activation import (
    ActivationDescriptor,
    activation_backward,
    activation_forward,
)
from dnnbind.bindings.cudnn._batch_norm import (
    batch_normalization_backward,
    batch_normalization_forward_inference,
    batch_normalization_forward_training,
)
from dnnbind.bindings.cudnn._bias import (
    convolution_backward_bias,
    convolution_bias_activation_forward,
)
from dnnbind.bindings.cudnn._convolution import (
    AlgorithmTiming,
    add_tensor,
    convolution_backward_data,
    convolution_backward_filter,
    convolution_forward,
    find_backward_data_algorithms,
    find_backward_filter_algorithms,
    find_forward_algorithms,
    forward_workspace_size,
)
from dnnbind.bindings.cudnn._descriptors import (
    ConvolutionDescriptor,
    FilterDescriptor,
    TensorDescriptor,
)
from dnnbind.bindings.cudnn._generated import (
    ActivationMode,
    BackwardDataAlgorithm,
    BackwardFilterAlgorithm,
    BatchNormMode,
    ForwardAlgorithm,
    NormMode,
    NumericalNote,
    PointwiseMode,
    PoolingMode,
    ReductionMode,
    ResampleMode,
    RngDistribution,
    SoftmaxMode,
)
from dnnbind.bindings.cudnn._graph.graph import EngineConfig, OperationGraph
from dnnbind.bindings.cudnn._graph.plan import Plan
from dnnbind.bindings.cudnn._graph.tensors import GraphTensor
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._library import version
from dnnbind.bindings.cudnn._pooling import PoolingDescriptor, pooling_backward, pooling_forward
from dnnbind.bindings.cudnn._softmax import softmax_backward, softmax_forward
from dnnbind.bindings.cudnn._transform import transform_tensor

__all__ = [
    "ActivationDescriptor",
    "ActivationMode",
    "AlgorithmTiming",
    "BackwardDataAlgorithm",
    "BackwardFilterAlgorithm",
    "BatchNormMode",
    "ConvolutionDescriptor",
    "EngineConfig",
    "FilterDescriptor",
    "ForwardAlgorithm",
    "GraphTensor",
    "Handle",
    "NormMode",
    "NumericalNote",
    "OperationGraph",
    "Plan",
    "PointwiseMode",
    "PoolingDescriptor",
    "PoolingMode",
    "ReductionMode",
    "ResampleMode",
    "RngDistribution",
    "SoftmaxMode",
    "TensorDescriptor",
    "activation_backward",
    "activation_forward",
    "add_tensor",
    "batch_normalization_backward",
    "batch_normalization_forward_inference",
    "batch_normalization_forward_training",
    "convolution_backward_bias",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_bias_activation_forward",
    "convolution_forward",
    "find_backward_data_algorithms",
    "find_backward_filter_algorithms",
    "find_forward_algorithms",
    "forward_workspace_size",
    "pooling_backward",
    "pooling_forward",
    "raw",
    "softmax_backward",
    "softmax_forward",
    "transform_tensor",
    "version",
]
