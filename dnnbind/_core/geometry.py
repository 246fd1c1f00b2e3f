"""How a filter moves over its input: the parameters of a convolution, and its shape rules."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnbind._core.arguments import Shape, choice, integer

Padding = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Conv2dParam:
    """Padding, dilation and stride of a 2-D convolution, under cuDNN's names.

    `u` is the vertical stride and `v` the horizontal one.
    """

    pad_h: int = 0
    pad_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1
    u: int = 1
    v: int = 1

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(self)):
            minimum = 0 if name.startswith("pad") else 1
            object.__setattr__(self, name, integer(name, getattr(self, name), minimum))


@dataclass(frozen=True)
class Geometry:
    """How a filter moves over its input, with one entry per spatial axis."""

    stride: Shape
    padding: Padding
    dilation: Shape
    groups: int
    flip: bool

    @property
    def is_uneven(self) -> bool:
        """Whether any axis has more padding on one side than on the other."""
        return any(before != after for before, after in self.padding)

    def window(self, filter_size: Shape) -> Shape:
        """Return the extent of the dilated filter."""
        return dilated(filter_size, self.dilation)

    def padded(self, input_size: Shape) -> Shape:
        """Return the extent of the padded input."""
        return tuple(n + sum(pair) for n, pair in zip(input_size, self.padding, strict=True))

    def output_size(self, input_size: Shape, filter_size: Shape) -> Shape:
        """Return the spatial size of the result."""
        axes = zip(self.padded(input_size), self.window(filter_size), self.stride, strict=True)
        return tuple((n - k) // s + 1 for n, k, s in axes)

    def output_shape(self, x: Shape, w: Shape) -> Shape:
        """Return the whole shape of the result."""
        return (x[0], w[0], *self.output_size(x[2:], w[2:]))

    def crop(
        self, outputs: tuple[slice, ...], input_size: Shape, filter_size: Shape
    ) -> tuple[tuple[slice, ...], Geometry]:
        """Return the part of the input that a box of outputs reads, and its own geometry."""
        inputs, padding = [], []
        for axis, (box, window) in enumerate(zip(outputs, self.window(filter_size), strict=True)):
            first = box.start * self.stride[axis] - self.padding[axis][0]
            length = (box.stop - box.start - 1) * self.stride[axis] + window
            start, stop = (min(max(at, 0), input_size[axis]) for at in (first, first + length))
            before = min(max(-first, 0), length)
            inputs.append(slice(start, stop))
            padding.append((before, length - before - (stop - start)))
        return tuple(inputs), dataclasses.replace(self, padding=tuple(padding))

    def readers(
        self, inputs: tuple[slice, ...], output_size: Shape, filter_size: Shape
    ) -> tuple[tuple[slice, ...], Geometry]:
        """Return the outputs that read a box of the input, and the geometry between the two."""
        outputs, padding = [], []
        for axis, (box, window) in enumerate(zip(inputs, self.window(filter_size), strict=True)):
            stride, length = self.stride[axis], box.stop - box.start
            first = box.start + self.padding[axis][0]
            start = max((first - window) // stride + 1, 0)
            stop = min((first + length - 1) // stride + 1, output_size[axis])
            # If the box begins between two windows, include the earlier one, so that padding >= 0.
            last = first // stride
            start, stop = (min(start, last), stop) if start < stop else (last, last)
            before, reach = first - start * stride, (stop - start - 1) * stride + window
            outputs.append(slice(start, stop))
            padding.append((before, max(reach - before - length, 0)))
        return tuple(outputs), dataclasses.replace(self, padding=tuple(padding))


class Window(NamedTuple):
    """The arguments that all convolutions share: as the user spelt them, but hashable."""

    stride: Any
    padding: Any
    dilation: Any
    groups: int
    flip: bool

    def over(self, x: Shape, w: Shape) -> Geometry:
        """Check the arguments against the shapes of `x` and `w`, and expand them per axis."""
        geometry = self._unpadded(w)
        _check_channels(x, w, geometry.groups)
        window = geometry.window(w[2:])
        padding = padding_pairs(self.padding, x[2:], window, geometry.stride)
        geometry = dataclasses.replace(geometry, padding=padding)
        padded = geometry.padded(x[2:])
        if self.padding != "same" and any(n < k for n, k in zip(padded, window, strict=True)):
            raise ValueError(
                f"the filter spans {window}, more than the padded input's {padded}; "
                "add padding or use a smaller filter"
            )
        return geometry

    def transposed(self, x: Shape, w: Shape, output_padding: Any) -> tuple[Shape, Geometry]:
        """Like `over`, for a transposed convolution of `x`. Returns its result's shape too."""
        if self.padding == "same":
            raise ValueError("conv_transpose takes no padding='same'; pass the number to crop")
        geometry = self._unpadded(w)
        if x[1] != w[0] or w[0] % geometry.groups:
            raise ValueError(
                f"x has {x[1]} channels, but w has shape {w} and groups={geometry.groups}; "
                "conv_transpose takes w as (C, K / groups, ...), and groups that divide C"
            )
        window = geometry.window(w[2:])
        padding, size = padding_pairs(self.padding, x[2:], window, geometry.stride), []
        for axis, extra in enumerate(_per_axis("output_padding", output_padding, len(window))):
            stride = geometry.stride[axis]
            if integer("output_padding", extra, 0) >= max(stride, geometry.dilation[axis]):
                raise ValueError(
                    f"output_padding {output_padding} must be less than the stride "
                    f"{geometry.stride} or the dilation {geometry.dilation}"
                )
            size.append((x[2 + axis] - 1) * stride + window[axis] + extra - sum(padding[axis]))
        if min(size) < 1:
            raise ValueError(
                f"the result would have size {tuple(size)}; use less padding or a larger x than {x}"
            )
        return (x[0], w[1] * geometry.groups, *size), dataclasses.replace(geometry, padding=padding)

    def _unpadded(self, w: Shape) -> Geometry:
        rank = len(w) - 2
        if 0 in w[2:]:
            raise ValueError(
                f"w has shape {w}, but a filter needs at least one tap along each axis"
            )
        return Geometry(
            integers_per_axis("stride", self.stride, rank, 1),
            ((0, 0),) * rank,
            integers_per_axis("dilation", self.dilation, rank, 1),
            integer("groups", self.groups, 1),
            self.flip,
        )


