"""cuDNN's graph API: operation graphs, the engines that can run them, and execution plans."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from dnnbind._core.dtypes import DType, compute_dtype
from dnnbind._core.geometry import Geometry
from dnnbind._core.problems.conv import Direction
from dnnbind._core.spec import Spec
from dnnbind.bindings._library import create_handle
from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cudnn import _generated as c
from dnnbind.bindings.cudnn._generated import NumericalNote
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._library import data_type, lib, take_last_error

# A pack takes 4 KB and cannot be repointed; making one costs more than running it.
_PACKS_PER_PLAN = 64

_C_TYPES: dict[int, Any] = {
    c.CUDNN_TYPE_BACKEND_DESCRIPTOR: ctypes.c_void_p,
    c.CUDNN_TYPE_BOOLEAN: ctypes.c_bool,
    c.CUDNN_TYPE_DOUBLE: ctypes.c_double,
    c.CUDNN_TYPE_FLOAT: ctypes.c_float,
    c.CUDNN_TYPE_HANDLE: ctypes.c_void_p,
    c.CUDNN_TYPE_INT64: ctypes.c_int64,
    c.CUDNN_TYPE_VOID_PTR: ctypes.c_void_p,
}  # every other type is an enum

# The kind of operation, then its attributes for x, w, y, the geometry, alpha and beta.
_CONVOLUTIONS = {
    Direction.FORWARD: (
        c.CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
    ),
    Direction.DATA: (
        c.CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
    ),
    Direction.FILTER: (
        c.CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
        c.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
    ),
}


class Descriptor(Owner):
    """A back-end descriptor. It keeps alive the descriptors that it was given."""

    def __init__(self, kind: int) -> None:
        self._own(
            create_handle(lib.cudnnBackendCreateDescriptor, kind), lib.cudnnBackendDestroyDescriptor
        )
        self._parts: list[Owner] = []

    def set(self, attribute: int, kind: int, *values: Any) -> Descriptor:
        array = (_C_TYPES.get(kind, ctypes.c_int) * len(values))(*values)
        lib.cudnnBackendSetAttribute(self.ptr, attribute, kind, len(values), array)
        return self

    def set_ints(self, attribute: int, *values: int) -> Descriptor:
        return self.set(attribute, c.CUDNN_TYPE_INT64, *values)

    def set_text(self, attribute: int, text: bytes) -> Descriptor:
        lib.cudnnBackendSetAttribute(self.ptr, attribute, c.CUDNN_TYPE_CHAR, len(text) + 1, text)
        return self

    def link(self, attribute: int, *parts: Owner) -> Descriptor:
        self._parts += parts
        is_handle = isinstance(parts[0], Handle)
        kind = c.CUDNN_TYPE_HANDLE if is_handle else c.CUDNN_TYPE_BACKEND_DESCRIPTOR
        return self.set(attribute, kind, *(part.ptr for part in parts))

    def finalize(self) -> Descriptor:
        lib.cudnnBackendFinalize(self.ptr)
        return self

    def get(self, attribute: int, kind: int, room: int = 1) -> list[Any]:
        array = (_C_TYPES.get(kind, ctypes.c_int) * room)()
        return list(array[: self._read(attribute, kind, array)])

    def get_text(self, attribute: int) -> bytes:
        text = ctypes.create_string_buffer(self._read(attribute, c.CUDNN_TYPE_CHAR, None))
        self._read(attribute, c.CUDNN_TYPE_CHAR, text)
        return text.value

    def get_descriptors(
        self, attribute: int, kind: int, room: int | None = None
    ) -> list[Descriptor]:
        """Read an attribute that cuDNN writes into descriptors of the caller's making."""
        if room is None:
            room = self._read(attribute, c.CUDNN_TYPE_BACKEND_DESCRIPTOR, None)
        results = [Descriptor(kind) for _ in range(room)]
        array = (ctypes.c_void_p * room)(*(result.ptr for result in results))
        return results[: self._read(attribute, c.CUDNN_TYPE_BACKEND_DESCRIPTOR, array)]

    def _read(self, attribute: int, kind: int, array: Any) -> int:
        count = ctypes.c_int64()
        room = 0 if array is None else len(array)
        lib.cudnnBackendGetAttribute(self.ptr, attribute, kind, room, ctypes.byref(count), array)
        return count.value


