"""Which devices there are, and what can be asked of a whole one."""

from __future__ import annotations

import os
import weakref
from typing import Any, cast

from dnnbind._backends import HOST, backend_for, started_gpus
from dnnbind._backends.base import MemoryInfo
from dnnbind._core.capture import refuse_in_capture
from dnnbind._core.device import CPU, Device, DeviceLike
from dnnbind._core.options import current_options
from dnnbind._core.spec import Spec
from dnnbind._core.view import View
from dnnbind.bindings.cuda._context import likely_context, primary_context
from dnnbind.bindings.cuda._driver import probe, require_gpu

_FIRST_GPU = Device("cuda:0")

#: Each has a method ``clear``, which lets go of memory that it could allocate again.
holders_of_spare_memory: weakref.WeakSet[Any] = weakref.WeakSet()


def cuda_available() -> bool:
    """Tell whether this process can use a GPU. Starts the driver; never raises."""
    return probe().gpus > 0


def devices() -> list[Device]:
    """Return the CPU, then every usable GPU. Starts the driver; never raises."""
    return [CPU, *(Device(f"cuda:{index}") for index in range(probe().gpus))]


def default_device() -> Device:
    """Return the ``device`` option, else ``DNNBIND_DEVICE``, else the first GPU, else the CPU.

    Raises:
        DeviceUnavailableError: That GPU was asked for, or is there, but cannot be used.
    """
    device = _requested_device()
    if device is None:
        device = _FIRST_GPU if probe().gpus or probe().broken else CPU
    if device.index is not None:
        require_gpu(device.index)
    return device


def _requested_device() -> Device | None:
    if device := current_options().device:
        return device
    name = os.environ.get("DNNBIND_DEVICE")
    try:
        return Device(name) if name else None
    except ValueError as error:
        raise ValueError(f"DNNBIND_DEVICE: {error}") from None


def resolve_device(device: DeviceLike | None) -> Device:
    """Return the device that an optional argument names."""
    return default_device() if device is None else Device(device)


def allocate_pinned(spec: Spec) -> View:
    """Return page-locked host memory, which any GPU can use.

    Pinning needs some GPU's context, and opening one takes that GPU's memory. So this uses the
    default device's if a GPU was asked for, and else one that is likely to be open.
    """
    if not probe().gpus:
        return HOST.allocate_pinned(spec)
    index = (_requested_device() or CPU).index
    context = likely_context() if index is None else primary_context(index)
    return cast(View, context.call(HOST.allocate_pinned, spec))


def synchronize(device: DeviceLike | None = None) -> None:
    """Block until all work on a device is done, on every stream."""
    refuse_in_capture("waiting for a device")
    backend_for(resolve_device(device)).synchronize()


def memory_info(device: DeviceLike | None = None) -> MemoryInfo:
    """Return the bytes that dnnbind's tensors hold (`used`) and its pool holds (`reserved`)."""
    return backend_for(resolve_device(device)).memory_info()


def release_memory() -> None:
    """Hand the memory that no tensor holds back to the driver. Waits for the GPUs in use."""
    refuse_in_capture("release_memory")
    for holder in list(holders_of_spare_memory):
        holder.clear()
    for backend in (HOST, *started_gpus()):
        backend.release_memory()
