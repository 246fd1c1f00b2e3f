"""Estimates of the implicit GEMM's time and of cuDNN's for such layers, in microseconds on an H100.

`costs.of_cudnn` is fitted to layers with few channels, and is too coarse for this comparison.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dnnbind._backends.cuda.cudnn.engines import is_fusable
from dnnbind._backends.cuda.jit.launch import round_up
from dnnbind._backends.cuda.ops.conv.implicit_gemm import ImplicitGemm, product_of
from dnnbind._backends.cuda.ops.linear.costs import MmaCosts, memory_time, pass_time, tiled_time
from dnnbind._core.problems.conv import ConvProblem


class CudnnCosts(NamedTuple):
    """The constants of cuDNN's first engine. A rate is what one SM does in a microsecond."""

    #: Of a plain GEMM, and of a layer with more taps or a stride.
    pointwise_start: float
    window_start: float
    #: One unit of the depth, however few tiles there are.
    depth_unit: float
    multiply_add_rate: float
    #: Elements of x and w, if each SM took one square of the result.
    load_rate: float
    #: The depth that a tile's epilogue is worth.
    epilogue_depth: float


_MMA = MmaCosts(1.2, 0.017, 78e3, 1.7e6, 7.3e3, 78)
_CUDNN = CudnnCosts(2.8, 5.5, 0.001, 2.5e6, 82e3, 320)
#: The share of the other candidate's time below which the implicit GEMM goes first.
MARGIN = 0.95
# cuDNN's tiles pad the filters and a tap's channels to multiples of these.
_TILE_COLUMNS, _TILE_CHANNELS = 64, 32


def own_time(candidate: ImplicitGemm, multiprocessors: int) -> float:
    """Return the time of the implicit GEMM with one tile."""
    problem = candidate.problem
    return tiled_time(product_of(problem), candidate.tile, multiprocessors, _bytes(problem), _MMA)


def cudnn_time(problem: ConvProblem, multiprocessors: int) -> float:
    """Return the time of cuDNN's first engine, and of any epilogue kernel after it."""
    filters, channels, *taps = problem.w.shape
    columns = round_up(filters, _TILE_COLUMNS)
    depth = round_up(channels, _TILE_CHANNELS) * math.prod(taps)
    sums = problem.y.size // filters * columns / multiprocessors
    is_pointwise = max(*taps, *problem.geometry.stride) == 1
    time = _CUDNN.pointwise_start if is_pointwise else _CUDNN.window_start
    time += math.hypot(
        depth * _CUDNN.depth_unit,
        sums * (depth + _CUDNN.epilogue_depth) / _CUDNN.multiply_add_rate,
        2 * math.sqrt(sums) * depth / _CUDNN.load_rate,
        memory_time(_bytes(problem)),
    )
    has_pass = problem.has_epilogue and not is_fusable(problem)
    return time + has_pass * pass_time(problem.y.nbytes)


def _bytes(problem: ConvProblem) -> int:
    """Return the operands' bytes. A large stride skips some of x."""
    skipped = max(problem.x.size - problem.multiply_adds // problem.w.shape[0], 0)
    whole = sum(spec.nbytes for spec in problem.operands.values())
    return whole - skipped * problem.x.dtype.itemsize