def described_gpu(properties: bytes) -> Descriptor:
    """Return a stand-in for a handle, to plan for a GPU that is known only by its JSON."""
    attribute = c.CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION
    descriptor = Descriptor(c.CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
    return descriptor.set_text(attribute, properties).finalize()


class Graph:
    """A chain of operations, for the GPU that `target` stands for.

    Pointers are later passed in the order of the `tensor` calls.
    """

    def __init__(self, target: Handle | Descriptor, dtype: DType) -> None:
        self.target = target
        self.tensors = 0
        self._compute = data_type(compute_dtype(dtype))
        self._operations: list[Descriptor] = []

    def tensor(self, spec: Spec) -> Descriptor:
        """Declare an input or output."""
        self.tensors += 1
        return _tensor(spec, data_type(spec.dtype), self.tensors, virtual=False)

    def intermediate(self, like: Spec) -> Descriptor:
        """Declare the result of the next operation, which never reaches memory."""
        return _tensor(like, self._compute, 100 + len(self._operations), virtual=True)

    def convolve(
        self, direction: Direction, tensors: Mapping[str, Descriptor], geometry: Geometry
    ) -> None:
        """Add a convolution among the tensors x, w and y. cuDNN infers the groups from them."""
        mode = c.CUDNN_CONVOLUTION if geometry.flip else c.CUDNN_CROSS_CORRELATION
        before, after = zip(*geometry.padding, strict=True)
        convolution = (
            Descriptor(c.CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
            .set(c.CUDNN_ATTR_CONVOLUTION_COMP_TYPE, c.CUDNN_TYPE_DATA_TYPE, self._compute)
            .set(c.CUDNN_ATTR_CONVOLUTION_CONV_MODE, c.CUDNN_TYPE_CONVOLUTION_MODE, mode)
            .set_ints(c.CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, len(before))
            .set_ints(c.CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, *before)
            .set_ints(c.CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, *after)
            .set_ints(c.CUDNN_ATTR_CONVOLUTION_DILATIONS, *geometry.dilation)
            .set_ints(c.CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, *geometry.stride)
            .finalize()
        )
        scalar = c.CUDNN_TYPE_DOUBLE if self._compute == c.CUDNN_DATA_DOUBLE else c.CUDNN_TYPE_FLOAT
        kind, x, w, y, window, alpha, beta = _CONVOLUTIONS[direction]
        self._operations.append(
            Descriptor(kind)
            .link(x, tensors["x"])
            .link(w, tensors["w"])
            .link(y, tensors["y"])
            .link(window, convolution)
            .set(alpha, scalar, 1)
            .set(beta, scalar, 0)
            .finalize()
        )

    def add(self, x: Descriptor, b: Descriptor, y: Descriptor) -> None:
        """Add ``y = x + b``."""
        operation = self._pointwise(c.CUDNN_POINTWISE_ADD, x, y)
        self._operations.append(
            operation.link(c.CUDNN_ATTR_OPERATION_POINTWISE_BDESC, b).finalize()
        )

    def relu(self, x: Descriptor, y: Descriptor) -> None:
        """Add ``y = max(x, 0)``."""
        self._operations.append(self._pointwise(c.CUDNN_POINTWISE_RELU_FWD, x, y).finalize())

    def _pointwise(self, mode: int, x: Descriptor, y: Descriptor) -> Descriptor:
        pointwise = (
            Descriptor(c.CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
            .set(c.CUDNN_ATTR_POINTWISE_MODE, c.CUDNN_TYPE_POINTWISE_MODE, mode)
            .set(c.CUDNN_ATTR_POINTWISE_MATH_PREC, c.CUDNN_TYPE_DATA_TYPE, self._compute)
            .finalize()
        )
        return (
            Descriptor(c.CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
            .link(c.CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, pointwise)
            .link(c.CUDNN_ATTR_OPERATION_POINTWISE_XDESC, x)
            .link(c.CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y)
        )

    @functools.cached_property
    def _finalized(self) -> Descriptor:
        graph = Descriptor(c.CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        if isinstance(self.target, Handle):
            graph.link(c.CUDNN_ATTR_OPERATIONGRAPH_HANDLE, self.target)
        return graph.link(c.CUDNN_ATTR_OPERATIONGRAPH_OPS, *self._operations).finalize()

    def engines(self, *, fallback: bool = False) -> list[Engine]:
        """Return what cuDNN's heuristics offer, best first; or its fallbacks, which are slow."""
        mode = c.CUDNN_HEUR_MODE_FALLBACK if fallback else c.CUDNN_HEUR_MODE_A
        heuristic = (
            Descriptor(c.CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
            .link(c.CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, self._finalized)
            .set(c.CUDNN_ATTR_ENGINEHEUR_MODE, c.CUDNN_TYPE_HEUR_MODE, mode)
        )
        if not isinstance(self.target, Handle):
            heuristic.link(c.CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, self.target)
        configs = heuristic.finalize().get_descriptors(
            c.CUDNN_ATTR_ENGINEHEUR_RESULTS, c.CUDNN_BACKEND_ENGINECFG_DESCRIPTOR
        )
        take_last_error()  # of the engines that were passed over
        kind = "fallback" if fallback else "choice"
        return [Engine(self, config, f"{kind} {i}") for i, config in enumerate(configs)]

    def restore(self, saved: bytes) -> ExecutionPlan:
        """Return the plan that `ExecutionPlan.saved` describes, or raise a `CudnnError`."""
        attribute = c.CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION
        plan = Descriptor(c.CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
        if isinstance(self.target, Handle):
            plan.link(c.CUDNN_ATTR_EXECUTION_PLAN_HANDLE, self.target)
        else:
            plan.link(c.CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, self.target)
        return ExecutionPlan(plan.set_text(attribute, saved).finalize(), self.tensors)


def _tensor(spec: Spec, kind: int, uid: int, *, virtual: bool) -> Descriptor:
    return (
        Descriptor(c.CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .set(c.CUDNN_ATTR_TENSOR_DATA_TYPE, c.CUDNN_TYPE_DATA_TYPE, kind)
        .set_ints(c.CUDNN_ATTR_TENSOR_DIMENSIONS, *spec.shape)
        .set_ints(c.CUDNN_ATTR_TENSOR_STRIDES, *spec.strides)
        .set_ints(c.CUDNN_ATTR_TENSOR_UNIQUE_ID, uid)
        .set_ints(c.CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, spec.alignment)
        .set(c.CUDNN_ATTR_TENSOR_IS_VIRTUAL, c.CUDNN_TYPE_BOOLEAN, virtual)
        .finalize()
    )


class Engine:
    """One configuration of one engine. It may still turn out not to support the graph."""

    def __init__(self, graph: Graph, config: Descriptor, place: str) -> None:
        self.graph = graph
        #: Where cuDNN lists it, which tells one engine's configurations apart.
        self.place = place
        self._config = config

    @functools.cached_property
    def _engine(self) -> Descriptor:
        attribute = c.CUDNN_ATTR_ENGINECFG_ENGINE
        return self._config.get_descriptors(attribute, c.CUDNN_BACKEND_ENGINE_DESCRIPTOR)[0]

    @property
    def index(self) -> int:
        """The engine's number, among those for this kind of graph."""
        return int(self._engine.get(c.CUDNN_ATTR_ENGINE_GLOBAL_INDEX, c.CUDNN_TYPE_INT64)[0])

    @property
    def notes(self) -> frozenset[NumericalNote]:
        """How the engine computes. Notes that are newer than these bindings are left out."""
        found = self._engine.get(
            c.CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, c.CUDNN_TYPE_NUMERICAL_NOTE, 32
        )
        return frozenset(note for note in NumericalNote if note in found)

    @property
    def compiles_at_run_time(self) -> bool:
        """Whether building a plan runs NVRTC."""
        found = self._engine.get(c.CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, c.CUDNN_TYPE_BEHAVIOR_NOTE, 32)
        return c.CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION in found

    @property
    def uses_clusters(self) -> bool:
        """Whether its kernels run as thread block clusters, as those written for Hopper do."""
        return c.CUDNN_KNOB_TYPE_TILE_CGA_M in self._knobs()

    @property
    def is_fixed(self) -> bool:
        """Whether its workspace is all that can be chosen."""
        return self._knobs() == [c.CUDNN_KNOB_TYPE_WORKSPACE]

    @property
    def tiling(self) -> tuple[int, int] | None:
        """Its numbers for the size of a tile and the way to index, if that is all to choose."""
        choices, knobs = self._choices(), (c.CUDNN_KNOB_TYPE_TILE_SIZE, c.CUDNN_KNOB_TYPE_IDX_MODE)
        return (choices[knobs[0]], choices[knobs[1]]) if choices.keys() == set(knobs) else None

    def _choices(self) -> dict[int, int]:
        attribute, kind = (
            c.CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
            c.CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
        )
        chosen = self._config.get_descriptors(attribute, kind, len(self._knobs()))
        knobs = (k.get(c.CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, c.CUDNN_TYPE_KNOB_TYPE) for k in chosen)
        values = (k.get(c.CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, c.CUDNN_TYPE_INT64) for k in chosen)
        return {knob: value for (knob,), (value,) in zip(knobs, values, strict=True)}

    def _knobs(self) -> list[int]:
        attribute, kind = c.CUDNN_ATTR_ENGINE_KNOB_INFO, c.CUDNN_BACKEND_KNOB_INFO_DESCRIPTOR
        return [
            knob.get(c.CUDNN_ATTR_KNOB_INFO_TYPE, c.CUDNN_TYPE_KNOB_TYPE)[0]
            for knob in self._engine.get_descriptors(attribute, kind)
        ]

    def build(self) -> ExecutionPlan:
        """Make the plan, or raise the `CudnnError` that says why not."""
        plan, target = Descriptor(c.CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR), self.graph.target
        if isinstance(target, Handle):
            plan.link(c.CUDNN_ATTR_EXECUTION_PLAN_HANDLE, target)
        plan.link(c.CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, self._config).finalize()
        return ExecutionPlan(plan, self.graph.tensors)


class ExecutionPlan:
    """A built engine. Only one thread may use it at a time."""

    def __init__(self, plan: Descriptor, tensors: int) -> None:
        self._plan = plan
        self._ptr = plan.ptr
        self._uids = range(1, tensors + 1)
        self._packs: dict[tuple[int, ...], Descriptor] = {}
        attribute = c.CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE
        self.workspace_bytes: int = plan.get(attribute, c.CUDNN_TYPE_INT64)[0]

    def saved(self) -> bytes:
        """Return the plan as JSON, with any kernel that was compiled for it."""
        return self._plan.get_text(c.CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION)

    def execute(self, handle: int, pointers: tuple[int, ...]) -> None:
        """Queue the work. `pointers` are the tensors' addresses, then the workspace's."""
        pack = self._packs.get(pointers)
        if pack is None:
            if len(self._packs) >= _PACKS_PER_PLAN:
                del self._packs[next(iter(self._packs))]
            pack = self._packs[pointers] = self._pack(pointers[:-1], pointers[-1])
        lib.cudnnBackendExecute(handle, self._ptr, pack._ptr)

    def _pack(self, tensors: Sequence[int], workspace: int) -> Descriptor:
        return (
            Descriptor(c.CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
            .set_ints(c.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, *self._uids)
            .set(c.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, c.CUDNN_TYPE_VOID_PTR, *tensors)
            .set(c.CUDNN_ATTR_VARIANT_PACK_WORKSPACE, c.CUDNN_TYPE_VOID_PTR, workspace)
            .finalize()
        )
