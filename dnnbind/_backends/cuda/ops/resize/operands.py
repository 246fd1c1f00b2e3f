"""What the resizing kernels are told of their operands."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dnnbind._backends.cuda.jit.indexing import Axes, aligned_elements, divider
from dnnbind._backends.cuda.jit.launch import index_type, template
from dnnbind._core.arguments import Shape
from dnnbind._core.problems.resize import ResizeProblem, Sampling
from dnnbind._core.spec import FULL_ALIGNMENT, Spec

# Leaves int32 headroom for the sum of a position and a window.
_MAX_FOR_INT32 = 2**30
_MAX_WIDTH = 8
# Below this many results, more threads are worth more than sharing the weights.
_WORTH_SHARING = 1 << 18


class Batches(NamedTuple):
    """The `Batch` of sampling.cuh, and the index space in units of it."""

    width: int
    is_vector: bool
    strides: tuple[int, int]
    axes: Axes

    @property
    def name(self) -> str:
        return template("Batch", self.width, self.is_vector)

    @property
    def fields(self) -> Shape:
        return *self.strides, *self.axes.fields


def batches(axes: Axes, specs: Sequence[Spec], resized: Sequence[int], most_apart: int) -> Batches:
    """Take vectors along an axis that is not resized; or else some elements that lie apart."""
    if (width := _vector_width(axes, specs, resized)) > 1 or axes.size < _WORTH_SHARING:
        return Batches(width, True, (0, 0), axes.chunked(width))
    free = [k for k in range(axes.rank) if not any(row[k] for row in axes.strides[2:])]
    counts = [
        (n, k) for k in free for n in (2, 3, 4, 8) if n <= most_apart and axes.shape[k] % n == 0
    ]
    width, axis = max(counts, default=(1, 0))
    shape = tuple(n // width if k == axis else n for k, n in enumerate(axes.shape))
    source, result = (row[axis] * shape[axis] for row in axes.strides[:2])
    return Batches(width, False, (source, result), axes._replace(shape=shape))


def types_of(problem: ResizeProblem, specs: Sequence[Spec]) -> tuple[object, ...]:
    """Return a kernel's first template arguments: its operands', its sums' and its index's type."""
    reaches = (s.inputs * s.pitch + s.outputs * s.step + 4 * s.before for s in problem.samplings)
    index = index_type(*specs) if max(reaches) < _MAX_FOR_INT32 else "int64"
    return specs[0].dtype, specs[1].dtype, problem.sum_dtype, index


def sampling_fields(
    samplings: Mapping[int, Sampling],
    source: Spec,
    target: Spec,
    normalizer_starts: Mapping[int, int] | None = None,
) -> list[int]:
    """Return the `Sampling` structs of sampling.cuh, for some axes."""
    fields: list[int] = []
    for axis, each in samplings.items():
        nearest = each.rounded_ratio, each.offset / each.step
        floats = struct.unpack("3q", struct.pack("3f4xd", *nearest, 1 / each.unit, 1 / each.unit))
        strides = source.strides[axis], target.strides[axis]
        fields += *each[1:], divider(each.pitch), divider(each.step), *floats, *strides
        fields.append(normalizer_starts[axis] if normalizer_starts else 0)
    return fields


def _vector_width(axes: Axes, specs: Sequence[Spec], resized: Sequence[int]) -> int:
    """Return the vector width along an axis that is not resized. A store may take 32 bytes."""
    source, target = specs
    others = [spec.strides[axis] for spec in specs for axis in resized if spec.shape[axis] > 1]
    width = math.gcd(axes.widest_chunk([source], others), _MAX_WIDTH)
    if axes.inner_strides[1] != 1:
        return 1
    is_aligned = target.alignment == FULL_ALIGNMENT
    most = 2 * FULL_ALIGNMENT // target.dtype.itemsize if is_aligned else aligned_elements(target)
    return math.gcd(width, most, *axes.strides[1][1:])
