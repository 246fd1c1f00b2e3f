"""The direct kernel's candidates for a convolution, and their launches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dnnbind._backends.cuda.jit.codegen import Functor, functor
from dnnbind._backends.cuda.jit.compile import Compiler
from dnnbind._backends.cuda.jit.indexing import aligned_elements, divider
from dnnbind._backends.cuda.jit.launch import KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.ops.conv.correlations import Correlation, Line, correlations
from dnnbind._backends.cuda.ops.conv.tiles import Tile, tiles
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, named_slices
from dnnbind._core.dtypes import FLOAT32, accumulator_dtype
from dnnbind._core.elementwise.expression import Input, apply
from dnnbind._core.problems.conv import BORDERS, ConvProblem, Direction, ImageProblem
from dnnbind._core.spec import FULL_ALIGNMENT, Spec

FEW_CHANNELS = 16
_MAX_PHASES = 64
_THREADS = 128
# Filter sets per block (see direct.cu), best first; and the shared memory for their weights.
_SETS = (8, 12, 6, 10, 9, 7, 5, 4)
_SHARED_BYTES = 20 << 10
# Higher occupancy is faster, until a thread spills more bytes than this.
_TOLERABLE_SPILL = 64
_LIGHT_SUMS, _LIGHT_MULTIPLY_ADDS = 24, 700
# Leaves int32 headroom for a border's period, which is twice the image's size.
_MAX_FOR_INT32 = 2**29


@dataclass(frozen=True)
class DirectCandidate(Candidate):
    """The direct kernel with one shape of tile."""

    work: list[Correlation]
    tile: Tile

    def __str__(self) -> str:
        return f"direct, tiles of {self.tile.rows}x{self.tile.columns}"

    @property
    def family(self) -> str:
        return "direct"

    def build(self, launches: LaunchList) -> Built:
        launches.engine = str(self)
        for work in self.work:
            launches.add(_launch(launches.compiler, work, self.tile), *addresses(work))
        phases = f", in {len(self.work)} phases" if len(self.work) > 1 else ""
        return Built.of(launches, f"{self}{phases}")


def objection(problem: ConvProblem) -> str | None:
    """Return why the direct kernel cannot take a problem, if it cannot."""
    filters, channels = problem.w.shape[0] // problem.geometry.groups, problem.w.shape[1]
    if problem.direction is Direction.FILTER:
        return "it computes no filter's gradient"
    if min(filters, channels) > FEW_CHANNELS and not isinstance(problem, ImageProblem):
        return f"it takes groups with at most {FEW_CHANNELS} channels in or out"
    if problem.direction is Direction.DATA:
        if math.prod(problem.geometry.stride) > _MAX_PHASES:
            return f"it transposes strides whose product is at most {_MAX_PHASES}"
        if not all(line.taps for work in correlations(problem) for line in work.lines):
            return "the stride leaves elements of the result that no tap reaches"
    return None


def candidates(problem: ConvProblem) -> list[DirectCandidate]:
    """Return the direct kernel's candidates, the most promising first."""
    if objection(problem):
        return []
    work = correlations(problem)
    return [DirectCandidate(work, tile) for tile in tiles(work[0])]


def addresses(work: Correlation) -> tuple[BufferSlice, ...]:
    """Return a kernel's input, filter, bias, residual and result. Absent ones are never read."""
    direction, given = work.problem.direction, named_slices(work.problem.operands)
    x, w, y = (given[name] for name in (*direction.inputs, direction.target))
    w_part = _offset_by(w, sum(line.w_start for line in work.lines))
    y_part = _offset_by(y, sum(line.y_start for line in work.lines))
    return x, w_part, given.get("bias", y), given.get("residual", y_part), y_part


def activation(problem: ConvProblem) -> Functor:
    """Return the epilogue functor, which a kernel applies to each finished sum."""
    total = Input(0, accumulator_dtype(problem.x.dtype))
    return functor(apply(problem.activation, total) if problem.activation else total, inputs=1)


def _offset_by(piece: BufferSlice, start: int) -> BufferSlice:
    return piece._replace(offset=start * piece.spec.dtype.itemsize)


