"""Convolutions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import along, cropped, stacked
from dnnbind.onnx._operators.table import Ints, Own, Precision, operator
from dnnbind.onnx._operators.windows import MAX_RANK, AutoPad, Window, check_window, halved
from dnnbind.onnx._values import Shape, widened

_CONVOLUTIONS = {3: db.conv1d, 4: db.conv2d, 5: db.conv3d}


def _kernel_shape(x: Tensor, w: Tensor, kernel_shape: Shape | None) -> Shape:
    if x.ndim > 2 + MAX_RANK:
        raise db.NotSupportedError(f"shape {x.shape} has more than {MAX_RANK} spatial axes")
    if x.ndim < 3 or kernel_shape not in (None, w.shape[2:]):
        raise ValueError(f"x of {x.shape}, w of {w.shape} and kernel_shape {kernel_shape} disagree")
    return w.shape[2:]


@operator("Conv", precision=Precision.HALF, check=check_window)
def _convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Shape | None = None,
    kernel_shape: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> Any:
    taps = _kernel_shape(x, w, kernel_shape)
    _, stride, dilation, padding = Window.of(x.shape[2:], taps, strides, dilations, pads, auto_pad)
    convolve: Any = _CONVOLUTIONS[x.ndim]
    return convolve(
        x, w, stride=stride, padding=padding, dilation=dilation, groups=group, bias=bias
    )


@operator("ConvTranspose", precision=Precision.HALF, check=check_window)
def _convolve_transposed(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Shape | None = None,
    kernel_shape: Shape | None = None,
    output_padding: Shape | None = None,
    output_shape: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> Any:
    size = x.shape[2:]
    window = Window.of(size, _kernel_shape(x, w, kernel_shape), strides, dilations, pads)
    padding, extra = window.padding, np.array(output_padding or [0] * len(size))
    if output_shape or auto_pad.startswith("SAME"):
        whole = (np.array(size) - 1) * window.strides + window.spans + extra
        # `output_shape` may have the batch and the channels too, and may exceed the whole.
        wanted = output_shape[-len(size) :] if output_shape else np.multiply(size, window.strides)
        extra += np.maximum(wanted - whole, 0)
        padding = halved((whole - wanted).tolist(), auto_pad)

    fields: dict[str, Any] = {"stride": window.strides, "dilation": window.dilations}
    if all(extra < np.maximum(window.strides, window.dilations)):
        fields |= {"padding": padding, "output_padding": extra.tolist(), "bias": bias}
        return db.conv_transpose(x, w, groups=group, **fields)
    y = db.conv_transpose(x, w, groups=group, **fields)
    y = cropped(db.pad(y, [(0, 0), (0, 0), *((0, n) for n in extra.tolist())]), padding)
    return y if bias is None else y + along(bias, 1, y.ndim)


@operator("DeformConv", precision=Precision.HALF, check=check_window)
def _convolve_deformed(
    x: Tensor,
    w: Tensor,
    offset: Own,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: Shape | None = None,
    kernel_shape: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> Any:
    """The taps are sampled into channels, which a convolution of one tap then mixes."""
    (n, c), size = x.shape[:2], x.shape[2:]
    window = Window.of(size, _kernel_shape(x, w, kernel_shape), strides, dilations, pads)
    outputs, taps = window.outputs(size), math.prod(window.taps)
    shifts = widened(offset).reshape(n * offset_group, taps, len(size), math.prod(outputs))
    tap, output = (np.indices(each).reshape(len(size), -1) for each in (window.taps, outputs))
    # With sizes that are powers of two, the grid's normalised coordinates lose no bits.
    x = db.pad(x, [(0, 0), (0, 0), *((0, (1 << (m - 1).bit_length()) - m) for m in size)])
    coordinates = []
    for axis, length in enumerate(x.shape[2:]):
        first = tap[axis, :, None] * window.dilations[axis] - window.padding[axis][0]
        pixels = (first + output[axis] * window.strides[axis]).astype(shifts.dtype)
        coordinates.append((2 * (shifts[:, :, axis] + pixels) + 1) / length - 1)
    grid = stacked(coordinates[::-1], -1).reshape(len(shifts), -1, *outputs[1:], len(size))
    samples = db.grid_sample(x.reshape(len(shifts), c // offset_group, *x.shape[2:]), grid)
    samples = samples.reshape(n, offset_group, c // offset_group, taps, -1)
    if mask is not None:
        samples = samples * mask.reshape(n, offset_group, 1, taps, -1)
    filters = w.reshape(len(w), -1, 1)
    y = db.conv1d(samples.reshape(n, c * taps, -1), filters, groups=group, bias=bias)
    return y.reshape(n, len(w), *outputs)


@operator("Col2Im")
def _columns_to_image(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> Any:
    window = Window.of(image_shape, block_shape, strides, dilations, pads)
    padded = [n + sum(pair) for n, pair in zip(image_shape, window.padding, strict=True)]
    pixels = np.arange(math.prod(padded)).reshape(padded)
    targets = np.stack([pixels[key] for key in window.slices(window.outputs(image_shape))])
    columns = x.reshape(len(x), x.shape[1] // len(targets), *targets.shape)
    image = db.zeros((*columns.shape[:2], pixels.size), dtype=x.dtype)
    image = db.index_add(image, targets, columns, axis=2).reshape(*image.shape[:2], *padded)
    return cropped(image, window.padding)
