"""Everything about an array that a plan may depend on."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dnnbind._core.arguments import Shape
from dnnbind._core.device import Device
from dnnbind._core.dtypes import DType
from dnnbind._core.layout import (
    Layout,
    axis_order,
    infer_channels_last,
    layout_strides,
    packed_strides,
    same_strides,
)

# The widest access that any kernel makes; more alignment changes no plan.
FULL_ALIGNMENT = 16
# That of an allocation, and so of a workspace and of each temporary in it.
BLOCK_ALIGNMENT = 256
# The GPU takes longer to fill a larger block than the driver takes to find one.
LARGEST_SIZE_CLASS = 64 << 20
GRANULE, _SIZE_CLASSES_PER_OCTAVE = 512, 8


@dataclass(frozen=True, eq=False)
class Spec:
    """An array without its address. Made by `make_spec` alone.

    Equal specs are one object, so the plan cache hashes and compares them by identity.
    """

    shape: Shape
    strides: Shape
    dtype: DType
    device: Device | None  # None: a host array that follows the other operands
    alignment: int
    channels_last: bool
    size: int = field(init=False)
    nbytes: int = field(init=False)
    #: The size of the pool's block for it.
    block_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        # The launch path reads plain attributes faster than cached properties.
        object.__setattr__(self, "size", math.prod(self.shape))
        object.__setattr__(self, "nbytes", self.size * self.dtype.itemsize)
        object.__setattr__(self, "block_bytes", _block_bytes(self.nbytes))

    @functools.cached_property
    def on_gpu(self) -> bool:
        return self.device is not None and self.device.index is not None

    @functools.cached_property
    def reach(self) -> tuple[int, int]:
        """The bytes touched, as a half-open range relative to the first element."""
        if not self.size:
            return 0, 0
        ends = [(n - 1) * s for n, s in zip(self.shape, self.strides, strict=True)]
        low, high = sum(e for e in ends if e < 0), sum(e for e in ends if e > 0)
        return low * self.dtype.itemsize, (high + 1) * self.dtype.itemsize

    @functools.cached_property
    def order(self) -> Shape:
        """The axes from slowest to fastest. An axis of one element or stride 0 stays in place."""
        usual = axis_order(len(self.shape), self.channels_last)
        telling = [axis for axis in usual if self.shape[axis] > 1 and self.strides[axis]]
        ranked = iter(sorted(telling, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(ranked) if axis in telling else axis for axis in usual)

    @functools.cached_property
    def is_dense(self) -> bool:
        """Whether the elements fill one block of memory, going upwards, in any order of axes."""
        return self.has_strides(packed_strides(self.shape, self.order))

    @functools.cached_property
    def overlaps_itself(self) -> bool:
        """Whether two elements may share an address. Axes that interleave count as overlapping."""
        covered = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= covered:
                return self.size > 0
            covered += (size - 1) * stride
        return False

    @property
    def layout(self) -> Layout | None:
        if 3 <= len(self.shape) <= 5 and self.is_packed(self.channels_last):
            return Layout.NHWC if self.channels_last else Layout.NCHW
        return None

    def has_strides(self, strides: Shape) -> bool:
        return same_strides(self.shape, self.strides, strides)

    def is_packed(self, channels_last: bool) -> bool:
        return self.has_strides(layout_strides(self.shape, channels_last))

    def same_block(self, other: Spec) -> bool:
        """Tell whether a copy between the two, which have one shape, is a copy of bytes."""
        return self.dtype == other.dtype and self.is_dense and self.has_strides(other.strides)

    def part(self, shape: Shape, start: int) -> tuple[Spec, int]:
        """Return the spec of a box that begins `start` elements in, and that offset in bytes."""
        offset = start * self.dtype.itemsize
        alignment = math.gcd(offset, self.alignment)
        spec = make_spec(
            shape, self.strides, self.dtype, self.device, alignment, self.channels_last
        )
        return spec, offset

    def restrided(self, shape: Shape, strides: Shape) -> Spec:
        """Return the spec of another walk from the same first element."""
        return make_spec(shape, strides, self.dtype, self.device, self.alignment)

    def permuted(self, axes: Sequence[int]) -> Spec:
        """Return the spec with these axes, in this order."""
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return self.restrided(shape, strides)

    def transposed(self) -> Spec:
        """Return the spec with the last two axes swapped."""
        return self.permuted((*range(len(self.shape) - 2), -1, -2))

    def viewed_as(self, dtype: DType) -> Spec:
        """Return the spec of the same bytes as another dtype of the same width."""
        fields = self.shape, self.strides, dtype, self.device
        return make_spec(*fields, self.alignment, self.channels_last)

    def broadcast(self, shape: Shape) -> Spec:
        """Repeat along new or size-1 axes, and drop leading size-1 axes that `shape` lacks."""
        if shape == self.shape:
            return self
        strides = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return self.restrided(shape, tuple(([0] * len(shape) + strides)[len(strides) :]))

    def along_channels(self, shape: Shape) -> Spec:
        """Repeat a vector along all axes of an (N, C, ...) shape but the second."""
        return self.restrided(shape, (0, *self.strides, *[0] * len(shape[2:])))

    def on(self, device: Device | None) -> Spec:
        """Return this spec with another device."""
        fields = self.shape, self.strides, self.dtype
        return make_spec(*fields, device, self.alignment, self.channels_last)

    def packed(
        self, device: Device | None, dtype: DType | None = None, shape: Shape | None = None
    ) -> Spec:
        """Return the spec of a fresh array that keeps this memory order."""
        dtype = self.dtype if dtype is None else dtype
        shape = self.shape if shape is None else shape
        strides = packed_strides(shape, self.order)
        return make_spec(shape, strides, dtype, device, 0, self.channels_last)

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape} {self.layout or f'with strides {self.strides}'}"


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Spec] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=8192)
def make_spec(
    shape: Shape,
    strides: Shape,
    dtype: DType,
    device: Device | None,
    misalignment: int = 0,
    channels_last: bool | None = None,
) -> Spec:
    """Return the spec of an array that starts `misalignment` bytes past a fully aligned address."""
    alignment = math.gcd(misalignment, FULL_ALIGNMENT)
    channels_last = infer_channels_last(shape, strides, channels_last)
    fields = (shape, strides, dtype, device, alignment, channels_last)
    return _interned.setdefault(fields, Spec(*fields))


def packed_spec(
    shape: Shape, dtype: DType, device: Device | None, channels_last: bool = False
) -> Spec:
    """Return the spec of a fresh array in one of the two layouts."""
    return make_spec(shape, layout_strides(shape, channels_last), dtype, device, 0, channels_last)


def _block_bytes(nbytes: int) -> int:
    """Round up to a size class, so that sizes within 1/8 of each other share blocks."""
    step = GRANULE
    if nbytes <= LARGEST_SIZE_CLASS:
        step = max((1 << nbytes.bit_length()) // (2 * _SIZE_CLASSES_PER_OCTAVE), GRANULE)
    return -(-nbytes // step) * step


def aligned(nbytes: int) -> int:
    """Round a size up, so that what follows it in a workspace is aligned."""
    return -(-nbytes // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT


def check_size(what: str, shape: Shape, dtype: DType) -> None:
    """Raise unless the strides of such an array fit 64 bits."""
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ValueError(f"{what} {shape} is over the limit of 2**63 bytes")