def _launch(compiler: Compiler, work: Correlation, tile: Tile) -> KernelLaunch:
    x, sets = work.problem.first, work.problem.result.shape[1] // (tile.groups * tile.outputs)
    weights = math.prod(tile.taps_per_pass(work)) * tile.inputs * tile.groups * tile.outputs
    room = max(_SHARED_BYTES // (weights * accumulator_dtype(x.dtype).itemsize), 1)
    max_sets = min(room, max(_SETS)) if sets > 1 and x.channels_last else 1
    # A light kernel is memory-bound and needs few registers, so it can afford higher occupancy.
    light = tile.sums <= _LIGHT_SUMS and weights * tile.rows * tile.columns <= _LIGHT_MULTIPLY_ADDS
    for min_blocks in range(5 if light and x.dtype == FLOAT32 else 4, 1, -1):
        name = _name(work, tile, max_sets, min_blocks)
        kernel = compiler("ops/conv/direct.cu", name, activation(work.problem).source)
        if kernel._spilled_bytes <= _TOLERABLE_SPILL:
            break
    dividing = (n for n in (sets, *_SETS) if n <= max_sets and sets % n == 0)
    blocks, threads, sizes = _grid(work, tile, sets, next(dividing, min(_SETS[0], max_sets)))
    beta = "d" if work.problem.has_beta else "8x"
    return KernelLaunch(kernel, blocks, [*sizes, *_geometry(work)], threads=threads, scalars=beta)


def _name(work: Correlation, tile: Tile, max_sets: int, min_blocks: int) -> str:
    problem, (pass_rows, pass_columns) = work.problem, tile.taps_per_pass(work)
    residual = problem.result if problem.has_beta else problem.residual
    deep = work.depth.taps > 1 or tile.inputs < work.group_inputs
    fits_int32 = max(map(_max_position, work.lines)) < _MAX_FOR_INT32
    return template(
        "direct",
        index_type(*problem.operands.values()) if fits_int32 else "int64",
        _walk(work.rows, tile.rows, pass_rows),
        _walk(work.columns, tile.columns, pass_columns),
        template("Channels", tile.groups, tile.inputs, tile.outputs, deep, max_sets),
        problem.border == "constant",
        _input(problem.first, tile.groups * tile.inputs),
        problem.w.dtype,
        template("Operand", problem.bias.dtype if problem.bias else "void"),
        _output(residual, work.columns.mem_strides.residual, tile),
        _output(problem.result, work.columns.mem_strides.y, tile),
        activation(problem).name,
        _THREADS,
        min_blocks,
    )


def _grid(work: Correlation, tile: Tile, sets: int, per_block: int) -> tuple[int, int, list[int]]:
    """Return the grid size, the block size, and direct.cu's `Launch` fields up to `slices`."""
    down, across = tile.grid(work)
    count = work.problem.result.shape[0] * work.depth.outputs * down * across
    tiles_per_block, set_blocks = _THREADS // per_block, ceil_div(sets, per_block)
    fields = [BORDERS.index(work.problem.border), sets, count, tiles_per_block, work.group_inputs]
    sets_per_group = work.group_outputs // tile.outputs
    for size in (set_blocks, per_block, sets_per_group, across, down, work.depth.outputs):
        fields += size, divider(size)
    return set_blocks * ceil_div(count, tiles_per_block), per_block * tiles_per_block, fields


def _geometry(work: Correlation) -> list[int]:
    """Return direct.cu's `Launch` fields after `slices`."""
    problem, depth = work.problem, work.depth
    fields = [n for line in work.lines for n in (line.inputs, line.outputs, line.origin)]
    fields += depth.taps, depth.stride, depth.dilation
    specs = {
        "x": problem.first,
        "residual": problem.residual or problem.result,
        "y": problem.result,
    }
    for name, spec in specs.items():
        fields += *spec.strides[:2], *(getattr(line.mem_strides, name) for line in work.lines)
    return [*fields, *work.w_strides, problem.bias.strides[0] if problem.bias else 0]


def _max_position(line: Line) -> int:
    """Return a bound on the positions that a thread computes. Its last tile and pass overhang."""
    reach = (line.outputs + 8) * line.stride + 2 * line.taps * line.dilation
    return abs(line.origin) + line.inputs + reach


def _walk(line: Line, outputs: int, taps: int) -> str:
    return template("Walk", outputs, line.taps, taps, line.stride, line.dilation)


def _input(x: Spec, channels: int) -> str:
    if x.strides[1] != 1 or x.shape[1] == 1:
        return template("Operand", x.dtype)
    others = (s for axis, s in enumerate(x.strides) if axis != 1 and x.shape[axis] > 1)
    return template("Operand", x.dtype, math.gcd(channels, aligned_elements(x), *others))


def _output(spec: Spec | None, column_stride: int, tile: Tile) -> str:
    """Return the `Operand` for the result or the residual. The kernel checks row alignment."""
    channels = tile.groups * tile.outputs
    if spec is None or (channels > 1 and spec.strides[1] != 1):
        return template("Operand", spec.dtype if spec else "void")
    run = (
        tile.columns * channels if column_stride == channels else math.gcd(channels, column_stride)
    )
    return template("Operand", spec.dtype, math.gcd(run, FULL_ALIGNMENT // spec.dtype.itemsize))
