"""The classic tensor, filter and convolution descriptors. They need no GPU."""

from __future__ import annotations

import ctypes
import math
from typing import Any, Self

import numpy as np

from dnnbind._core.arguments import Shape, flag, integer, integers
from dnnbind._core.dtypes import FLOATS, DType, accumulator_dtype, as_dtype, is_half
from dnnbind._core.geometry import Conv2dParam
from dnnbind._core.layout import Layout, is_channels_last, layout_strides
from dnnbind.bindings._library import create_handle
from dnnbind.bindings._owner import Owner
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._library import data_type, dtype_of

_MAX_RANK = 8
# cuDNN's classic setters refuse its other types, float8 among them.
_FILTER_DTYPES = (*FLOATS, "int8", "uint8")
_TENSOR_DTYPES = (*_FILTER_DTYPES, "int32")


def require_descriptor(name: str, descriptor: Any, kind: type[Owner]) -> None:
    """Raise unless `descriptor` is of this kind. cuDNN would read any other as if it were."""
    if not isinstance(descriptor, kind):
        raise TypeError(f"{name} must be a cudnn.{kind.__name__}, not {type(descriptor).__name__}")


def c_ints(name: str, values: Shape) -> ctypes.Array[ctypes.c_int]:
    """Return `values` as a C array."""
    # ctypes would drop the high bits without a word.
    if any(abs(value) >= 2**31 for value in values):
        raise ValueError(f"{name} {values} does not fit the 32 bits of cuDNN's classic API")
    return (ctypes.c_int * len(values))(*values)


def _shape(shape: Any) -> Shape:
    sizes = integers("shape", shape)
    if not 3 <= len(sizes) <= _MAX_RANK:
        raise ValueError(f"shape must have 3 to {_MAX_RANK} axes, not {sizes}; add axes of size 1")
    return sizes


def _per_axis(**named: Any) -> dict[str, Shape]:
    """Return one entry per spatial axis for each. An int, or a default, fits any number of axes."""
    axes = {name: integers(name, value) for name, value in named.items()}
    given = {
        len(value)
        for name, value in axes.items()
        if np.iterable(named[name]) and value != ((0, 0) if name == "padding" else (1, 1))
    }
    if len(given) > 1:
        raise ValueError(f"each of {axes} needs one entry per spatial axis")
    rank = given.pop() if given else 2
    return {name: value if len(value) == rank else value[:1] * rank for name, value in axes.items()}


