"""Graphs with programmatic dependent launch: a kernel starts as its predecessor's blocks exit.

The driver is called through ctypes, as cuda-python's functions for edges differ between versions.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Container
from typing import Any

from dnnbind.bindings.cuda._api import cu, driver, driver_error
from dnnbind.bindings.cuda._driver import driver_version
from dnnbind.bindings.cuda._streams import Graph

_MIN_DRIVER, _MIN_SM = 12030, 90
_KERNEL_NODE = 0
# A CUgraphEdgeData as one number: the programmatic port, the default port, the programmatic type.
_PROGRAMMATIC_EDGE = 0x01_00_01
# Room for a CUDA_KERNEL_NODE_PARAMS, which begins with the function.
_PARAMETERS_BYTES = 128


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
            if not kind
            and _function_of(earlier) is not None
            and _function_of(later) in self._functions
        ]
        if edges:
            column, size = ctypes.c_uint64 * len(edges), ctypes.c_size_t(len(edges))
            ends = [column(*nodes) for nodes in zip(*edges, strict=True)]
            kinds = column(*[_PROGRAMMATIC_EDGE] * len(edges))
            _call("cuGraphRemoveDependencies_v2", graph, *ends, None, size)
            _call("cuGraphAddDependencies_v2", graph, *ends, kinds, size)


def _function_of(node: int) -> int | None:
    """Return the function that a node launches, or ``None`` if it is not a kernel's."""
    if int(cu.cuGraphNodeGetType(node)) != _KERNEL_NODE:
        return None
    parameters = (ctypes.c_uint64 * (_PARAMETERS_BYTES // 8))()
    if _bound("cuGraphKernelNodeGetParams_v2")(ctypes.c_void_p(node), parameters):
        return None
    return int(parameters[0])


@functools.cache
def _bound(name: str) -> Callable[..., int]:
    return driver.unchecked(name, keep_gil=True)


def _call(name: str, *args: Any) -> None:
    if status := _bound(name)(*args):
        raise driver_error(status, name)
