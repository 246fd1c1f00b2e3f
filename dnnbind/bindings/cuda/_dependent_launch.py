"""Graphs with programmatic dependent launch: a kernel starts while its predecessor still runs.

The driver is called through ctypes, as cuda-python's functions for edges differ between versions.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from dnnbind.bindings.cuda._api import cu, driver, driver_error
from dnnbind.bindings.cuda._driver import driver_version
from dnnbind.bindings.cuda._streams import Graph

_MIN_DRIVER, _MIN_SM = 12030, 90
_KERNEL_NODE = 0
# A CUgraphEdgeData as one number: the programmatic port, the default port, the programmatic type.
_PROGRAMMATIC_EDGE = 0x01_00_01
# Room for a CUDA_KERNEL_NODE_PARAMS, which begins with the function, the grid and the block.
_PARAMETERS_BYTES = 128


class _Kernel(NamedTuple):
    function: int
    blocks: int
    threads: int


class DependentLaunchGraph(Graph):
    """A `Graph` in which the kernels of these `functions` start early, where the GPU allows it.

    Each must execute ``griddepcontrol.wait`` before it touches global memory.
    """

    def __init__(
        self, record: Callable[[], object], stream: Any, functions: Container[int]
    ) -> None:
        self._functions = functions
        super().__init__(record, stream)

    def _instantiate(self, graph: Any) -> Any:
        if self._context.properties.capability >= _MIN_SM and driver_version() >= _MIN_DRIVER:
            self._relax_edges(ctypes.c_void_p(int(graph)))
        return super()._instantiate(graph)

    def _relax_edges(self, graph: ctypes.c_void_p) -> None:
        count = ctypes.c_size_t()
        _call("cuGraphGetEdges_v2", graph, None, None, None, ctypes.byref(count))
        if not count.value:
            return
        columns = [(ctypes.c_uint64 * count.value)() for _ in range(3)]
        _call("cuGraphGetEdges_v2", graph, *columns, ctypes.byref(count))
        edges = [
            (earlier, later)
            for earlier, later, kind in zip(*columns, strict=True)
            if not kind and self._may_overlap(_kernel_of(earlier), _kernel_of(later))
        ]
        if edges:
            column, size = ctypes.c_uint64 * len(edges), ctypes.c_size_t(len(edges))
            ends = [column(*nodes) for nodes in zip(*edges, strict=True)]
            kinds = column(*[_PROGRAMMATIC_EDGE] * len(edges))
            _call("cuGraphRemoveDependencies_v2", graph, *ends, None, size)
            _call("cuGraphAddDependencies_v2", graph, *ends, kinds, size)

    def _may_overlap(self, earlier: _Kernel | None, later: _Kernel | None) -> bool:
        return bool(earlier and later and later.function in self._functions)


def _kernel_of(node: int) -> _Kernel | None:
    if int(cu.cuGraphNodeGetType(node)) != _KERNEL_NODE:
        return None
    parameters = ctypes.create_string_buffer(_PARAMETERS_BYTES)
    if _bound("cuGraphKernelNodeGetParams_v2")(ctypes.c_void_p(node), parameters):
        return None
    function, *sizes = struct.unpack_from("Q6I", parameters)
    return _Kernel(function, math.prod(sizes[:3]), math.prod(sizes[3:]))


@functools.cache
def _bound(name: str) -> Callable[..., int]:
    return driver.unchecked(name, keep_gil=True)


def _call(name: str, *args: Any) -> None:
    if status := _bound(name)(*args):
        raise driver_error(status, name)
