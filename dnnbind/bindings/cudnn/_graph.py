"""cuDNN's operation graphs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import DType
from dnnbind._core.layout import packed_strides
from dnnbind._core.spec import FULL_ALIGNMENT, Spec
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._backend import Descriptor, Target
from dnnbind.bindings.cudnn._generated import PointwiseMode, ReductionMode
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._library import data_type

# The kind of operation, then its attributes for x, w, y, the window, alpha and beta.
_CONVOLUTIONS = {
    "fprop": (
        raw.CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
    ),
    "dgrad": (
        raw.CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
    ),
    "wgrad": (
        raw.CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
    ),
}
# A pointwise operation's attributes for its inputs, then for its result.
_POINTWISE = (
    (
        raw.CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
        raw.CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
        raw.CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
    ),
    raw.CUDNN_ATTR_OPERATION_POINTWISE_YDESC,
)
_POINTWISE_GRADIENT = (
    (raw.CUDNN_ATTR_OPERATION_POINTWISE_DYDESC, raw.CUDNN_ATTR_OPERATION_POINTWISE_XDESC),
    raw.CUDNN_ATTR_OPERATION_POINTWISE_DXDESC,
)


@dataclasses.dataclass(eq=False)
class GraphTensor:
    """A value in a graph. It is virtual, and never reaches memory, unless it has a `uid`."""

    shape: Shape
    strides: Shape
    data_type: int
    alignment: int = FULL_ALIGNMENT
    uid: int | None = None


class ConvolutionWindow(NamedTuple):
    """How a filter moves, with an entry per spatial axis. cuDNN infers groups from the shapes."""

    stride: Shape
    padding: Sequence[tuple[int, int]]
    dilation: Shape
    flip: bool = False


class _Node(NamedTuple):
    operation: Descriptor
    #: By their attributes. They are linked last, when it is known which are virtual.
    tensors: dict[int, GraphTensor]


class OperationGraph:
    """Operations on tensors, computed in `dtype`, for the GPU that `target` stands for.

    Each operation returns a virtual tensor, which `output` sends to memory. A plan takes its
    pointers in the order of the `input` and `output` calls.
    """

    def __init__(self, target: Target, dtype: DType) -> None:
        self.target = target
        self.real_tensors = 0
        self._compute = data_type(dtype)
        self._nodes: list[_Node] = []

    def input(self, spec: Spec) -> GraphTensor:
        """Declare a tensor that is read from memory."""
        return self.output(self._virtual(spec.shape, spec.strides), spec)

    def output(self, tensor: GraphTensor, spec: Spec) -> GraphTensor:
        """Give a virtual tensor memory of this spec. Other operations may still read it."""
        self._check_open()
        if tensor.uid is not None or tensor.shape != spec.shape:
            raise ValueError(f"{spec} cannot hold {tensor}, which must be virtual and of its shape")
        self.real_tensors += 1
        tensor.strides, tensor.data_type = spec.strides, data_type(spec.dtype)
        tensor.alignment, tensor.uid = spec.alignment, self.real_tensors
        return tensor

    def conv_fprop(
        self, x: GraphTensor, w: GraphTensor, like: Spec, window: ConvolutionWindow
    ) -> GraphTensor:
        """Return the convolution. It has the shape and strides of `like`."""
        self._convolve("fprop", x, w, y := self._virtual(like.shape, like.strides), window)
        return y

    def conv_dgrad(
        self, dy: GraphTensor, w: GraphTensor, like: Spec, window: ConvolutionWindow
    ) -> GraphTensor:
        """Return the gradient of a convolution's input."""
        self._convolve("dgrad", dx := self._virtual(like.shape, like.strides), w, dy, window)
        return dx

    def conv_wgrad(
        self, x: GraphTensor, dy: GraphTensor, like: Spec, window: ConvolutionWindow
    ) -> GraphTensor:
        """Return the gradient of a convolution's filter."""
        self._convolve("wgrad", x, dw := self._virtual(like.shape, like.strides), dy, window)
        return dw

    def pointwise(self, mode: PointwiseMode, *inputs: GraphTensor) -> GraphTensor:
        """Return an elementwise operation, with broadcasting. A ``_BWD`` mode takes dy and x."""
        shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
        result = self._virtual_like(next((t for t in inputs if t.shape == shape), inputs[0]), shape)
        if mode.name.startswith(("CMP", "LOGICAL")):
            result.data_type = raw.CUDNN_DATA_BOOLEAN
        settings = (
            Descriptor(raw.CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
            .set(raw.CUDNN_ATTR_POINTWISE_MODE, raw.CUDNN_TYPE_POINTWISE_MODE, mode)
            .set(raw.CUDNN_ATTR_POINTWISE_MATH_PREC, raw.CUDNN_TYPE_DATA_TYPE, self._compute)
        )
        reads, writes = _POINTWISE_GRADIENT if mode.name.endswith("_BWD") else _POINTWISE
        self._add(
            raw.CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
            (raw.CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, settings),
            dict(zip(reads[: len(inputs)], inputs, strict=True)) | {writes: result},
        )
        return result

    def matmul(self, a: GraphTensor, b: GraphTensor) -> GraphTensor:
        """Return the products of (..., M, K) and (..., K, N) matrices, row-major."""
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        result = self._virtual(shape, packed_strides(shape, range(len(shape))))
        settings = Descriptor(raw.CUDNN_BACKEND_MATMUL_DESCRIPTOR)
        settings.set(raw.CUDNN_ATTR_MATMUL_COMP_TYPE, raw.CUDNN_TYPE_DATA_TYPE, self._compute)
        self._add(
            raw.CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
            (raw.CUDNN_ATTR_OPERATION_MATMUL_DESC, settings),
            {
                raw.CUDNN_ATTR_OPERATION_MATMUL_ADESC: a,
                raw.CUDNN_ATTR_OPERATION_MATMUL_BDESC: b,
                raw.CUDNN_ATTR_OPERATION_MATMUL_CDESC: result,
            },
        )
        return result

    def reduction(self, mode: ReductionMode, x: GraphTensor, axes: Shape) -> GraphTensor:
        """Return a reduction over `axes`, which are kept with size 1."""
        result = self._virtual_like(x, tuple(1 if i in axes else n for i, n in enumerate(x.shape)))
        settings = (
            Descriptor(raw.CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
            .set(raw.CUDNN_ATTR_REDUCTION_OPERATOR, raw.CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, mode)
            .set(raw.CUDNN_ATTR_REDUCTION_COMP_TYPE, raw.CUDNN_TYPE_DATA_TYPE, self._compute)
        )
        self._add(
            raw.CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
            (raw.CUDNN_ATTR_OPERATION_REDUCTION_DESC, settings),
            {
                raw.CUDNN_ATTR_OPERATION_REDUCTION_XDESC: x,
                raw.CUDNN_ATTR_OPERATION_REDUCTION_YDESC: result,
            },
        )
        return result

    @functools.cached_property
    def descriptor(self) -> Descriptor:
        """The finalized graph. Nothing can be added afterwards."""
        tensors = dict.fromkeys(each for node in self._nodes for each in node.tensors.values())
        # Virtual ids follow the real ones.
        described = {t: _describe(t, uid) for uid, t in enumerate(tensors, self.real_tensors + 1)}
        for operation, operands in self._nodes:
            for attribute, tensor in operands.items():
                operation.link(attribute, described[tensor])
            operation.finalize()
        graph = Descriptor(raw.CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        if isinstance(self.target, Handle):
            graph.link(raw.CUDNN_ATTR_OPERATIONGRAPH_HANDLE, self.target)
        operations = (node.operation for node in self._nodes)
        return graph.link(raw.CUDNN_ATTR_OPERATIONGRAPH_OPS, *operations).finalize()

    def _convolve(
        self, name: str, x: GraphTensor, w: GraphTensor, y: GraphTensor, window: ConvolutionWindow
    ) -> None:
        mode = raw.CUDNN_CONVOLUTION if window.flip else raw.CUDNN_CROSS_CORRELATION
        before, after = zip(*window.padding, strict=True)
        settings = (
            Descriptor(raw.CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
            .set(raw.CUDNN_ATTR_CONVOLUTION_COMP_TYPE, raw.CUDNN_TYPE_DATA_TYPE, self._compute)
            .set(raw.CUDNN_ATTR_CONVOLUTION_CONV_MODE, raw.CUDNN_TYPE_CONVOLUTION_MODE, mode)
            .set_ints(raw.CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, len(before))
            .set_ints(raw.CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, *before)
            .set_ints(raw.CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, *after)
            .set_ints(raw.CUDNN_ATTR_CONVOLUTION_DILATIONS, *window.dilation)
            .set_ints(raw.CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, *window.stride)
        )
        kind, *attributes, link, alpha, beta = _CONVOLUTIONS[name]
        operation = self._add(kind, (link, settings), dict(zip(attributes, (x, w, y), strict=True)))
        scalar = (
            raw.CUDNN_TYPE_DOUBLE
            if self._compute == raw.CUDNN_DATA_DOUBLE
            else raw.CUDNN_TYPE_FLOAT
        )
        operation.set(alpha, scalar, 1).set(beta, scalar, 0)

    def _add(
        self, kind: int, settings: tuple[int, Descriptor], tensors: dict[int, GraphTensor]
    ) -> Descriptor:
        self._check_open()
        operation = Descriptor(kind).link(settings[0], settings[1].finalize())
        self._nodes.append(_Node(operation, tensors))
        return operation

    def _virtual(self, shape: Shape, strides: Shape) -> GraphTensor:
        return GraphTensor(shape, strides, self._compute)

    def _virtual_like(self, like: GraphTensor, shape: Shape) -> GraphTensor:
        if shape == like.shape:
            return self._virtual(shape, like.strides)
        order = sorted(range(len(shape)), key=lambda axis: -like.strides[axis])
        return self._virtual(shape, packed_strides(shape, order))

    def _check_open(self) -> None:
        if "descriptor" in vars(self):
            raise ValueError("this graph has been finalized, and cannot be changed")


def _describe(tensor: GraphTensor, virtual_uid: int) -> Descriptor:
    return (
        Descriptor(raw.CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .set(raw.CUDNN_ATTR_TENSOR_DATA_TYPE, raw.CUDNN_TYPE_DATA_TYPE, tensor.data_type)
        .set_ints(raw.CUDNN_ATTR_TENSOR_DIMENSIONS, *tensor.shape)
        .set_ints(raw.CUDNN_ATTR_TENSOR_STRIDES, *tensor.strides)
        .set_ints(raw.CUDNN_ATTR_TENSOR_UNIQUE_ID, tensor.uid or virtual_uid)
        .set_ints(raw.CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, tensor.alignment)
        .set(raw.CUDNN_ATTR_TENSOR_IS_VIRTUAL, raw.CUDNN_TYPE_BOOLEAN, tensor.uid is None)
        .finalize()
    )
