"""The geometry that convolutions and pools share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dnnbind.onnx._values import Shape

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Pairs = tuple[tuple[int, int], ...]

#: Of the spatial axes.
MAX_RANK = 3


class Window(NamedTuple):
    """A sliding window, with one entry for each spatial axis in each field."""

    taps: Shape
    strides: Shape
    dilations: Shape
    padding: Pairs

    @classmethod
    def of(
        cls,
        size: Shape,
        taps: Shape,
        strides: Shape | None,
        dilations: Shape | None,
        pads: Shape | None,
        auto_pad: AutoPad = "NOTSET",
    ) -> Window:
        """Return the window that ONNX's attributes describe, over an input of this spatial size."""
        rank = len(size)
        strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
        pads = pads or (0,) * 2 * rank
        if not len(taps) == len(strides) == len(dilations) == len(pads) / 2 == rank:
            raise ValueError(f"the kernel {taps}, or its attributes, do not fit the size {size}")
        window = cls(taps, strides, dilations, tuple(zip(pads, pads[rank:], strict=False)))
        if not auto_pad.startswith("SAME"):
            return window
        axes = zip(size, window.spans, strides, strict=True)
        totals = [span - 1 - (n - 1) % stride for n, span, stride in axes]
        return window._replace(padding=halved(totals, auto_pad))

    @property
    def spans(self) -> Shape:
        """The sizes with the gaps of the dilation."""
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.taps, self.dilations, strict=True))

    def outputs(self, size: Shape, ceil_mode: bool = False) -> Shape:
        """Return the number of windows along each axis. None begins past the input's end."""
        counts = []
        for n, span, stride, pair in zip(size, self.spans, self.strides, self.padding, strict=True):
            last = (n + sum(pair) - span + (stride - 1) * ceil_mode) // stride
            counts.append(last + (not ceil_mode or last * stride < n + pair[0]))
        return tuple(counts)

    def slices(self, outputs: Shape) -> Iterator[tuple[slice, ...]]:
        """Yield, for each tap in row-major order, what it reads of the padded input."""
        axes = zip(self.taps, self.dilations, self.strides, outputs, strict=True)
        return itertools.product(
            *(
                [slice(i * gap, i * gap + (count - 1) * stride + 1, stride) for i in range(taps)]
                for taps, gap, stride, count in axes
            )
        )


def check_window(given: Mapping[str, Any]) -> str | None:
    """Name any attribute of a window that cannot be honoured."""
    if any(given.get("pads") or ()) and given.get("auto_pad", "NOTSET") != "NOTSET":
        return "both pads and auto_pad"
    for name in ("kernel_shape", "strides", "dilations"):
        if len(values := given.get(name) or (1,)) > MAX_RANK or min(values) < 1:
            return f"{name}={values}"
    return (
        f"more than {MAX_RANK} spatial axes" if np.ndim(given.get("w", 0)) > 2 + MAX_RANK else None
    )


def halved(totals: Sequence[int], auto_pad: AutoPad) -> Pairs:
    """Split each axis's padding. An odd one out goes to the end only for ``SAME_UPPER``."""
    pairs = ((max(total, 0) // 2, (max(total, 0) + 1) // 2) for total in totals)
    return tuple((low, high) if auto_pad == "SAME_UPPER" else (high, low) for low, high in pairs)
