"""Where the direct kernel is faster than cuDNN's first choice, from measurements on an H100.

``python -m benchmarks heuristics`` checks this rule on random layers.
"""

from __future__ import annotations

import math

from dnnbind._backends.cuda.jit.compile import WORTH_COMPILING
from dnnbind._backends.cuda.jit.launch import ceil_div
from dnnbind._backends.cuda.ops.conv.correlations import Correlation
from dnnbind._backends.cuda.ops.conv.direct import FEW_CHANNELS, DirectCandidate
from dnnbind._backends.cuda.ops.conv.stem import StemCandidate
from dnnbind._backends.cuda.ops.conv.tiles import Tile
from dnnbind._core.dtypes import FLOAT32, FLOAT64, is_half
from dnnbind._core.options import Policy
from dnnbind._core.problems.conv import Direction

OwnKernel = DirectCandidate | StemCandidate

# Each phase is a launch, whose own time counts with less work. cuDNN needs no phases, but is good
# at such gradients only with channels last.
_MULTIPLY_ADDS_PER_PHASE = 1 << 21
# Each of a thread's passes waits for memory. Other threads hide that only if there are enough.
_FEW_PASSES, _THREADS_PER_PASS, _ENOUGH_THREADS = 2, 1 << 9, 1 << 14
# Tiles that stick out of a thin image do work for nothing.
_MAX_WASTE = 3
# Tensor cores are mostly idle for a group with so few weights: where cuDNN reads the layout as it
# is, and where it must convert the layout or pad the channels first. With so few pairs of an input
# and an output, any number of weights is few.
_FEW_WEIGHTS, _FEW_WEIGHTS_TO_CONVERT, _FEW_PAIRS = 150, 2400, 16
_TENSOR_CORE_CHANNELS = 4
# Where cuDNN launches a kernel for each group, even this little work repays compiling.
_WORTH_ONE_LAUNCH = 1 << 16
# On tensor cores, up to so many filters cost a pixel what so many plain multiply-adds do.
_STEM_FILTERS, _STEM_COST, _STEM_COST_PER_TAP = 32, 180, 12
# Results that cannot be stored in chunks take as long as plain sums of so many terms.
_TERMS_TO_HIDE_STORES = 80


def stem_wins(candidate: StemCandidate) -> bool:
    """Tell whether tensor cores beat both cuDNN and plain sums."""
    work = candidate.work
    terms = work.group_inputs * work.taps
    multiply_adds = terms * min(work.group_outputs, _STEM_FILTERS)
    repays = multiply_adds >= _STEM_COST + _STEM_COST_PER_TAP * work.taps
    stores_well = candidate.neighbours != "NONE" or terms >= _TERMS_TO_HIDE_STORES
    return repays and stores_well and candidate.waste <= _MAX_WASTE


def direct_wins(best: OwnKernel, policy: Policy) -> bool:
    """Judge the most promising candidate of dnnbind's own kernels."""
    if isinstance(best, StemCandidate):  # it comes first only where it wins
        return best.work.problem.multiply_adds >= WORTH_COMPILING
    work, problem = best.work, best.work[0].problem
    grouped = problem.geometry.groups > 1
    dtype, is_volume = problem.x.dtype, len(problem.x.shape) == 5
    if dtype == FLOAT64 or (dtype == FLOAT32 and grouped and is_volume):  # cuDNN is slow at these
        return problem.multiply_adds >= (_WORTH_ONE_LAUNCH if grouped else WORTH_COMPILING)
    phased = len(work) > 1 and work[0].is_interleaved
    least = len(work) * _MULTIPLY_ADDS_PER_PHASE if phased else WORTH_COMPILING
    tensor_cores = is_half(dtype) or (policy.tf32 and not grouped)
    worth_it = problem.multiply_adds >= least and _keeps_busy(work[0], best.tile)
    return worth_it and _suits(work[0], tensor_cores)


def _keeps_busy(work: Correlation, tile: Tile) -> bool:
    y, (rows, columns) = work.problem.result, tile.taps_per_pass(work)
    passes = work.depth.taps * work.group_inputs // tile.inputs
    passes *= ceil_div(work.rows.taps, rows) * ceil_div(work.columns.taps, columns)
    outputs = math.prod((*y.shape[:2], *(line.outputs for line in work.lines)))
    covered = math.prod(tile.grid(work)) * tile.rows * tile.columns
    waste = covered / (work.rows.outputs * work.columns.outputs)
    wanted = min(passes * _THREADS_PER_PASS, _ENOUGH_THREADS) if passes > _FEW_PASSES else 0
    return outputs // tile.sums >= wanted and waste <= _MAX_WASTE


def _suits(work: Correlation, tensor_cores: bool) -> bool:
    inputs, outputs = work.group_inputs, work.group_outputs
    taps, interleaved = math.prod(work.problem.w.shape[2:]), work.problem.first.channels_last
    if inputs == 1:
        return True
    if inputs > FEW_CHANNELS and interleaved and work.problem.direction is Direction.DATA:
        return False  # a warp's reads lie far apart, and cuDNN has an engine for a first layer
    if not tensor_cores:
        return outputs <= FEW_CHANNELS or not interleaved
    if inputs > FEW_CHANNELS or (interleaved and outputs > FEW_CHANNELS):
        return False
    if interleaved and inputs % _TENSOR_CORE_CHANNELS == outputs % _TENSOR_CORE_CHANNELS == 0:
        return inputs * outputs * taps <= _FEW_WEIGHTS
    return inputs * outputs <= _FEW_PAIRS or inputs * outputs * taps <= _FEW_WEIGHTS_TO_CONVERT