def dilated(size: Shape, dilation: Shape) -> Shape:
    """Return the extent of a filter or a pooling window, from its first tap to its last."""
    return tuple((k - 1) * d + 1 for k, d in zip(size, dilation, strict=True))


def integers_per_axis(name: str, value: Any, rank: int, minimum: int) -> Shape:
    """Return an argument's integer for each spatial axis. A single one stands for all."""
    return tuple(integer(name, each, minimum) for each in _per_axis(name, value, rank))


def _per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} must be an int or have {rank} entries, one per axis after (N, C), not {value}"
        )
    return value


def padding_pairs(padding: Any, input_size: Shape, window: Shape, stride: Shape) -> Padding:
    """Return each axis's (before, after), for any spelling of `padding`. `window` is dilated."""
    if isinstance(padding, str):
        if choice("padding", padding, ("valid", "same")) == "valid":
            return ((0, 0),) * len(window)
        axes = zip(input_size, window, stride, strict=True)
        totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in axes]
        return tuple((total // 2, total - total // 2) for total in totals)
    entries = _per_axis("padding", padding, len(window))
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"each entry of padding is an int or a (before, after) pair: {padding}")
    return tuple((integer("padding", a, 0), integer("padding", b, 0)) for a, b in pairs)


def _check_channels(x: Shape, w: Shape, groups: int) -> None:
    if (channels := x[1]) != w[1] * groups:
        remedy = "change w"
        if channels and w[1] and channels % w[1] == 0 and w[0] % (channels // w[1]) == 0:
            remedy = f"pass groups={channels // w[1]} or {remedy}"
        if x[-1] == w[1] * groups:
            view = "Tensor.from_nhwc(x)" if len(x) == 4 else "a view with that axis second"
            remedy = f"if x ends in its channels, pass {view}; else {remedy}"
        raise ValueError(
            f"x has {channels} channels, but w of shape {w} takes {w[1] * groups} with "
            f"groups={groups}; {remedy} (shapes are (N, C, ...) in either layout)"
        )
    if w[0] % groups:
        raise ValueError(f"w has {w[0]} filters, which do not divide into groups={groups}")
