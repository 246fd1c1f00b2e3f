"""Shrinking an image by a normalized filter, in one pass over memory."""

from __future__ import annotations

import math

from dnnbind._backends.cuda.jit.indexing import aligned_elements, divider, index_space
from dnnbind._backends.cuda.jit.launch import (
    THREADS,
    WARP,
    KernelLaunch,
    ceil_div,
    template,
)
from dnnbind._backends.cuda.ops.resize.operands import (
    sampling_fields,
    types_of,
)
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList
from dnnbind._core.dtypes import FLOAT32, UINT8
from dnnbind._core.problems.resize import EXACT_IN_FLOAT32, ResizeProblem

# As in shrink.cu.
_MAX_ROW_TAPS, _MAX_ELEMENTS = 512, 4096
# Output rows of a block: they share the conversion of a photo's bytes.
_PHOTO_ROWS = 2
# Shorter rows leave most of a block idle.
_SHORTEST_ROW = 128


def try_shrink(
    launches: LaunchList, problem: ResizeProblem, x: BufferSlice, result: BufferSlice
) -> bool:
    """Append the kernel; or return false, unless both axes shrink and the rows are contiguous."""
    specs = source, target = x.spec, result.spec
    if len(problem.samplings) != 2 or any(s.outputs >= s.inputs for s in problem.samplings):
        return False
    (rows, columns), channels = problem.samplings, source.strides[3]
    if channels != 1 and (channels, 1) != (source.shape[1], source.strides[1]):
        return False
    length = columns.inputs * channels
    outer = (
        source.strides[k]
        for k in range(3)
        if source.shape[k] > 1 and (k, channels > 1) != (1, True)
    )
    width = math.gcd(length, *outer, aligned_elements(source))
    # A strip's taps may start and end inside a vector.
    room = (_MAX_ELEMENTS - 2 * width) // channels - columns.taps
    fits = columns.taps <= room and rows.taps <= _MAX_ROW_TAPS and columns.before < EXACT_IN_FLOAT32
    if not fits or length < _SHORTEST_ROW:
        return False

    height = _PHOTO_ROWS if (source.dtype, problem.sum_dtype) == (UINT8, FLOAT32) else 1
    strips = ceil_div(columns.outputs, 1 + (room - 1) * columns.pitch // columns.step)
    strip = ceil_div(columns.outputs, strips)
    shape = target.shape[0], target.shape[1] // channels, ceil_div(rows.outputs, height), strips
    axes = index_space(specs, target, shape, {2: height, 3: strip})
    elements = min((strip * columns.step // columns.pitch + columns.taps) * channels, length)
    threads = min(ceil_div(elements, width * WARP) * WARP, THREADS)
    name = template("shrink", *types_of(problem, specs), rows.filter.name, axes.rank, width, height)
    samplings = sampling_fields(problem.resized, source, target)
    sizes = *samplings, strip, channels, divider(channels), target.strides[1], *axes.fields
    kernel = launches.compiler("ops/resize/shrink.cu", name)
    launches.add(KernelLaunch(kernel, axes.size, sizes, threads), x, result)
    return True
