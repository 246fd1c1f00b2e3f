"""cuDNN convolutions on any array, with no framework and no compiler.

Importing the package starts no CUDA and loads none of NVIDIA's libraries.
"""

from dnnbind import bindings, errors, image
from dnnbind._core.conv import Conv2dParam
from dnnbind._core.device import Device
from dnnbind._core.layout import Layout
from dnnbind._core.options import configure, options
from dnnbind._ops.conv import conv1d, conv2d, conv3d, laplacian_filter
from dnnbind._ops.dispatch import Plan
from dnnbind._ops.operands import TensorSpec
from dnnbind._ops.plan import plan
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

__version__ = "0.1.0"

__all__ = [
    "Conv2dParam",
    "CublasError",
    "CudaError",
    "CudnnError",
    "CurandError",
    "Device",
    "DeviceUnavailableError",
    "DnnbindError",
    "Event",
    "Layout",
    "LibraryNotFoundError",
    "NativeError",
    "NotSupportedError",
    "OutOfMemoryError",
    "Plan",
    "Stream",
    "Tensor",
    "TensorSpec",
    "asarray",
    "bindings",
    "check_cublas",
    "check_cuda",
    "check_cudnn",
    "check_curand",
    "configure",
    "conv1d",
    "conv2d",
    "conv3d",
    "cuda_available",
    "default_device",
    "devices",
    "empty",
    "errors",
    "from_dlpack",
    "full",
    "image",
    "laplacian_filter",
    "memory_info",
    "options",
    "plan",
    "release_memory",
    "synchronize",
    "zeros",
]
