"""What a convolution is: its parameters, its shape rules, and the problem that back ends get."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from dnnbind._core.arguments import Shape, choice, integer
from dnnbind._core.problems import Problem
from dnnbind._core.spec import Spec

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "silu", "gelu")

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

    def window(self, filter_size: Shape) -> Shape:
        """Return the extent of the dilated filter."""
        return tuple((k - 1) * d + 1 for k, d in zip(filter_size, self.dilation, strict=True))

    def padded(self, input_size: Shape) -> Shape:
        """Return the extent of the padded input."""
        return tuple(n + sum(pair) for n, pair in zip(input_size, self.padding, strict=True))

    def output_size(self, input_size: Shape, filter_size: Shape) -> Shape:
        """Return the spatial size of the result."""
        axes = zip(self.padded(input_size), self.window(filter_size), self.stride, strict=True)
        return tuple((n - k) // s + 1 for n, k, s in axes)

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


@dataclass(frozen=True)
class ConvProblem(Problem):
    """``result = activation(conv(x, w) + bias + residual)``."""

    x: Spec
    w: Spec
    bias: Spec | None
    residual: Spec | None
    result: Spec
    geometry: Geometry
    activation: str | None

    @property
    def operands(self) -> dict[str, Spec]:
        named = {"x": self.x, "w": self.w, "bias": self.bias, "residual": self.residual}
        return {name: spec for name, spec in named.items() if spec} | {"result": self.result}

    @property
    def has_epilogue(self) -> bool:
        return bool(self.bias or self.residual or self.activation)

    @property
    def is_depthwise(self) -> bool:
        return self.geometry.groups > 1 and self.w.shape[1] == 1


def resolve_geometry(
    x: Shape, w: Shape, *, stride: Any, padding: Any, dilation: Any, groups: Any, flip: bool
) -> Geometry:
    """Check a convolution's arguments against the shapes of `x` and `w`, and spell them out."""
    rank = len(x) - 2
    geometry = Geometry(
        tuple(integer("stride", s, 1) for s in _per_axis("stride", stride, rank)),
        ((0, 0),) * rank,
        tuple(integer("dilation", d, 1) for d in _per_axis("dilation", dilation, rank)),
        integer("groups", groups, 1),
        flip,
    )
    _check_channels(x[1], w, geometry.groups)
    if 0 in w[2:]:
        raise ValueError(f"w has shape {w}, but a filter needs at least one tap along each axis")
    window = geometry.window(w[2:])
    geometry = dataclasses.replace(geometry, padding=_padding(padding, x[2:], window, geometry))
    padded = geometry.padded(x[2:])
    if padding != "same" and any(n < k for n, k in zip(padded, window, strict=True)):
        raise ValueError(
            f"the filter spans {window}, more than the padded input's {padded}; "
            "add padding or use a smaller filter"
        )
    return geometry


def _per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be an int or have {rank} entries, one per axis, not {value}")
    return value


def _padding(padding: Any, input_size: Shape, window: Shape, geometry: Geometry) -> Padding:
    if isinstance(padding, str):
        if choice("padding", padding, ("valid", "same")) == "valid":
            return geometry.padding
        axes = zip(input_size, window, geometry.stride, strict=True)
        totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in axes]
        return tuple((total // 2, total - total // 2) for total in totals)
    entries = _per_axis("padding", padding, len(window))
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"each entry of padding is an int or a (before, after) pair: {padding}")
    return tuple((integer("padding", a, 0), integer("padding", b, 0)) for a, b in pairs)


def _check_channels(channels: int, w: Shape, groups: int) -> None:
    if channels != w[1] * groups:
        divides = channels and w[1] and channels % w[1] == 0
        remedy = f"pass groups={channels // w[1]} or change w" if divides else "change w"
        raise ValueError(
            f"x has {channels} channels, but w of shape {w} takes {w[1] * groups} with "
            f"groups={groups}; {remedy} (shapes are (N, C, ...) in either layout)"
        )
    if w[0] % groups:
        raise ValueError(f"w has {w[0]} filters, which do not divide into groups={groups}")
