"""The cost model: a convolution's time on an H100, from what its kernel has to do.

``tools/fit_cost_model.py`` fits the weights so that the choices come out right, more than the
times: cuDNN's are underestimated, so that a close call goes to cuDNN.
"""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from dnnbind._backends.cuda.cudnn.engines import is_fusable
from dnnbind._backends.cuda.jit.launch import WARP, ceil_div, round_up
from dnnbind._backends.cuda.ops.conv.correlation import Correlation
from dnnbind._backends.cuda.ops.conv.direct import DirectCandidate
from dnnbind._backends.cuda.ops.conv.stem import StemCandidate
from dnnbind._backends.cuda.ops.conv.weights import WEIGHTS
from dnnbind._backends.cuda.ops.conv.wgrad import WgradCandidate
from dnnbind._core.dtypes import FLOAT32, FLOAT64, is_half
from dnnbind._core.problems.conv import ConvProblem, Direction

OwnKernel = DirectCandidate | StemCandidate | WgradCandidate

_LINE_BYTES, _RESIDENT_DIRECT_BLOCKS = 128, 4 * 132
# The instructions for a load with its address and conversion, for staging a weight, and for
# starting a pass or a block.
_PER_LOAD, _PER_WEIGHT, _PER_START = 4, 40, 100
# cuDNN's implicit GEMMs pad to these: the channels that tensor cores read, and a tile's columns.
_TENSOR_CORE_CHANNELS, _TILE_COLUMNS = 8, 32
_PASSES = {Direction.FORWARD: "fprop", Direction.DATA: "dgrad", Direction.FILTER: "wgrad"}


class Cost(NamedTuple):
    """What a kernel has to do. `kind` names its row of `WEIGHTS`, with a weight for each number."""

    kind: str
    launches: float
    #: Of the operands and the result.
    bytes: float
    #: With those that a tile's overhang or padding wastes; for our kernels, with their loads too.
    multiply_adds: float
    #: What moves on top: through L1 for our kernels. For cuDNN, in repacking for tensor cores;
    #: without those, in gathering or scattering the windows.
    extra_bytes: float
    #: The length of one thread's work, which decides the time if there are few threads.
    serial: float
    #: The waits for memory that follow one another; for cuDNN, the groups.
    stalls: float

    @property
    def microseconds(self) -> float:
        """The launches' time, and that of the rest, which mostly overlaps."""
        launching, *others = map(operator.mul, WEIGHTS[self.kind], self[1:])
        return float(launching + math.hypot(*others))


def of_kernel(candidate: OwnKernel) -> Cost:
    """Return the cost of one of dnnbind's own kernels."""
    if isinstance(candidate, DirectCandidate):
        return _direct(candidate)
    return _stem(candidate) if isinstance(candidate, StemCandidate) else _wgrad(candidate)


def of_cudnn(problem: ConvProblem, tf32: bool) -> Cost:
    """Return the cost of cuDNN's first choice, which is mostly an implicit GEMM for each group."""
    x, w, y, groups = problem.x, problem.w, problem.y, problem.geometry.groups
    inputs, outputs, taps = w.shape[1], w.shape[0] // groups, math.prod(w.shape[2:])
    pixels = y.size // y.shape[1]
    if is_half(x.dtype) or (tf32 and x.dtype == FLOAT32):
        engines, extra_bytes = "grouped MMA" if groups > 1 else "MMA", 0
        for spec, channels in ((x, inputs), (y, outputs)):
            if not problem.first.channels_last or channels % _TENSOR_CORE_CHANNELS:
                extra_bytes += spec.nbytes // channels * round_up(channels, _TENSOR_CORE_CHANNELS)
        inputs, outputs = (round_up(n, _TENSOR_CORE_CHANNELS) for n in (inputs, outputs))
        repacks = bool(extra_bytes)
    else:
        engines, repacks = x.dtype.name, False
        extra_bytes = pixels * x.shape[1] * taps * x.dtype.itemsize
    is_dgrad = problem.direction is Direction.DATA
    columns, depth = (inputs * taps, outputs) if is_dgrad else (outputs, inputs * taps)
    epilogues = problem.has_epilogue and not (
        problem.direction is Direction.FORWARD and is_fusable(problem)
    )
    return Cost(
        f"cudnn {_PASSES[problem.direction]}, {engines}",
        launches=1 + repacks + epilogues,
        bytes=_bytes(problem) + epilogues * 2 * problem.result.nbytes,
        multiply_adds=pixels * groups * round_up(columns, _TILE_COLUMNS) * depth,
        extra_bytes=extra_bytes,
        serial=depth,
        stalls=groups,
    )


