"""Compiling CUDA C++ with NVRTC, and launching the result."""

from __future__ import annotations

import ctypes
import functools
import itertools
from typing import Any

import numpy as np

from dnnbind._core.arguments import Shape, integer, integers, stream_handle
from dnnbind.bindings._arguments import address
from dnnbind.bindings._library import locate
from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cuda._api import cu, nvrtc
from dnnbind.bindings.cuda._capture import check_captured
from dnnbind.bindings.cuda._context import current_context
from dnnbind.bindings.cuda._driver import (
    MIN_SM,
    DeviceProperties,
    driver_version,
    require_cuda,
    too_old,
)
from dnnbind.bindings.cuda._launcher import KernelLauncher
from dnnbind.errors import CudaError, DeviceUnavailableError

_PRELUDE = """\
#define GRID_STRIDE_LOOP(i, n) \\
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < (n); \\
       i += (long long)blockDim.x * gridDim.x)
#line 1
"""
HEADERS_HINT = (
    "The runtime's headers, such as cuda_fp16.h, come with dnnbind's extras cu13 and cu12, and "
    "CCCL's with the wheel nvidia-cuda-cccl. A CUDA Toolkit that CUDA_HOME names has both."
)
_MAX_BLOCKS = 2**31 - 1
_DEFAULT_SHARED_LIMIT = 48 << 10
_INVALID_VALUE = 1


