"""Finding each part of NVIDIA's software. A function raises if its part is missing or unfit."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from dnnbind import bindings
from dnnbind.bindings._library import INSTALL_HINT, locate
from dnnbind.bindings.cuda._api import nvrtc
from dnnbind.bindings.cuda._driver import DeviceProperties
from dnnbind.bindings.cuda._kernel import (
    HEADERS_HINT,
    compile_kernel,
    compiler_version,
    header_folders,
    require_compiler,
)
from dnnbind.errors import CudaError, LibraryNotFoundError

_PACKAGES = (
    "numpy",
    "ml-dtypes",
    "pillow",
    "torch",
    "cupy",
    "cuda-bindings",
    "cuda-pathfinder",
    "nvidia-cudnn",
    "nvidia-cublas",
    "nvidia-curand",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-runtime",
)
_USES_A_HEADER = "#include <cuda_fp16.h>\n__global__ void keep(__half*) {}"


class Found(NamedTuple):
    """A library that works."""

    version: str
    #: The major CUDA that it is built for, if it tells.
    cuda: int | None
    path: str


def find_cudnn() -> Found:
    """Load cuDNN."""
    cudnn = bindings.cudnn
    version, cuda = _dotted(cudnn.version(), 10000), cudnn.raw.cudnnGetCudartVersion() // 1000
    return Found(version, cuda, str(locate("cudnn", "cuDNN")))


def find_cublas() -> Found:
    """Load cuBLAS."""
    cublas = bindings.cublas
    version, cuda = _dotted(cublas.version(), 10000), cublas.raw.cublasGetCudartVersion() // 1000
    return Found(version, cuda, str(locate("cublas", "cuBLAS")))


def find_curand() -> Found:
    """Load cuRAND."""
    return Found(_dotted(bindings.curand.version(), 1000), None, str(locate("curand", "cuRAND")))


def find_nvrtc() -> Found:
    """Load NVRTC."""
    major, minor = compiler_version()
    return Found(f"{major}.{minor}", major, str(locate("nvrtc", "NVRTC")))


def find_headers() -> list[str]:
    """Return the folders of CUDA's headers, having compiled one."""
    folders = header_folders()
    try:
        compile_kernel(_USES_A_HEADER, "keep", f"sm_{max(nvrtc.nvrtcGetSupportedArchs())}")
    except CudaError as error:
        cause = next((line for line in str(error).splitlines() if "error" in line), error)
        raise LibraryNotFoundError(
            f"NVRTC cannot include CUDA's headers ({cause}). Only a cuda.Kernel of your own can "
            f"need them. {HEADERS_HINT}"
        ) from error
    return folders


def check_gpu(properties: DeviceProperties, found: Collection[str]) -> None:
    """Raise if one of the libraries that were `found`, by title, cannot run on a GPU."""
    if "NVRTC" in found:
        require_compiler(properties)
    for handle in (bindings.cudnn.Handle, bindings.cublas.Handle):
        if handle._title in found:
            handle._require_support(properties)


def packages() -> dict[str, str]:
    """Return the versions of the installed packages that matter."""
    import importlib.metadata  # noqa: PLC0415 - slow to import

    found: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        name = (package.metadata["Name"] or "").lower().replace("_", "-")
        if name in _PACKAGES or name.rpartition("-cu")[0] in _PACKAGES:
            found.setdefault(name, package.version)
    return dict(sorted(found.items()))


def check_packages(installed: Mapping[str, str]) -> None:
    """Raise if there are several wheels of cuDNN, which all install into one folder."""
    if len(wheels := [name for name in installed if name.startswith("nvidia-cudnn")]) > 1:
        raise LibraryNotFoundError(
            f"cuDNN is mixed: {' and '.join(wheels)} overwrite each other's files. "
            f"Run pip uninstall {' '.join(wheels)}. {INSTALL_HINT}"
        )


def _dotted(version: int, major: int) -> str:
    return f"{version // major}.{version % major // 100}.{version % 100}"
