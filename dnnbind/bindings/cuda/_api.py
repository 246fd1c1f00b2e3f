"""cuda-python behind the check decorator, and the words for its statuses."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from dnnbind import errors
from dnnbind.bindings._library import Library
from dnnbind.errors import NativeError, check_cuda

#: A kernel has faulted, or the GPU has. The driver and the runtime number these alike.
STICKY = frozenset((214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911))
RESTART = (
    "CUDA cannot recover from this error, so the process must restart. The cause is earlier work: "
    "run with CUDA_LAUNCH_BLOCKING=1 to find it."
)


class _Api:
    """A module of cuda-python, imported at first use, whose functions raise on failure."""

    def __init__(self, module: str, prefix: str) -> None:
        self._module = f"cuda.bindings.{module}"
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(importlib.import_module(self._module), name)
        if name.startswith(self._prefix) and not isinstance(value, type):
            value = check_cuda(value)
        setattr(self, name, value)
        return value


cu = _Api("driver", "cu")
cudart = _Api("runtime", "cuda")
nvrtc = _Api("nvrtc", "nvrtc")
#: The driver itself, for the few calls that cuda-python's conversions would slow down.
driver = Library("cuda", "The NVIDIA driver", check_cuda)


def driver_error(status: int, function: str) -> NativeError:
    """Return the error for a status that an unchecked driver function returned."""
    return errors._CUDA.failure(cu.CUresult(status), function)


def _typed(status: Any) -> Any:
    return status if hasattr(status, "name") else cudart.cudaError_t(status)


def _status_name(status: Any) -> str:
    with contextlib.suppress(ImportError, ValueError):
        return str(_typed(status).name)
    return f"CUDA_ERROR_{int(status)}"


def _description(status: Any) -> str:
    # The texts come from libraries that may be the very thing that is missing.
    with contextlib.suppress(ImportError, RuntimeError, ValueError):
        status = _typed(status)
        if status.name.startswith("NVRTC"):
            return ""
        module, function = (
            ("driver", "cuGetErrorString")
            if status.name.isupper()
            else ("runtime", "cudaGetErrorString")
        )
        # Unchecked, since a failure here would ask for its own explanation.
        _, text = getattr(importlib.import_module(f"cuda.bindings.{module}"), function)(status)
        return str((text or b"").decode())
    return ""


def _explain(status: Any) -> str:
    return ". ".join(filter(None, (_description(status), RESTART if status in STICKY else "")))


errors._CUDA.name = _status_name
errors._CUDA.explain = _explain
