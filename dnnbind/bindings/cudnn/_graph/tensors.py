"""The values of a graph, and how cuDNN is told of them."""

from __future__ import annotations

import enum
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
        #: Whether another node relies on these, so that `output` must not change them.
        self._keeps_strides = self._keeps_dtype = False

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
    def for_elementwise(cls, largest: Spec, rank: int) -> Axes:
        """Any order will do for a graph of pointwise nodes and reductions; cuDNN wants NHWC."""
        slowest, *others, fastest = cls.in_memory_order(largest, max(rank, 4)).order
        return cls((slowest, fastest, *others), True)

    @property
    def adds_row(self) -> bool:
        return self.order == _ROW

    def seen(self, spec: Spec) -> Spec:
        """Return what cuDNN is told of a tensor.

        The strides of size-1 axes mean nothing, but cuDNN reads an image's layout from them.
        """
        rank, span = len(spec.shape), spec.reach[1] // spec.dtype.itemsize
        shape = tuple(spec.shape[axis] if -axis <= rank else 1 for axis in self.order)
        strides = [spec.strides[axis] if -axis <= rank else span for axis in self.order]
        fields = spec.dtype, None, spec.alignment, self.channels_last
        if self.channels_last is not None:
            step = 1
            for axis in reversed(make_spec(shape, tuple(strides), *fields).order):
                if shape[axis] == 1:
                    strides[axis] = step
                step = strides[axis] * shape[axis]
        return make_spec(shape, tuple(strides), *fields)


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
