"""Estimates of each candidate's time for a dense layer, in microseconds on an H100.

They serve only for ranking: the constants are fitted to measured times, for the least regret of the
first choice. Times that partly overlap are combined by `math.hypot`, a soft maximum.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dnnbind._backends.cuda.jit.launch import ceil_div
from dnnbind._backends.cuda.ops.linear import gemm
from dnnbind._backends.cuda.ops.linear.mma import VECTOR, Product
from dnnbind._backends.cuda.ops.linear.tiles import Tile
from dnnbind._core.problems.linear import LinearProblem

# ---- The GPU: bytes of traffic in a microsecond, partly from L2, and an SM's shared memory.
_BANDWIDTH, _SHARED_BYTES_PER_SM = 4.1e6, 220 << 10
# What a further launch adds.
_LAUNCH = 1.1


class MmaCosts(NamedTuple):
    """The constants of mma.cu. A rate is what one SM does in a microsecond."""

    start: float
    #: A step's barrier.
    step: float
    #: Bytes into the stages, zeros included.
    fill_rate: float
    multiply_add_rate: float
    #: Sums through the epilogue, and warps through their index arithmetic.
    epilogue_rate: float
    warp_rate: float


_MMA = MmaCosts(1.4, 0.02, 91e3, 2.6e6, 7.9e3, 33)

# ---- wgmma, ours and cuBLASLt's. The starts, with their barriers and tensor maps.
_WGMMA_START, _LIBRARY_START = 2.6, 3.2
# One unit of the depth of a 64x128 tile, and the factor by which ours is slower with such tiles.
_DEPTH_UNIT, _LOW_TILE_FACTOR = 0.0029, 1.2
# The depth that a tile's epilogue is worth.
_EPILOGUE_DEPTH = 370
# cuBLASLt has tiles to fill every wave, down to this share of one. Without vectors it is slower.
_LEAST_WAVE, _UNALIGNED_FACTOR = 0.5, 4
# A residual costs cuBLASLt this share of its bytes again.
_RESIDUAL_PENALTY = 0.5


def mma_time(problem: LinearProblem, product: Product, tile: Tile, multiprocessors: int) -> float:
    """Return the time of the mma kernel, with any repacking."""
    kernel = tiled_time(product, tile, multiprocessors, _streamed_bytes(problem), _MMA)
    return kernel + _repacking_time(problem)


def tiled_time(
    product: Product, tile: Tile, multiprocessors: int, nbytes: int, costs: MmaCosts
) -> float:
    """Return the time of mma.cu's busiest SM, for operands of so many bytes.

    A lone block fills a stage and multiplies in turn. Resident blocks overlap the two.
    """
    tile, steps = product.fitted(tile), ceil_div(product.depth, tile.depth)
    columns = product.columns / ceil_div(product.columns, tile.columns)
    depth, accesses = steps * tile.depth, VECTOR / product.load_width
    staged_rows = tile.rows * (2 if product.repeats else 1) + tile.columns
    filling = 2 * staged_rows * depth * accesses / costs.fill_rate
    multiplying = tile.rows * tile.columns * depth / costs.multiply_add_rate
    sums = tile.rows * columns * (tile.splits + VECTOR / product.store_width - 1)
    ends = sums / costs.epilogue_rate + tile.warps / costs.warp_rate
    alone = filling + multiplying + ends + steps * costs.step
    shared = math.hypot(filling, multiplying, ends)

    blocks = ceil_div(product.blocks(tile), multiprocessors)
    resident = min(tile.blocks, _SHARED_BYTES_PER_SM // product.shared_bytes(tile))
    busy = max(alone + (blocks - 1) * shared, blocks / resident * alone)
    return costs.start + math.hypot(busy, memory_time(nbytes))


def wgmma_time(problem: LinearProblem, slabs: int, multiprocessors: int) -> float:
    """Return the time of whole waves of tiles, whose epilogues run under the next products."""
    waves = ceil_div(gemm.tiles(problem, slabs), multiprocessors)
    height = slabs if slabs > 1 else _LOW_TILE_FACTOR
    busy = waves * height * math.hypot(problem.terms, _EPILOGUE_DEPTH) * _DEPTH_UNIT
    memory = memory_time(_streamed_bytes(problem))
    return _WGMMA_START + math.hypot(busy, memory) + _repacking_time(problem)


def library_time(problem: LinearProblem, multiprocessors: int) -> float:
    """Return the time of cuBLASLt's product, without any pass after it."""
    waves = gemm.tiles(problem, 1) / multiprocessors
    depth = waves * math.hypot(problem.terms, _EPILOGUE_DEPTH)
    busy = math.hypot(depth, _LEAST_WAVE * problem.terms) * _DEPTH_UNIT
    if any(size % VECTOR for size in problem.w.shape):
        busy *= _UNALIGNED_FACTOR
    nbytes = _streamed_bytes(problem)
    if problem.residual:
        nbytes += round(_RESIDUAL_PENALTY * problem.residual.nbytes)
    return _LIBRARY_START + math.hypot(busy, memory_time(nbytes))


def pass_time(nbytes: int) -> float:
    """Return the time of an elementwise kernel that reads and writes so many bytes."""
    return _LAUNCH + memory_time(2 * nbytes)


def memory_time(nbytes: int) -> float:
    """Return the time to read or write so many bytes."""
    return nbytes / _BANDWIDTH


def _streamed_bytes(problem: LinearProblem) -> int:
    streamed = problem.x, problem.w, problem.residual, problem.result
    return sum(spec.nbytes for spec in streamed if spec)


def _repacking_time(problem: LinearProblem) -> float:
    """Return the time to transpose a `w` that only cuBLASLt could take as it lies."""
    return pass_time(problem.w.nbytes) if problem.terms > 1 and problem.w.strides[1] != 1 else 0
