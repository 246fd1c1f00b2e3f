"""Generations of GPU, and where the heuristics were measured. Elsewhere, cuDNN's choices stand."""

from __future__ import annotations

from dnnbind.bindings.cuda._driver import DeviceProperties

#: The compute capability that brought bfloat16, ``cp.async`` and larger ``mma`` tiles.
AMPERE = 80
#: The compute capability of the H100 and H200, and cuDNN's version without its patch level.
MEASURED_SM, MEASURED_CUDNN = 90, (9, 19)


def is_measured(properties: DeviceProperties, cudnn_version: int) -> bool:
    """Tell whether the heuristics hold for a GPU, and a version as ``cudnnGetVersion`` gives it."""
    version = divmod(cudnn_version // 100, 100)
    return properties.capability == MEASURED_SM and version == MEASURED_CUDNN
