"""The back ends: one per device, made at its first use."""

from __future__ import annotations

import threading

from dnnbind._backends.base import Backend
from dnnbind._backends.cpu.backend import CpuBackend
from dnnbind._core.device import Device
from dnnbind.bindings.cuda._driver import require_gpu

HOST = CpuBackend()

_gpus: dict[int, Backend] = {}
_lock = threading.RLock()


def backend_for(device: Device | None) -> Backend:
    """Return a device's back end, or raise `DeviceUnavailableError`. ``None`` is the host."""
    if device is None or (index := device.index) is None:
        return HOST
    require_gpu(index)
    if index not in _gpus:
        from dnnbind._backends.cuda.backend import CudaBackend  # noqa: PLC0415 - a shorter start

        with _lock:
            if index not in _gpus:
                _gpus[index] = CudaBackend(index)
    return _gpus[index]


def started_gpus() -> list[Backend]:
    """Return the back ends of the GPUs that have been used."""
    return list(_gpus.values())
