"""The values of a graph, and how cuDNN is told of them."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Collection
from typing import NamedTuple

from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import BOOL, DType
from dnnbind._core.layout import Layout
from dnnbind._core.spec import Spec, make_spec
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._backend import Descriptor
from dnnbind.bindings.cudnn._library import DATA_TYPES, data_type

_ROW = (-3, -2, -4, -1)


class Storage(enum.StrEnum):
    """Where the elements of a tensor are."""

    INPUT = "input"
    OUTPUT = "output"
    #: In registers or shared memory, or wherever else the engine likes.
    VIRTUAL = "virtual"
    #: A result that the engines must write to memory, and that the caller has not asked for.
    WORKSPACE = "workspace"
    #: One value on the host, which a launch copies into the kernel's parameters.
    SCALAR = "scalar"
    #: An input or an output, under another shape and other strides.
    VIEW = "view"


class GraphTensor:
    """A value in an `OperationGraph`, which makes it. It is a key for `Plan.execute`."""

    def __init__(self, name: str, spec: Spec, storage: Storage) -> None:
        self._name, self._spec, self._storage = name, spec, storage
        #: The value of a scalar, or the probability of a 1 in Bernoulli's distribution.
        self._value: float = 0
        #: The tensor that a view is of.
        self._base: GraphTensor | None = None
        #: Whether a node relies on the strides, so that `output` must not change them.
        self._keeps_strides = False
        #: Whether the engines write it as it is: they neither convert it, nor run a node after it.
        self._is_final = False

    @property
    def name(self) -> str:
        """What errors call it, and another key for `Plan.execute`."""
        return self._name

    @property
    def shape(self) -> Shape:
        """The sizes. Those of images are (N, C, ...) in either layout."""
        return self._spec.shape

    @property
    def strides(self) -> Shape:
        """The strides, in elements."""
        return self._spec.strides

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._spec.dtype

    @property
    def layout(self) -> Layout | None:
        """The layout that has these strides, if there is one."""
        return self._spec.layout

    @property
    def nbytes(self) -> int:
        """The memory that it spans, gaps included."""
        return self._spec.reach[1]

    def __repr__(self) -> str:
        return f"<tensor {self._name!r}: {self._spec}>"


class Axes(NamedTuple):
    """The axes that cuDNN sees. It wants all tensors of a graph to have the same number."""

    #: For each, the tensors' axis, counted from the end. One that a tensor lacks has the size 1.
    order: Shape
    #: The layout of the graph's images; ``None`` if it has none.
    channels_last: bool | None = None
    #: Axes that it sees as one, in the place of the last.
    merged: Shape = ()

    @classmethod
    def for_images(cls, image: Spec) -> Axes:
        """A 1-D image becomes a single row, for which there are far more engines."""
        rank = len(image.shape)
        return cls(_ROW if rank == 3 else tuple(range(-rank, 0)), image.channels_last)

    @classmethod
    def in_memory_order(cls, spec: Spec, rank: int) -> Axes:
        """Those in which a packed tensor is row-major."""
        own = [axis - len(spec.shape) for axis in spec.order]
        return cls((*range(-max(rank, 3), -len(own)), *own), False)

    @classmethod
    def for_elementwise(cls, specs: Collection[Spec], rank: int, *, merge: bool) -> Axes:
        """Any order will do for a graph of pointwise nodes and reductions; cuDNN wants NHWC.

        It reduces over C or over all the rest, so with `merge` C takes in the axes next to it.
        """
        largest = max(specs, key=lambda spec: spec.size)
        slowest, *others, fastest = order = cls.in_memory_order(largest, max(rank, 4)).order
        runs = (order[start:] for start in range(len(order)))
        merged = next(run for run in runs if _act_as_one(specs, run)) if merge else ()
        return cls((slowest, fastest, *others), True, merged if merged != order else ())

    @classmethod
    def for_matrices(cls, specs: Collection[Spec], rank: int, *, merge: bool) -> Axes:
        """A single product has one batch axis, which with `merge` may stand for several."""
        leading = tuple(range(-rank, -2))
        if merge and _act_as_one(specs, leading):
            return cls((-3, -2, -1), None, leading)
        return cls(tuple(range(-max(rank, 3), 0)))

    @property
    def adds_row(self) -> bool:
        return self.order == _ROW

    def seen(self, spec: Spec) -> Spec:
        """Return what cuDNN is told of a tensor.

        The strides of size-1 axes mean nothing, but cuDNN reads an image's layout from them.
        """
        absent = 1, spec.reach[1] // spec.dtype.itemsize
        own = {axis: (spec.shape[axis], spec.strides[axis]) for axis in range(-len(spec.shape), 0)}
        for slow, fast in itertools.pairwise(self.merged):
            (outer, outer_step), (inner, step) = own.pop(slow, absent), own.get(fast, absent)
            own[fast] = outer * inner, outer_step if inner == 1 < outer else step
        shape = tuple(own.get(axis, absent)[0] for axis in self.order)
        strides = [own.get(axis, absent)[1] for axis in self.order]
        fields = spec.dtype, None, spec.alignment, self.channels_last
        if self.channels_last is not None:
            step = 1
            for axis in reversed(make_spec(shape, tuple(strides), *fields).order):
                if shape[axis] == 1:
                    strides[axis] = step
                step = strides[axis] * shape[axis]
        return make_spec(shape, tuple(strides), *fields)


def _act_as_one(specs: Collection[Spec], axes: Shape) -> bool:
    """Tell whether each tensor is broadcast along all these axes, or walks them with one stride."""
    walks = set()
    for spec in specs:
        own = [axis for axis in axes if -axis <= len(spec.shape) and spec.shape[axis] > 1]
        pairs = itertools.pairwise(own)
        if any(spec.strides[slow] != spec.strides[fast] * spec.shape[fast] for slow, fast in pairs):
            return False
        walks.add(tuple((axis, spec.shape[axis]) for axis in own))
    return len(walks - {()}) <= 1


def describe(tensor: GraphTensor, uid: int, axes: Axes) -> Descriptor:
    """Return the finalized descriptor of a tensor."""
    spec, storage = axes.seen(tensor._spec), tensor._storage
    # cuDNN's own booleans are single bits in memory.
    is_bytes = spec.dtype == BOOL and storage is not Storage.VIRTUAL
    kind = raw.CUDNN_DATA_INT8 if is_bytes else data_type(spec.dtype, DATA_TYPES)
    return (
        Descriptor(raw.CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .set(raw.CUDNN_ATTR_TENSOR_DATA_TYPE, raw.CUDNN_TYPE_DATA_TYPE, kind)
        .set_ints(raw.CUDNN_ATTR_TENSOR_DIMENSIONS, *spec.shape)
        .set_ints(raw.CUDNN_ATTR_TENSOR_STRIDES, *spec.strides)
        .set_ints(raw.CUDNN_ATTR_TENSOR_UNIQUE_ID, uid)
        .set_ints(raw.CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, spec.alignment)
        .set(raw.CUDNN_ATTR_TENSOR_IS_VIRTUAL, raw.CUDNN_TYPE_BOOLEAN, storage is Storage.VIRTUAL)
        .set(raw.CUDNN_ATTR_TENSOR_IS_BY_VALUE, raw.CUDNN_TYPE_BOOLEAN, storage is Storage.SCALAR)
        .finalize()
    )