class TensorDescriptor(Owner):
    """Describes a tensor. `shape` is (N, C, ...) in either layout.

    `dtype` is one of the four floats, int8, uint8 or int32. `strides`, in elements, replace the
    layout's. The attributes are read back from cuDNN.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: Any = "float32",
        layout: Layout | str = "NCHW",
        strides: Shape | None = None,
    ) -> None:
        sizes, kind = _shape(shape), data_type(as_dtype(dtype), _TENSOR_DTYPES)
        if strides is None:
            strides = layout_strides(sizes, is_channels_last(layout, min(len(sizes), 5)))
        steps = integers("strides", strides)
        if len(steps) != len(sizes):
            raise ValueError(f"strides {steps} must have one entry per axis of shape {sizes}")
        arrays = c_ints("shape", sizes), c_ints("strides", steps)
        self._own(create_handle(raw.cudnnCreateTensorDescriptor), raw.cudnnDestroyTensorDescriptor)
        raw.cudnnSetTensorNdDescriptor(self.ptr, kind, len(sizes), *arrays)

    def _read(self) -> tuple[int, Shape, Shape]:
        kind, rank = ctypes.c_int(), ctypes.c_int()
        shape, strides = (ctypes.c_int * _MAX_RANK)(), (ctypes.c_int * _MAX_RANK)()
        raw.cudnnGetTensorNdDescriptor(self.ptr, _MAX_RANK, kind, rank, shape, strides)
        return kind.value, tuple(shape[: rank.value]), tuple(strides[: rank.value])

    @property
    def dtype(self) -> DType:
        """The element type."""
        return dtype_of(self._read()[0])

    @property
    def shape(self) -> Shape:
        """The sizes, as (N, C, ...)."""
        return self._read()[1]

    @property
    def strides(self) -> Shape:
        """The strides, in elements."""
        return self._read()[2]

    @property
    def nbytes(self) -> int:
        """The memory that the tensor spans, gaps included."""
        size = ctypes.c_size_t()
        raw.cudnnGetTensorSizeInBytes(self.ptr, size)
        return size.value


class FilterDescriptor(Owner):
    """Describes a packed filter. `shape` is (K, C / groups, ...) in either layout.

    `dtype` is one of the four floats, int8 or uint8.
    """

    def __init__(self, shape: Shape, dtype: Any = "float32", layout: Layout | str = "NCHW") -> None:
        sizes, kind = _shape(shape), data_type(as_dtype(dtype), _FILTER_DTYPES)
        last = is_channels_last(layout, min(len(sizes), 5))
        order = raw.CUDNN_TENSOR_NHWC if last else raw.CUDNN_TENSOR_NCHW
        array = c_ints("shape", sizes)
        self._own(create_handle(raw.cudnnCreateFilterDescriptor), raw.cudnnDestroyFilterDescriptor)
        raw.cudnnSetFilterNdDescriptor(self.ptr, kind, order, len(sizes), array)

    def _read(self) -> tuple[int, int, Shape]:
        kind, order, rank = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        shape = (ctypes.c_int * _MAX_RANK)()
        raw.cudnnGetFilterNdDescriptor(self.ptr, _MAX_RANK, kind, order, rank, shape)
        return kind.value, order.value, tuple(shape[: rank.value])

    @property
    def dtype(self) -> DType:
        """The element type."""
        return dtype_of(self._read()[0])

    @property
    def shape(self) -> Shape:
        """The sizes, as (K, C / groups, ...)."""
        return self._read()[2]

    @property
    def strides(self) -> Shape:
        """The strides that the layout implies, in elements."""
        _, order, shape = self._read()
        return layout_strides(shape, order == raw.CUDNN_TENSOR_NHWC)

    @property
    def nbytes(self) -> int:
        """The memory that the filter takes."""
        return math.prod(self.shape) * self.dtype.itemsize


class ConvolutionDescriptor(Owner):
    """Describes a cross-correlation, or with `flip` a true convolution.

    `padding`, `stride` and `dilation` are an int, or one per spatial axis. `dtype` is the data's:
    half types are computed in float32, on tensor cores. float32 uses those only with `tf32`.
    """

    def __init__(
        self,
        padding: Shape | int = (0, 0),
        stride: Shape | int = (1, 1),
        dilation: Shape | int = (1, 1),
        groups: int = 1,
        dtype: Any = "float32",
        flip: bool = False,
        tf32: bool = False,
    ) -> None:
        axes = _per_axis(padding=padding, stride=stride, dilation=dilation)
        rank = len(axes["padding"])
        pads, strides, dilations = (c_ints(name, value) for name, value in axes.items())
        groups = c_ints("groups", (integer("groups", groups, 1),))[0]
        self._dtype = as_dtype(dtype)
        data_type(self._dtype)
        mode = raw.CUDNN_CONVOLUTION if flag("flip", flip) else raw.CUDNN_CROSS_CORRELATION
        tensor_cores = flag("tf32", tf32) or is_half(self._dtype)
        self._math = raw.CUDNN_TENSOR_OP_MATH if tensor_cores else raw.CUDNN_FMA_MATH
        self._own(
            create_handle(raw.cudnnCreateConvolutionDescriptor),
            raw.cudnnDestroyConvolutionDescriptor,
        )
        compute = data_type(accumulator_dtype(self._dtype))
        raw.cudnnSetConvolutionNdDescriptor(self.ptr, rank, pads, strides, dilations, mode, compute)
        raw.cudnnSetConvolutionGroupCount(self.ptr, groups)
        raw.cudnnSetConvolutionMathType(self.ptr, self._math)

    @classmethod
    def from_param(
        cls,
        param: Conv2dParam,
        groups: int = 1,
        dtype: Any = "float32",
        flip: bool = False,
        tf32: bool = False,
    ) -> Self:
        """Describe the 2-D convolution of a `Conv2dParam`."""
        padding, dilation = (param.pad_h, param.pad_w), (param.dilation_h, param.dilation_w)
        return cls(padding, (param.u, param.v), dilation, groups, dtype, flip, tf32)

    def output_shape(self, xd: TensorDescriptor, wd: FilterDescriptor) -> Shape:
        """Return the shape of the forward result, as cuDNN computes it."""
        rank = len(xd.shape)
        shape = (ctypes.c_int * rank)()
        raw.cudnnGetConvolutionNdForwardOutputDim(self.ptr, xd.ptr, wd.ptr, rank, shape)
        return tuple(shape)
