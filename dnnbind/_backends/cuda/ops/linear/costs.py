"""Estimates of each route's time for a dense layer, in microseconds on an H200.

They only rank the routes. Times that partly overlap are combined by `math.hypot`, a soft maximum.
"""

from __future__ import annotations

import math

from dnnbind._backends.cuda.jit.launch import ceil_div
from dnnbind._backends.cuda.ops.linear import gemm
from dnnbind._backends.cuda.ops.linear.mma import VECTOR, Product
from dnnbind._backends.cuda.ops.linear.tiles import Tile
from dnnbind._core.problems.linear import LinearProblem

# ---- The GPU: bytes of memory traffic in a microsecond, and an SM's shared memory.
_BANDWIDTH, _SHARED_BYTES_PER_SM = 3.5e6, 220 << 10
# What a further launch adds.
_LAUNCH = 1.0

# ---- mma.cu. Its start, a round trip to L2 or memory, and one step's barrier and dependent MMAs.
_MMA_START, _LATENCY, _STEP = 1.2, 0.5, 0.04
# What an SM does in a microsecond: bytes from L2, bytes of fragments from shared memory, sums
# through the epilogue, and warps through their index arithmetic.
_LOAD_RATE, _FRAGMENT_RATE, _EPILOGUE_RATE, _WARP_RATE = 60e3, 200e3, 25e3, 35

# ---- wgmma, ours and cuBLASLt's. The start, with its barriers and tensor maps.
_WGMMA_START = 2.6
# One unit of the depth of a 64x128 tile, and the share by which ours is slower with such low tiles.
_DEPTH_UNIT, _LOW_TILE_PENALTY = 0.0031, 0.12
# The depth that a tile's epilogue is worth.
_EPILOGUE_DEPTH = 192
# cuBLASLt has tiles to fill every wave, down to this share of one. Without vectors it is slower.
_LEAST_WAVE, _UNALIGNED_FACTOR = 0.5, 4


def mma_time(problem: LinearProblem, product: Product, tile: Tile, multiprocessors: int) -> float:
    """Return the time of the busiest SM, whose resident blocks hide each other's waits."""
    tile, steps = product.fitted(tile), ceil_div(product.depth, tile.depth)
    rows, columns = min(tile.rows, product.rows), min(tile.columns, product.columns)
    loaded = 2 * (rows + columns) * product.depth * VECTOR / product.load_width
    x_reads = tile.rows * tile.across * (2 if product.repeats else 1)
    fragments = 2 * (x_reads + tile.columns * tile.down) * steps * tile.depth
    finished = tile.rows * columns * (tile.splits + VECTOR / product.store_width - 1)
    main_loop = math.hypot(loaded / _LOAD_RATE, fragments / _FRAGMENT_RATE)
    work = main_loop + finished / _EPILOGUE_RATE + tile.warps / _WARP_RATE
    waits = max(steps / (tile.stages - 1), 1) * _LATENCY + steps * _STEP

    blocks = ceil_div(product.blocks(tile), multiprocessors)
    resident = min(tile.blocks, _SHARED_BYTES_PER_SM // product.shared_bytes(tile))
    busy = math.hypot(blocks * work, ceil_div(blocks, resident) * waits)
    return _MMA_START + math.hypot(busy, _memory_time(problem)) + _repacking_time(problem)


def wgmma_time(problem: LinearProblem, slabs: int, multiprocessors: int) -> float:
    """Return the time of whole waves of tiles, whose epilogues run under the next products."""
    waves = ceil_div(gemm.tiles(problem, slabs), multiprocessors)
    height = slabs if slabs > 1 else 1 + _LOW_TILE_PENALTY
    busy = waves * height * math.hypot(problem.terms, _EPILOGUE_DEPTH) * _DEPTH_UNIT
    return _WGMMA_START + math.hypot(busy, _memory_time(problem)) + _repacking_time(problem)


def library_time(problem: LinearProblem, multiprocessors: int) -> float:
    """Return the time of cuBLASLt's product, without any pass after it."""
    waves = max(gemm.tiles(problem, 1) / multiprocessors, _LEAST_WAVE)
    busy = waves * math.hypot(problem.terms, _EPILOGUE_DEPTH) * _DEPTH_UNIT
    if any(size % VECTOR for size in problem.w.shape):
        busy *= _UNALIGNED_FACTOR
    return _WGMMA_START + math.hypot(busy, _memory_time(problem))


def pass_time(nbytes: int) -> float:
    """Return the time of an elementwise kernel that reads and writes so many bytes."""
    return _LAUNCH + 2 * nbytes / _BANDWIDTH


def _memory_time(problem: LinearProblem) -> float:
    streamed = problem.x, problem.w, problem.residual, problem.result
    return sum(spec.nbytes for spec in streamed if spec) / _BANDWIDTH


def _repacking_time(problem: LinearProblem) -> float:
    """Return the time to transpose a `w` that only cuBLASLt could take as it lies."""
    return pass_time(problem.w.nbytes) if problem.terms > 1 and problem.w.strides[1] != 1 else 0