def _direct(candidate: DirectCandidate) -> Cost:
    work, tile, (blocks, block_size, sets) = candidate.work, candidate.tile, candidate.grid
    problem, line, (rows, columns) = work.problem, work.columns, tile.taps_per_pass(work)
    passes = work.depth.taps * (work.group_inputs // tile.inputs)
    passes *= ceil_div(work.rows.taps, rows) * ceil_div(line.taps, columns)
    loads = tile.loads_per_column(work, rows) * line.reads(tile.columns, columns)
    staged = ceil_div(sets * candidate.weights, block_size)
    per_pass = _in_float32(tile.sums * tile.inputs * rows * columns, work)
    per_pass += _PER_LOAD * loads + _PER_WEIGHT * staged + _PER_START
    instructions = passes * per_pass + _PER_START
    stores = tile.rows * tile.columns * (1 if problem.result.strides[1] == 1 else tile.outputs)
    if line.mem_strides.y == 1:  # a tile's row is stored in vectors, as far as rows are aligned
        stores //= math.gcd(tile.columns, line.outputs)
    read = passes * loads * _l1_bytes(work, tile.columns * line.stride * line.mem_strides.x, sets)
    written = stores * _l1_bytes(work, tile.columns * line.mem_strides.y, sets)
    return Cost(
        f"direct {_layout(work)}",
        launches=1,
        bytes=_bytes(problem),
        multiply_adds=blocks * block_size * instructions,
        extra_bytes=blocks * block_size * (read + written),
        serial=instructions,
        stalls=passes * (1 + staged) * max(blocks / _RESIDENT_DIRECT_BLOCKS, 1),
    )


def _stem(candidate: StemCandidate) -> Cost:
    problem, tiles = candidate.work.problem, candidate.tiles * candidate.grid[0]
    per_tile = candidate.rows * candidate.filters * candidate.work.rows.taps * candidate.slots
    return Cost(
        "stem",
        launches=1,
        bytes=_bytes(problem),
        multiply_adds=tiles * per_tile,
        extra_bytes=problem.y.nbytes * (candidate.neighbours == "NONE"),  # stored one by one
        serial=per_tile,
        stalls=ceil_div(tiles, candidate.resident_blocks),
    )


def _wgrad(candidate: WgradCandidate) -> Cost:
    work, tile, splits = candidate.work, candidate.tile, candidate.splits
    loads, duration = tile.loads(work), candidate.duration(splits)
    per_tile = _in_float32(tile.sums * tile.rows * tile.columns, work) + _PER_LOAD * loads
    tiles = math.prod((*candidate.block_grid, *candidate.tile_grid, tile.lanes))
    # A block's reduction takes a shuffle and an addition for each halving of a warp.
    per_thread = 2 * (tile.sums * (WARP // tile.lanes).bit_length() + _PER_START)
    step = tile.columns * work.columns.stride * work.columns.mem_strides.x
    return Cost(
        f"wgrad {_layout(work)}",
        launches=1 + (splits > 1),
        bytes=_bytes(work.problem),
        multiply_adds=tiles * per_tile + candidate.threads * per_thread,
        extra_bytes=tiles * loads * _l1_bytes(work, step, tile.lanes),
        serial=duration * per_tile,
        stalls=duration,
    )


def _bytes(problem: ConvProblem) -> int:
    return sum(spec.nbytes for spec in problem.operands.values())


def _layout(work: Correlation) -> str:
    return "NHWC" if work.is_interleaved else "NCHW"


def _in_float32(multiply_adds: int, work: Correlation) -> int:
    return multiply_adds * (2 if work.problem.first.dtype == FLOAT64 else 1)


def _l1_bytes(work: Correlation, step: int, sharing: int) -> float:
    """Return a thread's share of the cache lines that one access of its warp touches.

    Runs of `sharing` threads touch one line, and the runs lie `step` elements apart.
    """
    lines = WARP / sharing * min(abs(step) * work.problem.first.dtype.itemsize / _LINE_BYTES, 1)
    return max(lines, 1) * _LINE_BYTES / WARP
