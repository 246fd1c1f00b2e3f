"""Nearest, linear and cubic interpolation."""

from __future__ import annotations

import math

from dnnbind._backends.cuda.jit.indexing import aligned_elements, index_space
from dnnbind._backends.cuda.jit.launch import (
    THREADS,
    KernelLaunch,
    ceil_div,
    template,
)
from dnnbind._backends.cuda.ops.resize.operands import (
    Batches,
    batches,
    sampling_fields,
    types_of,
)
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList
from dnnbind._core.problems.resize import ResizeProblem, Sampling, sampling
from dnnbind._core.spec import Spec

_SINGLE = sampling(1, 1, "nearest", align_corners=False, antialias=False)
# A thread walks up to so many rows, as long as that leaves enough threads to fill a GPU.
_MAX_ROWS, _ENOUGH_THREADS = 8, 1 << 17
# The offsets and weights of a thread's columns stay in registers.
_MAX_COLUMNS, _MAX_COLUMN_TAPS, _MAX_APART = 8, 16, 4


def interpolate(
    launches: LaunchList, problem: ResizeProblem, x: BufferSlice, result: BufferSlice
) -> None:
    """Append the kernel, which sees every image as a volume."""
    samplings = (*[_SINGLE] * (3 - len(problem.samplings)), *problem.samplings)
    specs = source, target = _as_volume(x.spec), _as_volume(result.spec)
    rows = max(min(target.size // (_ENOUGH_THREADS * _MAX_COLUMNS), _MAX_ROWS), 1)
    rows = ceil_div(target.shape[3], strips := ceil_div(target.shape[3], rows))
    shape = *target.shape[:3], strips, target.shape[4]
    axes = index_space(specs, target, shape, {2: 1, 3: rows, 4: 1})
    columns = 1
    if axes.inner_strides[-1] == target.strides[4] == 1:
        others = (s for s, n in zip(target.strides[:4], target.shape, strict=False) if n > 1)
        most = min(_MAX_COLUMN_TAPS // samplings[2].taps, _MAX_COLUMNS)
        columns = math.gcd(target.shape[4], *others, aligned_elements(target), most)
    channels = Batches(1, True, (0, 0), axes.chunked(columns))
    if columns == 1:
        channels = batches(axes, specs, (2, 3, 4), _MAX_APART)
    filters = (each.filter.name for each in samplings)
    tiling = channels.name, axes.rank, columns, _factor(samplings[2], columns)
    name = template("interpolate", *types_of(problem, specs), *filters, *tiling)
    sizes = rows, *sampling_fields(dict(enumerate(samplings, 2)), source, target), *channels.fields
    kernel = launches.compiler("ops/resize/interpolate.cu", name)
    launches.add(KernelLaunch(kernel, ceil_div(channels.axes.size, THREADS), sizes), x, result)


def _factor(along_rows: Sampling, columns: int) -> int:
    """Return the kernel's `FACTOR`."""
    factor = along_rows.pitch // 2
    is_regular = (along_rows.step, along_rows.offset) == (2, 1 - factor) and along_rows.taps > 1
    return factor if is_regular and factor > 1 and columns % factor == 0 else 0


def _as_volume(spec: Spec) -> Spec:
    """Return an (N, C, ...) spec with three spatial axes."""
    missing = 5 - len(spec.shape)
    shape = (*spec.shape[:2], *[1] * missing, *spec.shape[2:])
    return spec.restrided(shape, (*spec.strides[:2], *[0] * missing, *spec.strides[2:]))
