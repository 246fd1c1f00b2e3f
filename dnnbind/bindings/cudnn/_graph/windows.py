"""Nodes that move a window over an image: the three convolutions, and resampling."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from dnnbind._core.arguments import Shape, flag, nested
from dnnbind._core.dtypes import FLOAT64
from dnnbind._core.geometry import Geometry, Window, integers_per_axis
from dnnbind._core.problems.conv import Direction
from dnnbind._core.spec import packed_spec
from dnnbind.bindings._arguments import member
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._backend import Descriptor
from dnnbind.bindings.cudnn._errata import ConvolutionTraits
from dnnbind.bindings.cudnn._generated import ResampleMode
from dnnbind.bindings.cudnn._graph.base import RESAMPLE, Graph, Node, checked_shape
from dnnbind.bindings.cudnn._graph.matrices import product_dtype
from dnnbind.bindings.cudnn._graph.tensors import Axes, GraphTensor
from dnnbind.bindings.cudnn._library import DATA_TYPES, data_type

# The kind of operation, then its attributes for the two factors, the result, the window, alpha and
# beta.
_CONVOLUTIONS = {
    Direction.FORWARD: (
        raw.CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
    ),
    Direction.DATA: (
        raw.CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
    ),
    Direction.FILTER: (
        raw.CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
        raw.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
    ),
}
_STEMS = {Direction.FORWARD: "convolution", Direction.DATA: "dgrad", Direction.FILTER: "wgrad"}


class WindowNodes(Graph):
    def convolution(
        self,
        x: GraphTensor,
        w: GraphTensor,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        flip: bool = False,
    ) -> GraphTensor:
        """Return a convolution over 1 to 3 axes, in the layout of `x`. The keywords are `conv2d`'s.

        int8 products are summed in int32.
        """
        self._check(x=x, w=w)
        geometry = _geometry((x, w), x.shape, w.shape, stride, padding, dilation, groups, flip)
        shape = geometry.output_shape(x.shape, w.shape)
        return self._convolve(Direction.FORWARD, x, w, shape, geometry)

    def convolution_backward_data(
        self,
        dy: GraphTensor,
        w: GraphTensor,
        x_shape: Sequence[int],
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        flip: bool = False,
    ) -> GraphTensor:
        """Return the gradient of a convolution's input, in the layout of `dy`."""
        self._check(dy=dy, w=w)
        shape = checked_shape("dx", x_shape)
        geometry = _geometry((dy, w), shape, w.shape, stride, padding, dilation, groups, flip)
        _check_gradient(dy, geometry.output_shape(shape, w.shape))
        return self._convolve(Direction.DATA, dy, w, shape, geometry)

    def convolution_backward_filter(
        self,
        x: GraphTensor,
        dy: GraphTensor,
        w_shape: Sequence[int],
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        flip: bool = False,
    ) -> GraphTensor:
        """Return the gradient of a convolution's filter, in the layout of `x`."""
        self._check(x=x, dy=dy)
        shape = checked_shape("dw", w_shape)
        geometry = _geometry((x, dy), x.shape, shape, stride, padding, dilation, groups, flip)
        _check_gradient(dy, geometry.output_shape(x.shape, shape))
        return self._convolve(Direction.FILTER, x, dy, shape, geometry)

    def resample(
        self,
        mode: ResampleMode | str,
        x: GraphTensor,
        window: Any = None,
        *,
        stride: Any = None,
        padding: Any = 0,
        scale: int | None = None,
    ) -> GraphTensor:
        """Return `x` pooled over a `window`, or with ``BILINEAR`` enlarged by `scale`.

        `stride` is the window by default. ``BILINEAR`` samples `x` at ``i / scale``, as ONNX's
        ``asymmetric`` does, and repeats the far edge. cuDNN has it for the scale 2 alone.
        """
        mode = member(ResampleMode, mode)
        self._check(x=x)
        _check_image(x)
        rank, resizes = len(x.shape) - 2, mode in (ResampleMode.NEAREST, ResampleMode.BILINEAR)
        if (scale is None) == resizes or (window is None) != resizes:
            raise ValueError(f"{mode.name} takes {'a scale' if resizes else 'a window'} alone")
        slides: list[Any]
        if resizes:
            steps = [
                Fraction(1, n) for n in integers_per_axis("scale", nested("scale", scale), rank, 1)
            ]
            taps = 2 if mode is ResampleMode.BILINEAR else 1
            slides = [
                (taps, step, Fraction(taps - 1, 2), taps - Fraction(taps - 1, 2) - step)
                for step in steps
            ]
            size = [int(n / step) for n, step in zip(x.shape[2:], steps, strict=True)]
        else:
            window = integers_per_axis("window", nested("window", window), rank, 1)
            like_filter, stride = (1, x.shape[1], *window), window if stride is None else stride
            geometry = _geometry((x,), x.shape, like_filter, stride, padding, 1, 1, False)
            axes = zip(window, geometry.stride, geometry.padding, strict=True)
            slides = [(taps, step, *pair) for taps, step, pair in axes]
            size = [*geometry.output_size(x.shape[2:], window)]
        shape = (*x.shape[:2], *size)
        result = self._result("resample", x._spec.packed(None, self._float_dtype, shape))
        precision = data_type(self._float_dtype)
        self._nodes.append(
            Node(
                RESAMPLE,
                {raw.CUDNN_ATTR_OPERATION_RESAMPLE_FWD_XDESC: x},
                {raw.CUDNN_ATTR_OPERATION_RESAMPLE_FWD_YDESC: result},
                lambda operation, axes: _configure_resample(
                    operation, mode, precision, [(1, 1, 0, 0)] * axes.adds_row + slides
                ),
                image=x,
            )
        )
        return result

    def _convolve(
        self,
        direction: Direction,
        first: GraphTensor,
        second: GraphTensor,
        shape: Shape,
        geometry: Geometry,
    ) -> GraphTensor:
        sums = product_dtype("a convolution", first, second, self._compute)
        spec = packed_spec(shape, sums, None, first._spec.channels_last)
        result = self._result(_STEMS[direction], spec)
        kind, a, b, c, window, alpha, beta = _CONVOLUTIONS[direction]
        factor = raw.CUDNN_TYPE_DOUBLE if sums == FLOAT64 else raw.CUDNN_TYPE_FLOAT

        def configure(operation: Descriptor, axes: Axes) -> None:
            seen = _as_row(geometry) if axes.adds_row else geometry
            operation.link(window, _describe_window(seen, data_type(sums, DATA_TYPES)))
            operation.set(alpha, factor, 1).set(beta, factor, 0)

        if direction is Direction.FORWARD:
            self._strided.add(first)
        traits = ConvolutionTraits(direction, len(shape) - 2, geometry.is_uneven)
        inputs = {a: first, b: second}
        self._nodes.append(Node(kind, inputs, {c: result}, configure, first, first.dtype, traits))
        return result


