"""A graph's tensors and its list of nodes. Nothing calls cuDNN before `Graph._descriptor`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dnnbind._core.arguments import Shape, integer, integers, real
from dnnbind._core.dtypes import BOOL, FLOAT32, FLOAT64, DType, as_dtype
from dnnbind._core.layout import Layout, axis_order, is_channels_last, layout_strides
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, check_size, make_spec, packed_spec
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._backend import Descriptor, Target
from dnnbind.bindings.cudnn._errata import ConvolutionTraits
from dnnbind.bindings.cudnn._generated import PointwiseMode
from dnnbind.bindings.cudnn._graph.tensors import Axes, GraphTensor, Storage, describe
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._library import DATA_TYPES, data_type
from dnnbind.errors import NotSupportedError

INT32: DType = as_dtype("int32")
_COMPUTE_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32")
_MAX_RANK = 8
POINTWISE = raw.CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR
REDUCTION = raw.CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR
MATMUL = raw.CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR
RESHAPE = raw.CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR
RNG = raw.CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR
RESAMPLE = raw.CUDNN_BACKEND_OPERATION_RESAMPLE_FWD_DESCRIPTOR


class Node(NamedTuple):
    """An operation. Its tensors are keyed by their attributes."""

    kind: int
    inputs: dict[int, GraphTensor]
    outputs: dict[int, GraphTensor]
    #: Sets the other attributes of the operation's descriptor.
    configure: Callable[[Descriptor, Axes], object]
    #: An input whose axes are (N, C, ...), if the operation is about images.
    image: GraphTensor | None = None
    #: The dtype of the factors, if it is a product that tensor cores could compute.
    multiplies: DType | None = None
    convolution: ConvolutionTraits | None = None
    #: That of a pointwise operation.
    mode: PointwiseMode | None = None

    @property
    def result(self) -> GraphTensor:
        """The first output. Only a norm has others."""
        return next(iter(self.outputs.values()))


class Graph:
    """What all kinds of node share."""

    def __init__(self, handle: Target, compute_dtype: Any = "float32") -> None:
        if not isinstance(handle, Handle | Descriptor):
            raise TypeError(f"handle must be a cudnn.Handle, not {type(handle).__name__}")
        self._target, self._compute = handle, as_dtype(compute_dtype)
        data_type(self._compute, _COMPUTE_DTYPES)
        self._nodes: list[Node] = []
        #: All of them, by name.
        self._tensors: dict[str, GraphTensor] = {}
        #: The inputs and outputs, in the order of their declaration.
        self._declared: list[GraphTensor] = []
        #: Results that an engine's pattern has, although nothing reads them.
        self._unread: set[GraphTensor] = set()
        #: The tensors whose strides their node reads, so that they need not be like the others.
        self._strided: set[GraphTensor] = set()
        #: The input of a norm over the fastest axes, which cuDNN must see in memory order.
        self._rows: GraphTensor | None = None
        #: Whether the order of some sum varies, although no engine's notes say so.
        self._adds_atomically = False

    def tensor(
        self,
        shape: Sequence[int],
        dtype: Any = "float32",
        layout: Layout | str | None = None,
        strides: Sequence[int] | None = None,
        *,
        alignment: int = FULL_ALIGNMENT,
        name: str | None = None,
    ) -> GraphTensor:
        """Declare an input. It is row-major, unless it has a `layout`, or `strides` in elements.

        Its address must be a multiple of `alignment` bytes. Most engines need 16.
        """
        self._check_open()
        name = self._free_name(name, "input")
        spec = _spec(name, checked_shape(name, shape), dtype, layout, strides, alignment)
        self._declared.append(tensor := self._new(name, spec, Storage.INPUT))
        return tensor

    def scalar(self, value: float, dtype: Any = None, *, name: str | None = None) -> GraphTensor:
        """Declare a number that is passed by value. `Plan.execute` may be given another one.

        `dtype` is float32, float64, int32 or int64; by default, the graph's float type.
        """
        self._check_open()
        name = self._free_name(name, "scalar")
        dtype = self._float_dtype if dtype is None else as_dtype(dtype)
        data_type(dtype, ("float32", "float64", "int32", "int64"))
        value = scalar_value(name, value, dtype)
        tensor = self._new(name, packed_spec((), dtype, None), Storage.SCALAR)
        tensor._value = value
        return tensor

    def output(
        self,
        tensor: GraphTensor,
        dtype: Any = None,
        layout: Layout | str | None = None,
        strides: Sequence[int] | None = None,
        *,
        alignment: int = FULL_ALIGNMENT,
        name: str | None = None,
    ) -> GraphTensor:
        """Send a result to memory, as `dtype`, and return it. Other nodes may still read it.

        It keeps the dtype and the strides that it has, unless others are given.
        """
        self._check(tensor=tensor)
        if tensor._storage not in (Storage.VIRTUAL, Storage.WORKSPACE):
            raise ValueError(
                f"{tensor} is in memory already; to copy it, use pointwise('IDENTITY', ...)"
            )
        name = tensor.name if name in (None, tensor.name) else self._free_name(name, "output")
        if layout is None and strides is None:
            layout, strides = tensor.layout, tensor.strides
        dtype = tensor.dtype if dtype is None else dtype
        spec = _spec(name, tensor.shape, dtype, layout, strides, alignment)
        if spec.overlaps_itself:
            raise ValueError(f"tensor {name!r} cannot be written with the strides {spec.strides}")
        if tensor._keeps_strides and not spec.has_strides(tensor.strides):
            raise ValueError(f"{tensor} must keep its strides {tensor.strides}")
        if tensor._is_final and spec.dtype != tensor.dtype:
            raise ValueError(f"{tensor} must keep its dtype")
        if spec.dtype == BOOL:
            check_bool(tensor)
        self._tensors[name] = self._tensors.pop(tensor.name)
        tensor._name, tensor._spec, tensor._storage = name, spec, Storage.OUTPUT
        self._declared.append(tensor)
        return tensor

    @property
    def _float_dtype(self) -> DType:
        return FLOAT64 if self._compute == FLOAT64 else FLOAT32

    def _check_open(self) -> None:
        if "_descriptor" in vars(self):
            raise ValueError("this graph has been given to cuDNN, and cannot be changed")

    def _check(self, **tensors: Any) -> None:
        """Raise unless the graph can still take a node on these arguments."""
        self._check_open()
        for role, tensor in tensors.items():
            if not isinstance(tensor, GraphTensor):
                raise TypeError(
                    f"{role} must be a tensor of this graph, not {type(tensor).__name__}; "
                    "declare it with tensor(), and give its memory to the plan"
                )
            if self._tensors.get(tensor.name) is not tensor:
                raise ValueError(f"{role} is {tensor}, which belongs to another graph")

    def _free_name(self, name: str | None, stem: str) -> str:
        if name is None:
            names = (f"{stem}_{n}" for n in range(len(self._tensors) + 1))
            return next(each for each in names if each not in self._tensors)
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        if name in self._tensors:
            raise ValueError(f"this graph has a tensor {name!r} already")
        return name

    def _new(self, name: str, spec: Spec, storage: Storage) -> GraphTensor:
        return self._tensors.setdefault(name, GraphTensor(name, spec, storage))

    def _result(self, stem: str, spec: Spec, storage: Storage = Storage.VIRTUAL) -> GraphTensor:
        return self._new(self._free_name(None, stem), spec, storage)

    def _view(self, tensor: GraphTensor, shape: Shape, strides: Shape) -> GraphTensor:
        """Return the elements of an input under another shape. This takes no node."""
        view = self._result("view", tensor._spec.restrided(shape, strides), Storage.VIEW)
        view._base = tensor._base or tensor
        return view

    def _operands(self) -> Iterator[GraphTensor]:
        for node in self._nodes:
            yield from (*node.inputs.values(), *node.outputs.values())

    @property
    def _real(self) -> list[GraphTensor]:
        """The tensors that a launch needs an address for, in the order of their uids from 1."""
        used = dict.fromkeys(self._operands())
        ordered = dict.fromkeys(each for each in self._declared if each in used) | used
        return [each for each in ordered if each._storage is not Storage.VIRTUAL]

    @functools.cached_property
    def _descriptor(self) -> Descriptor:
        """The finalized graph. Nothing can be added afterwards."""
        self._check_complete()
        self._fold_reshapes()
        axes = self._axes()
        tensors = dict.fromkeys([*self._real, *self._operands()])
        described = {each: describe(each, uid, axes) for uid, each in enumerate(tensors, 1)}
        operations = []
        for node in self._nodes:
            node.configure(operation := Descriptor(node.kind), axes)
            for attribute, tensor in (node.inputs | node.outputs).items():
                operation.link(attribute, described[tensor])
            operations.append(operation.finalize())
        graph = Descriptor(raw.CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        graph.link_gpu(self._target, raw.CUDNN_ATTR_OPERATIONGRAPH_HANDLE, None)
        return graph.link(raw.CUDNN_ATTR_OPERATIONGRAPH_OPS, *operations).finalize()

    def _check_complete(self) -> None:
        if not any(each._storage is Storage.OUTPUT for each in self._declared):
            raise ValueError("this graph has no output; pass a result to output()")
        read = {each for node in self._nodes for each in node.inputs.values()} | self._unread
        for tensor in self._operands():
            if tensor._storage is Storage.VIRTUAL and tensor not in read:
                raise ValueError(f"nothing reads {tensor}; pass it to output(), or leave it out")
        for tensor in (each for node in self._nodes for each in node.inputs.values()):
            if tensor._is_final:
                raise ValueError(f"cuDNN runs no node after {tensor}; read it in another graph")

    def _fold_reshapes(self) -> None:
        """Write a result straight into the output that reshapes it. Few engines have that node."""
        read = {each for node in self._nodes for each in node.inputs.values()}
        for node in self._nodes[::-1]:
            if node.kind == RESHAPE:
                (x,), (y,) = node.inputs.values(), node.outputs.values()
                is_final = y not in read and y._storage is Storage.OUTPUT
                if is_final and x._storage is Storage.VIRTUAL:
                    x._spec = y._spec.restrided(x.shape, x.strides)
                    x._storage, x._base = Storage.VIEW, y
                    self._nodes.remove(node)

    def _axes(self) -> Axes:
        rank = max(len(each.shape) for each in self._operands())
        images = [node.image for node in self._nodes if node.image]
        for image in images:
            if len(image.shape) != rank:
                raise NotSupportedError(
                    f"cuDNN cannot have the image {image} in one graph with a tensor of {rank} axes"
                )
        if images:
            return Axes.for_images(images[0]._spec)
        if self._rows:
            return Axes.in_memory_order(self._rows._spec, rank)
        specs, kinds = [each._spec for each in self._operands()], [n.kind for n in self._nodes]
        others = [kind for kind in kinds if kind not in (POINTWISE, REDUCTION)]
        merge = all(n.mode is not PointwiseMode.GEN_INDEX for n in self._nodes)  # it needs its axis
        if not others:
            return Axes.for_elementwise(specs, rank, merge=merge and REDUCTION in kinds)
        return Axes.for_matrices(specs, rank, merge=merge and others == [MATMUL])


def checked_shape(name: str, shape: Any) -> Shape:
    """Return the shape that was given for a tensor."""
    sizes = integers(f"the shape of {name!r}", shape)
    if len(sizes) > _MAX_RANK or min(sizes, default=1) < 1:
        raise ValueError(
            f"tensor {name!r} has the shape {sizes}; cuDNN takes up to {_MAX_RANK} axes, "
            "and no empty tensor"
        )
    return sizes


def check_bool(tensor: GraphTensor) -> None:
    """Raise unless a tensor is bool. cuDNN would convert a number as if to int8."""
    if tensor.dtype != BOOL:
        raise ValueError(f"{tensor} is no bool; pointwise('CMP_NEQ', x, 0) makes one")


def scalar_value(name: str, value: Any, dtype: DType) -> float:
    """Return a number that a scalar of `dtype` can hold."""
    if dtype.kind == "f":
        return real(f"scalar {name!r}", value)
    limit = 1 << 8 * dtype.itemsize - 1
    return integer(f"scalar {name!r}", value, -limit, limit - 1)


def _spec(name: str, shape: Shape, dtype: Any, layout: Any, strides: Any, alignment: Any) -> Spec:
    dtype = as_dtype(dtype)
    if dtype.name not in DATA_TYPES:
        raise ValueError(f"tensor {name!r} is {dtype}, but cuDNN has {', '.join(DATA_TYPES)}")
    check_size(f"tensor {name!r} of shape", shape, dtype)
    try:
        channels_last = None if layout is None else is_channels_last(layout, len(shape))
    except ValueError as error:
        raise ValueError(f"tensor {name!r}: {error}") from None
    if strides is None:
        strides, channels_last = layout_strides(shape, bool(channels_last)), bool(channels_last)
    steps = integers(f"the strides of {name!r}", strides)
    if len(steps) != len(shape) or any(n > 1 > s for n, s in zip(shape, steps, strict=True)):
        raise ValueError(
            f"tensor {name!r} of shape {shape} needs a positive stride for each axis, not {steps}; "
            "to repeat it along an axis, give that the size 1"
        )
    alignment = integer("alignment", alignment, 1)
    if alignment & (alignment - 1) or alignment < dtype.itemsize:
        raise ValueError(
            f"the alignment of tensor {name!r} must be a power of two, and at least "
            f"{dtype.itemsize}, not {alignment}"
        )
    steps = tuple(max(step, 1) for step in steps)
    spec = make_spec(shape, steps, dtype, None, alignment, channels_last)
    if channels_last is not None and spec.order != axis_order(len(shape), channels_last):
        raise ValueError(f"tensor {name!r} has the strides {steps}, which are not {layout}")
    return spec
