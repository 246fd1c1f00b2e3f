"""cuDNN and cuBLAS on any array, with no framework and no compiler.

Importing the package starts no CUDA and loads none of NVIDIA's libraries.
"""

import importlib as _importlib
import typing as _typing

from dnnbind import bindings, boxes, errors, image
from dnnbind._core.device import Device
from dnnbind._core.geometry import Conv2dParam
from dnnbind._core.layout import Layout
from dnnbind._core.options import configure, get_options, options
from dnnbind._core.version import VERSION as _VERSION
from dnnbind._diagnostics import diagnostics
from dnnbind._dispatch.operands import TensorSpec
from dnnbind._dispatch.plan import Plan
from dnnbind._ops.activation import activation, activation_backward
from dnnbind._ops.attention import attention, attention_backward
from dnnbind._ops.batch_norm import batch_norm
from dnnbind._ops.blas import gemv, matmul
from dnnbind._ops.capture import Graph, capture
from dnnbind._ops.conv import conv1d, conv2d, conv3d, conv_transpose, laplacian_filter
from dnnbind._ops.conv_gradients import conv_backward_data, conv_backward_filter
from dnnbind._ops.cross_entropy import cross_entropy, cross_entropy_backward
from dnnbind._ops.dropout import dropout
from dnnbind._ops.elementwise import (
    add,
    divide,
    floor_divide,
    fmod,
    multiply,
    power,
    remainder,
    subtract,
)
from dnnbind._ops.grid_sample import grid_sample
from dnnbind._ops.linear import linear
from dnnbind._ops.logic import (
    equal,
    greater,
    greater_equal,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    not_equal,
)
from dnnbind._ops.nonzero import nonzero
from dnnbind._ops.norm import (
    batch_norm_training,
    batch_norm_training_backward,
    group_norm,
    group_norm_backward,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from dnnbind._ops.pad import pad
from dnnbind._ops.plan import plan
from dnnbind._ops.pool import avg_pool, avg_pool_backward, max_pool, max_pool_backward
from dnnbind._ops.random import random_normal, random_uniform
from dnnbind._ops.rearrange import broadcast_to, concat, split, take, take_along_axis, tile
from dnnbind._ops.recurrent import gru, lstm, rnn
from dnnbind._ops.reduce import argmax, cumsum, max_argmax, mean, prod, sum, var
from dnnbind._ops.reduce import max as max
from dnnbind._ops.reduce import min as min
from dnnbind._ops.resize import (
    adaptive_avg_pool,
    adaptive_avg_pool_backward,
    resize,
    resize_backward,
)
from dnnbind._ops.scatter import index_add, scatter
from dnnbind._ops.selection import clip, maximum, minimum, where
from dnnbind._ops.softmax import softmax, softmax_backward
from dnnbind._ops.sort import sort, topk
from dnnbind._ops.unary import abs as abs
from dnnbind._ops.unary import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctanh,
    ceil,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    negative,
    reciprocal,
    rsqrt,
    sign,
    sin,
    sinh,
    sqrt,
    tan,
    trunc,
)
from dnnbind._ops.unary import round as round
from dnnbind._runtime.devices import (
    cuda_available,
    default_device,
    devices,
    memory_info,
    release_memory,
    synchronize,
)
from dnnbind._runtime.streams import Event, Stream
from dnnbind._tensor.creation import asarray, empty, from_dlpack, full, zeros
from dnnbind._tensor.tensor import Tensor
from dnnbind._tensor.text import load_text, save_text
from dnnbind.bindings._logs import forward_native_logs
from dnnbind.errors import (
    CublasError,
    CudaError,
    CudnnError,
    CurandError,
    DeviceUnavailableError,
    DnnbindError,
    LibraryNotFoundError,
    NativeError,
    NotSupportedError,
    OutOfMemoryError,
    check_cublas,
    check_cuda,
    check_cudnn,
    check_curand,
)
from dnnbind.image import Mat, filter2d

if _typing.TYPE_CHECKING:
    from dnnbind import ndimage as ndimage
    from dnnbind import onnx as onnx
    from dnnbind._compiler.function import Compiled
    from dnnbind._compiler.function import compile as compile
else:

    def __getattr__(name: str) -> object:
        """Import the compiler, `ndimage` and `onnx` at their first use."""
        if name in ("ndimage", "onnx"):
            return _importlib.import_module(f"dnnbind.{name}")
        if name not in ("Compiled", "compile"):
            raise AttributeError(f"module 'dnnbind' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module("dnnbind._compiler.function"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_LIKE_BUILTINS, "ndimage", "onnx"})


__version__ = _VERSION

#: These are public too. ``from dnnbind import *`` leaves them out, as they would hide Python's.
_LIKE_BUILTINS = ("abs", "compile", "max", "min", "round")

__all__ = [
    "Compiled",
    "Conv2dParam",
    "CublasError",
    "CudaError",
    "CudnnError",
    "CurandError",
    "Device",
    "DeviceUnavailableError",
    "DnnbindError",
    "Event",
    "Graph",
    "Layout",
    "LibraryNotFoundError",
    "Mat",
    "NativeError",
    "NotSupportedError",
    "OutOfMemoryError",
    "Plan",
    "Stream",
    "Tensor",
    "TensorSpec",
    "activation",
    "activation_backward",
    "adaptive_avg_pool",
    "adaptive_avg_pool_backward",
    "add",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctanh",
    "argmax",
    "asarray",
    "attention",
    "attention_backward",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_training",
    "batch_norm_training_backward",
    "bindings",
    "boxes",
    "broadcast_to",
    "capture",
    "ceil",
    "check_cublas",
    "check_cuda",
    "check_cudnn",
    "check_curand",
    "clip",
    "concat",
    "configure",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_backward_data",
    "conv_backward_filter",
    "conv_transpose",
    "cos",
    "cosh",
    "cross_entropy",
    "cross_entropy_backward",
    "cuda_available",
    "cumsum",
    "default_device",
    "devices",
    "diagnostics",
    "divide",
    "dropout",
    "empty",
    "equal",
    "erf",
    "errors",
    "exp",
    "expm1",
    "filter2d",
    "floor",
    "floor_divide",
    "fmod",
    "forward_native_logs",
    "from_dlpack",
    "full",
    "gemv",
    "get_options",
    "greater",
    "greater_equal",
    "grid_sample",
    "group_norm",
    "group_norm_backward",
    "gru",
    "image",
    "index_add",
    "isnan",
    "laplacian_filter",
    "layer_norm",
    "layer_norm_backward",
    "less",
    "less_equal",
    "linear",
    "load_text",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "lstm",
    "matmul",
    "max_argmax",
    "max_pool",
    "max_pool_backward",
    "maximum",
    "mean",
    "memory_info",
    "minimum",
    "multiply",
    "negative",
    "nonzero",
    "not_equal",
    "options",
    "pad",
    "plan",
    "power",
    "prod",
    "random_normal",
    "random_uniform",
    "reciprocal",
    "release_memory",
    "remainder",
    "resize",
    "resize_backward",
    "rms_norm",
    "rms_norm_backward",
    "rnn",
    "rsqrt",
    "save_text",
    "scatter",
    "sign",
    "sin",
    "sinh",
    "softmax",
    "softmax_backward",
    "sort",
    "split",
    "sqrt",
    "subtract",
    "sum",
    "synchronize",
    "take",
    "take_along_axis",
    "tan",
    "tile",
    "topk",
    "trunc",
    "var",
    "where",
    "zeros",
]
