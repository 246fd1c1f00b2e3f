"""The direct kernel's candidates for a convolution, and their launches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dnnbind._backends.cuda.jit.indexing import aligned_elements, divider
from dnnbind._backends.cuda.jit.launch import Compiler, Launch, ceil_div, index_type, template
from dnnbind._backends.cuda.ops.conv.correlations import Correlation, Line, correlations
from dnnbind._backends.cuda.ops.conv.tiles import Tile, tiles
from dnnbind._backends.cuda.planning.candidate import Pass
from dnnbind._backends.cuda.planning.launch_list import Place, Steps, named_places
from dnnbind._core.dtypes import FLOAT32, compute_dtype
from dnnbind._core.options import Policy
from dnnbind._core.problems.conv import BORDERS, ConvProblem, Direction, ImageProblem
from dnnbind._core.spec import FULL_ALIGNMENT, Spec

FEW_CHANNELS = 16
_MOST_PHASES = 64
_THREADS = 128
# How many lanes a block has, from the best on; and the shared memory for their weights.
_LANES = (8, 12, 6, 10, 9, 7, 5, 4)
_SHARED_BYTES = 20 << 10
# More blocks on a multiprocessor are faster, until their threads spill more than this.
_TOLERABLE_SPILL = 64
_LIGHT_SUMS, _LIGHT_PRODUCTS = 24, 700
# Room for a border's period, which is twice the image's size.
_FARTHEST_FOR_INT32 = 2**29


@dataclass(frozen=True)
class DirectCandidate:
    """The direct kernel with one shape of tile."""

    work: list[Correlation]
    tile: Tile

    family = "direct"
    staging_bytes = 0

    def __str__(self) -> str:
        return f"direct, tiles of {self.tile.rows}x{self.tile.columns}"

    @property
    def key(self) -> str:
        return str(self)

    def build(self, policy: Policy, steps: Steps) -> Pass:
        for work in self.work:
            launch = _launch(steps.compiler, work, self.tile)
            steps.add(launch, *addresses(work), scalars=slice(1))
        phases = f", in {len(self.work)} phases" if len(self.work) > 1 else ""
        return Pass(str(self), f"{self}{phases}", steps.launch)


def objection(problem: ConvProblem) -> str | None:
    """Return why the direct kernel cannot take a problem, if it cannot."""
    filters, channels = problem.w.shape[0] // problem.geometry.groups, problem.w.shape[1]
    if problem.direction is Direction.FILTER:
        return "it computes no filter's gradient"
    if min(filters, channels) > FEW_CHANNELS and not isinstance(problem, ImageProblem):
        return f"it takes groups with at most {FEW_CHANNELS} channels in or out"
    if problem.direction is Direction.DATA:
        if math.prod(problem.geometry.stride) > _MOST_PHASES:
            return f"it transposes strides whose product is at most {_MOST_PHASES}"
        if not all(line.taps for work in correlations(problem) for line in work.lines):
            return "the stride leaves cells of the result that no tap reaches"
    return None


def candidates(problem: ConvProblem) -> list[DirectCandidate]:
    """Return the direct kernel's routes, the most promising first."""
    if objection(problem):
        return []
    work = correlations(problem)
    return [DirectCandidate(work, tile) for tile in tiles(work[0])]


def addresses(work: Correlation) -> tuple[Place, ...]:
    """Return a kernel's input, filter, bias, residual and result. It reads none that it lacks."""
    direction, given = work.problem.direction, named_places(work.problem.operands)
    x, w, y = (given[name] for name in (*direction.inputs, direction.target))
    w_part = _from(w, sum(line.w_start for line in work.lines))
    y_part = _from(y, sum(line.y_start for line in work.lines))
    return x, w_part, given.get("bias", y), given.get("residual", y_part), y_part


def _from(place: Place, start: int) -> Place:
    return place._replace(offset=start * place.spec.dtype.itemsize)


