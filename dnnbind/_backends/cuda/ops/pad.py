"""Padding."""

from __future__ import annotations

import math
from typing import NamedTuple

from dnnbind._backends.cuda.jit.indexing import Axes, divider
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.planning.launch_list import LaunchList, operand_slices
from dnnbind._core.dtypes import bits_dtype
from dnnbind._core.problems.rearrange import PadProblem

# A thread's chunks: more of them where they are narrow, to keep enough bytes in flight.
_WIDE_CHUNK_BYTES, _WIDE_ITEMS, _NARROW_ITEMS = 8, 4, 8
_BORDERS = {"constant": "CONSTANT", "edge": "REPLICATE", "reflect": "REFLECT101", "wrap": "WRAP"}
_SCALAR_FORMATS = {"f": "d", "i": "q", "u": "Q"}


class _PaddedAxis(NamedTuple):
    """As in pad.cu."""

    padded: int
    before: int
    length: int
    in_stride: int
    out_stride: int

    @property
    def is_plain(self) -> bool:
        return self.padded == self.length


def pad(launches: LaunchList, problem: PadProblem) -> None:
    """Write the result in one launch, with vectors if its innermost axis has no padding."""
    x, result = operand_slices(problem.x, problem.result)
    if x.spec.shape == result.spec.shape:
        launches.copy(result, x)
        return
    axes, width = _merged_axes(problem), 1
    if axes[0].is_plain:
        shape, _, _, reads, writes = zip(*axes, strict=True)
        width = Axes(shape, (reads, writes)).widest_chunk((x.spec, result.spec))
        chunks = shape[0] // width
        axes[0] = _PaddedAxis(chunks, 0, chunks, reads[0] * width, writes[0] * width)
    items = _WIDE_ITEMS if width * x.spec.dtype.itemsize >= _WIDE_CHUNK_BYTES else _NARROW_ITEMS
    spacing = ceil_div(axes[-1].padded, items)
    threads = spacing * math.prod(axis.padded for axis in axes[:-1])

    types = x.spec.dtype, problem.value_dtype
    if problem.mode != "constant":  # one kernel serves each width
        types = (bits_dtype(x.spec.dtype),) * 2
    indexing = index_type(x.spec, result.spec), len(axes), width, items
    name = template("pad", *types, _BORDERS[problem.mode], *indexing)
    fields = (n for axis in axes for n in (axis.padded, divider(axis.padded), *axis[1:]))
    launch = KernelLaunch(
        launches.compiler("ops/pad.cu", name),
        ceil_div(threads, THREADS),
        (threads, spacing, *fields),
        scalars=_SCALAR_FORMATS[problem.value_dtype.kind],
    )
    launches.add(launch, x, result)


def _merged_axes(problem: PadProblem) -> list[_PaddedAxis]:
    """Return the axes, innermost first. Neighbours without padding collapse where they can."""
    x, result = problem.x, problem.result
    axes: list[_PaddedAxis] = []
    for i in reversed(result.order):
        strides = x.strides[i], result.strides[i]
        axis = _PaddedAxis(result.shape[i], problem.widths[i][0], x.shape[i], *strides)
        if axis.is_plain and axis.length == 1:
            continue
        if axes and axis.is_plain and (inner := axes[-1]).is_plain:
            size = inner.length * axis.length
            if strides == (inner.in_stride * inner.length, inner.out_stride * inner.length):
                axes[-1] = inner._replace(padded=size, length=size)
                continue
        axes.append(axis)
    return axes
