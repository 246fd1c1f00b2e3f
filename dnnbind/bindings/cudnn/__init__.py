"""cuDNN's classic API: a handle, descriptors, algorithm search and the three convolutions.

Memory is an int, or anything with ``.ptr`` or ``__cuda_array_interface__``. Ordering that memory
against the handle's stream is up to the caller.
"""

from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._convolution import (
    AlgorithmTiming,
    add_tensor,
    convolution_backward_data,
    convolution_backward_filter,
    convolution_forward,
    find_forward_algorithms,
    forward_workspace_size,
)
from dnnbind.bindings.cudnn._descriptors import (
    ConvolutionDescriptor,
    FilterDescriptor,
    TensorDescriptor,
)
from dnnbind.bindings.cudnn._generated import (
    BackwardDataAlgorithm,
    BackwardFilterAlgorithm,
    ForwardAlgorithm,
    NormMode,
    NumericalNote,
    PointwiseMode,
    ReductionMode,
    ResampleMode,
    RngDistribution,
)
from dnnbind.bindings.cudnn._graph.graph import EngineConfig, OperationGraph
from dnnbind.bindings.cudnn._graph.plan import Plan
from dnnbind.bindings.cudnn._graph.tensors import GraphTensor
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._library import version

__all__ = [
    "AlgorithmTiming",
    "BackwardDataAlgorithm",
    "BackwardFilterAlgorithm",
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
    "ReductionMode",
    "ResampleMode",
    "RngDistribution",
    "TensorDescriptor",
    "add_tensor",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
    "find_forward_algorithms",
    "forward_workspace_size",
    "raw",
    "version",
]