def _launch(compiler: Compiler, work: Correlation, tile: Tile) -> Launch:
    x, lanes = work.problem.first, work.problem.result.shape[1] // (tile.groups * tile.outputs)
    weights = math.prod(tile.taps_per_pass(work)) * tile.inputs * tile.groups * tile.outputs
    room = max(_SHARED_BYTES // (weights * compute_dtype(x.dtype).itemsize), 1)
    most_lanes = min(room, max(_LANES)) if lanes > 1 and x.channels_last else 1
    # A light kernel waits for memory most of the time, and has registers to spare.
    light = tile.sums <= _LIGHT_SUMS and weights * tile.rows * tile.columns <= _LIGHT_PRODUCTS
    for resident in range(5 if light and x.dtype == FLOAT32 else 4, 1, -1):
        kernel = compiler("ops/conv/direct.cu", _name(work, tile, most_lanes, resident))
        if kernel._spilled_bytes <= _TOLERABLE_SPILL:
            break
    dividing = (n for n in (lanes, *_LANES) if n <= most_lanes and lanes % n == 0)
    blocks, threads, sizes = _grid(work, tile, lanes, next(dividing, min(_LANES[0], most_lanes)))
    return Launch(kernel, blocks, [*sizes, *_geometry(work)], threads=threads, numbers="d")


def _name(work: Correlation, tile: Tile, most_lanes: int, resident: int) -> str:
    problem, (pass_rows, pass_columns) = work.problem, tile.taps_per_pass(work)
    residual = problem.result if problem.has_beta else problem.residual
    deep = work.depth.taps > 1 or tile.inputs < work.group_inputs
    near = max(map(_farthest, work.lines)) < _FARTHEST_FOR_INT32
    return template(
        "direct",
        index_type(*problem.operands.values()) if near else "int64",
        _walk(work.rows, tile.rows, pass_rows),
        _walk(work.columns, tile.columns, pass_columns),
        template("Channels", tile.groups, tile.inputs, tile.outputs, deep, most_lanes),
        problem.border == "constant",
        _input(problem.first, tile.groups * tile.inputs),
        problem.w.dtype,
        template("Operand", problem.bias.dtype if problem.bias else "void"),
        _patch(residual, work.columns.steps.residual, tile),
        _patch(problem.result, work.columns.steps.y, tile),
        f"activation::{problem.activation or 'none'}",
        _THREADS,
        resident,
    )


def _grid(work: Correlation, tile: Tile, lanes: int, per_block: int) -> tuple[int, int, list[int]]:
    """Return the blocks, their threads, and the fields of direct.cu's `Launch` up to `slices`."""
    down, across = tile.grid(work)
    count = work.problem.result.shape[0] * work.depth.outputs * down * across
    tiles_per_block, lane_blocks = _THREADS // per_block, ceil_div(lanes, per_block)
    fields = [BORDERS.index(work.problem.border), lanes, count, tiles_per_block, work.group_inputs]
    lanes_per_group = work.group_outputs // tile.outputs
    for size in (lane_blocks, per_block, lanes_per_group, across, down, work.depth.outputs):
        fields += size, divider(size)
    return lane_blocks * ceil_div(count, tiles_per_block), per_block * tiles_per_block, fields


def _geometry(work: Correlation) -> list[int]:
    """Return the rest of those fields."""
    problem, depth = work.problem, work.depth
    fields = [n for line in work.lines for n in (line.inputs, line.outputs, line.origin)]
    fields += depth.taps, depth.stride, depth.dilation
    specs = {
        "x": problem.first,
        "residual": problem.residual or problem.result,
        "y": problem.result,
    }
    for name, spec in specs.items():
        fields += *spec.strides[:2], *(getattr(line.steps, name) for line in work.lines)
    return [*fields, *work.w_steps, problem.bias.strides[0] if problem.bias else 0]


def _farthest(line: Line) -> int:
    """Return a bound on the positions that a thread works out. Its last tile and pass stick out."""
    reach = (line.outputs + 8) * line.stride + 2 * line.taps * line.dilation
    return abs(line.origin) + line.inputs + reach


def _walk(line: Line, outputs: int, taps: int) -> str:
    return template("Walk", outputs, line.taps, taps, line.stride, line.dilation)


def _input(x: Spec, channels: int) -> str:
    if x.strides[1] != 1 or x.shape[1] == 1:
        return template("Operand", x.dtype)
    others = (step for axis, step in enumerate(x.strides) if axis != 1 and x.shape[axis] > 1)
    return template("Operand", x.dtype, math.gcd(channels, aligned_elements(x), *others))


def _patch(spec: Spec | None, column_step: int, tile: Tile) -> str:
    """The kernel checks the alignment of the rows itself."""
    channels = tile.groups * tile.outputs
    if spec is None or (channels > 1 and spec.strides[1] != 1):
        return template("Operand", spec.dtype if spec else "void")
    run = tile.columns * channels if column_step == channels else math.gcd(channels, column_step)
    return template("Operand", spec.dtype, math.gcd(run, FULL_ALIGNMENT // spec.dtype.itemsize))