def _check_image(x: GraphTensor) -> None:
    if not 3 <= len(x.shape) <= 5:
        raise ValueError(f"{x} must be (N, C, ...), with 1 to 3 further axes")


def _geometry(given: tuple[GraphTensor, ...], x: Shape, w: Shape, *window: Any) -> Geometry:
    _check_image(given[0])
    stride, padding, dilation = map(nested, ("stride", "padding", "dilation"), window)
    groups, flip = window[3:]
    try:
        if len(x) != len(w) or any(len(each.shape) != len(x) for each in given):
            raise ValueError(f"the input {x}, the filter {w} and the result differ in rank")
        return Window(stride, padding, dilation, groups, flag("flip", flip)).over(x, w)
    except ValueError as error:
        raise ValueError(f"{' and '.join(map(repr, given))}: {error}") from None


def _check_gradient(dy: GraphTensor, shape: Shape) -> None:
    if dy.shape != shape:
        raise ValueError(f"dy is {dy}, but this convolution's result has the shape {shape}")


def _as_row(geometry: Geometry) -> Geometry:
    return dataclasses.replace(
        geometry,
        stride=(1, *geometry.stride),
        padding=((0, 0), *geometry.padding),
        dilation=(1, *geometry.dilation),
    )


def _describe_window(geometry: Geometry, precision: int) -> Descriptor:
    """The groups are left out, as cuDNN infers them from the shapes."""
    mode = raw.CUDNN_CONVOLUTION if geometry.flip else raw.CUDNN_CROSS_CORRELATION
    before, after = zip(*geometry.padding, strict=True)
    return (
        Descriptor(raw.CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
        .set(raw.CUDNN_ATTR_CONVOLUTION_COMP_TYPE, raw.CUDNN_TYPE_DATA_TYPE, precision)
        .set(raw.CUDNN_ATTR_CONVOLUTION_CONV_MODE, raw.CUDNN_TYPE_CONVOLUTION_MODE, mode)
        .set_ints(raw.CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, len(before))
        .set_ints(raw.CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, *before)
        .set_ints(raw.CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, *after)
        .set_ints(raw.CUDNN_ATTR_CONVOLUTION_DILATIONS, *geometry.dilation)
        .set_ints(raw.CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, *geometry.stride)
        .finalize()
    )


def _configure_resample(
    operation: Descriptor, mode: ResampleMode, precision: int, slides: list[Any]
) -> None:
    """`slides` has the window, the stride and the padding before and after, for each axis."""
    border = {
        ResampleMode.MAXPOOL: raw.CUDNN_NEG_INF_PAD,
        ResampleMode.NEAREST: raw.CUDNN_EDGE_VAL_PAD,
        ResampleMode.BILINEAR: raw.CUDNN_EDGE_VAL_PAD,
    }.get(mode, raw.CUDNN_ZERO_PAD)
    nans = raw.CUDNN_TYPE_NAN_PROPOGATION, raw.CUDNN_PROPAGATE_NAN
    own = (
        Descriptor(raw.CUDNN_BACKEND_RESAMPLE_DESCRIPTOR)
        .set(raw.CUDNN_ATTR_RESAMPLE_MODE, raw.CUDNN_TYPE_RESAMPLE_MODE, mode)
        .set(raw.CUDNN_ATTR_RESAMPLE_COMP_TYPE, raw.CUDNN_TYPE_DATA_TYPE, precision)
        .set(raw.CUDNN_ATTR_RESAMPLE_NAN_PROPAGATION, *nans)
        .set(raw.CUDNN_ATTR_RESAMPLE_PADDING_MODE, raw.CUDNN_TYPE_PADDING_MODE, border)
        .set_ints(raw.CUDNN_ATTR_RESAMPLE_SPATIAL_DIMS, len(slides))
    )
    attributes = (
        raw.CUDNN_ATTR_RESAMPLE_WINDOW_DIMS,
        raw.CUDNN_ATTR_RESAMPLE_STRIDES,
        raw.CUDNN_ATTR_RESAMPLE_PRE_PADDINGS,
        raw.CUDNN_ATTR_RESAMPLE_POST_PADDINGS,
    )
    for attribute, values in zip(attributes, zip(*slides, strict=True), strict=True):
        own.set(attribute, raw.CUDNN_TYPE_FRACTION, *(each.as_integer_ratio() for each in values))
    operation.link(raw.CUDNN_ATTR_OPERATION_RESAMPLE_FWD_DESC, own.finalize())
    operation.set(raw.CUDNN_ATTR_OPERATION_RESAMPLE_FWD_ALPHA, raw.CUDNN_TYPE_DOUBLE, 1)
    operation.set(raw.CUDNN_ATTR_OPERATION_RESAMPLE_FWD_BETA, raw.CUDNN_TYPE_DOUBLE, 0)