def blocks_for(n: int, threads: int = 256) -> int:
    """Return how many blocks of `threads` cover `n` items, up to the most that a grid can have.

    >>> blocks_for(1000)
    4
    """
    return min(-(-integer("n", n, 0) // integer("threads", threads, 1)), _MAX_BLOCKS)


@functools.cache
def compiler_version() -> tuple[int, int]:
    """Return NVRTC's major and minor version."""
    locate("nvrtc", "NVRTC")
    major, minor = nvrtc.nvrtcVersion()
    return major, minor


def require_compiler(properties: DeviceProperties) -> None:
    """Raise `DeviceUnavailableError` unless NVRTC can compile for a GPU."""
    title = "NVRTC {}.{}".format(*compiler_version())
    if properties.capability in nvrtc.nvrtcGetSupportedArchs():
        return
    if properties.capability < MIN_SM:
        raise too_old(properties, title)
    raise DeviceUnavailableError(
        f"{title} has no {properties.architecture}, the {properties.name}'s. "
        "Upgrade NVIDIA's libraries."
    )


def header_folders() -> list[str]:
    """Return where CUDA's headers are. dnnbind's own kernels need none."""
    from cuda.pathfinder import find_nvidia_header_directory  # noqa: PLC0415 - slow to import

    return list(filter(None, map(find_nvidia_header_directory, ("cudart", "cccl"))))


def compile_kernel(source: str, name: str, architecture: str) -> tuple[bytes, bytes]:
    """Return the machine code of `source`, and the symbol of the kernel `name`. Needs no GPU."""
    locate("nvrtc", "NVRTC")
    options = [f"--gpu-architecture={architecture}", "--std=c++17"]
    if "#include" in source:
        options += [f"--include-path={folder}" for folder in header_folders()]
    program = nvrtc.nvrtcCreateProgram((_PRELUDE + source).encode(), b"kernel.cu", 0, [], [])
    try:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
        try:
            nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        except CudaError as error:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            text = log[:-1].decode(errors="replace")
            hint = HEADERS_HINT if "open source file" in text else ""
            error.args = (f"{error}\n{text}{hint}",)
            raise
        image = bytearray(nvrtc.nvrtcGetCUBINSize(program))
        nvrtc.nvrtcGetCUBIN(program, image)
        return bytes(image), bytes(nvrtc.nvrtcGetLoweredName(program, name.encode()))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel(Owner):
    """The ``__global__`` function `name` of `source`, compiled for the current GPU.

    `name` may instantiate a template, as in ``"scale<float>"``. The source may use
    ``GRID_STRIDE_LOOP(i, n)``, whose index is 64-bit. A `CudaError` carries the compiler's log.
    """

    _synchronizes = True

    def __init__(self, source: str, name: str) -> None:
        require_compiler(properties := current_context().properties)
        self._load(name, *compile_kernel(source, name, properties.architecture))

    @classmethod
    def _compiled(cls, name: str, image: bytes, symbol: bytes) -> Kernel:
        """Load what `compile_kernel` returned."""
        kernel = cls.__new__(cls)
        kernel._load(name, image, symbol)
        return kernel

    def _load(self, name: str, image: bytes, symbol: bytes) -> None:
        self._name = name
        self._context = current_context()
        require_cuda("NVRTC", compiler_version()[0])
        module = cu.cuModuleLoadData(image)
        self._own(int(module), self._context.bound(cu.cuModuleUnload))
        self._function = cu.cuModuleGetFunction(module, symbol)

    def __call__(
        self, grid: int | Shape, block: int | Shape, *args: Any, shared: int = 0, stream: Any = None
    ) -> None:
        """Queue a launch. Each argument is memory, or a NumPy scalar of the parameter's type.

        `grid` and `block` have one to three sizes; an empty grid does nothing. `shared` is the
        dynamic shared memory in bytes.
        """
        self.ptr  # noqa: B018 - raises once closed
        sizes = _three("grid", grid, 0) + _three("block", block, 1)
        values = [_parameter(arg) for arg in args]
        given = [len(value) for value in values]
        if self._parameter_sizes not in (None, given):
            raise TypeError(
                f"{self._name} takes parameters of {self._parameter_sizes} bytes, not {given}; "
                "an int is an address, so pass numbers as NumPy scalars such as np.int32(n)"
            )
        self._allow_shared(integer("shared", shared, 0))
        if 0 not in sizes:
            pointers = (ctypes.c_char_p * len(values))(*values)
            handle = check_captured(f"the kernel {self._name}", stream_handle(stream))
            launch = (*sizes, shared, handle, ctypes.addressof(pointers), 0)
            self._context.call(cu.cuLaunchKernel, self._function, *launch)

    def _allow_shared(self, nbytes: int) -> None:
        if nbytes > _DEFAULT_SHARED_LIMIT:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._context.call(cu.cuFuncSetAttribute, self._function, limit, nbytes)

    def _launcher(self, grid: tuple[int, int, int], *parameter: Any) -> KernelLauncher:
        """Bind all of a launch but its addresses, stream and scalars."""
        self._allow_shared(grid[2])
        return KernelLauncher(self, self._context, int(self._function), grid, *parameter)

    @functools.cached_property
    def _spilled_bytes(self) -> int:
        """The local memory that a thread spills registers to."""
        local = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        return int(self._context.call(cu.cuFuncGetAttribute, local, self._function))

    @functools.cached_property
    def _parameter_sizes(self) -> list[int] | None:
        if driver_version() < 12040:  # the first driver that tells them
            return None
        sizes: list[int] = []
        try:
            for index in itertools.count():
                sizes.append(self._context.call(cu.cuFuncGetParamInfo, self._function, index)[1])
        except CudaError as error:
            if error.status != _INVALID_VALUE:  # which marks the end of the list
                raise
        return sizes


def _three(name: str, value: int | Shape, minimum: int) -> Shape:
    sizes = integers(name, value, minimum)
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name} must have one to three sizes, not {sizes}")
    return (*sizes, 1, 1)[:3]


def _parameter(value: Any) -> bytes:
    if isinstance(value, np.generic):
        return value.tobytes()
    if isinstance(value, float | bool):
        raise TypeError(f"the C type of {value!r} is unknown; pass a NumPy scalar instead")
    if isinstance(value, np.ndarray):
        raise TypeError("a kernel cannot read a NumPy array; copy it to the GPU first")
    return np.uintp(address(value)).tobytes()
