"""The direct kernel's candidates for a convolution, and their launches."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from dnnbind._backends.cuda.jit.codegen import Functor, functor
from dnnbind._backends.cuda.jit.compile import Compiler, at_best_occupancy
from dnnbind._backends.cuda.jit.indexing import divider, widest_vector
from dnnbind._backends.cuda.jit.launch import KernelLaunch, ceil_div, float_fields, template
from dnnbind._backends.cuda.ops.conv.correlation import Correlation, Line
from dnnbind._backends.cuda.ops.conv.tiles import Tile, tiles
from dnnbind._backends.cuda.ops.filter.lowering import if_separable
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, named_slices
from dnnbind._core.dtypes import FLOAT32, accumulator_dtype
from dnnbind._core.elementwise.activations import activate_for
from dnnbind._core.elementwise.expression import Input
from dnnbind._core.problems.conv import ConvProblem, Direction, ImageProblem
from dnnbind._core.problems.filter import BORDERS
from dnnbind._core.spec import FULL_ALIGNMENT, Spec
from dnnbind.bindings.cuda import Kernel

FEW_CHANNELS = 16
# The phases of all axes must fit the 4 KiB of a kernel's parameters.
_MAX_STRIDE_SUM = 72
_THREADS = 128
# Filter sets per block (see direct.cu), best first; and the shared memory for their weights.
_SETS = (8, 12, 6, 10, 9, 7, 5, 4)
_SHARED_BYTES = 20 << 10
_LIGHT_SUMS, _LIGHT_MULTIPLY_ADDS, _HEAVY_MULTIPLY_ADDS = 24, 700, 1000


@dataclass(frozen=True)
class DirectCandidate(Candidate):
    """The direct kernel with one shape of tile."""

    work: Correlation
    tile: Tile

    def __str__(self) -> str:
        return f"direct, tiles of {self.tile.rows}x{self.tile.columns}"

    @property
    def family(self) -> str:
        return "direct"

    @property
    def sets(self) -> int:
        """The filter sets of the whole problem; see direct.cu."""
        return self.work.problem.result.shape[1] // (self.tile.groups * self.tile.outputs)

    @property
    def weights(self) -> int:
        """Those that a set has in one pass."""
        tile = self.tile
        return math.prod(tile.taps_per_pass(self.work)) * tile.inputs * tile.groups * tile.outputs

    @property
    def max_sets(self) -> int:
        """The most sets that a block may take."""
        x = self.work.problem.first
        room = max(_SHARED_BYTES // (self.weights * accumulator_dtype(x.dtype).itemsize), 1)
        return min(room, max(_SETS)) if self.sets > 1 and x.channels_last else 1

    @property
    def tiles(self) -> int:
        """The tiles of one set and one phase."""
        planes = self.work.problem.result.shape[0] * self.work.depth.outputs
        return planes * math.prod(self.tile.grid(self.work))

    @functools.cached_property
    def grid(self) -> tuple[int, int, int]:
        """The blocks, a block's threads, and its sets."""
        sets, most = self.sets, self.max_sets
        dividing = (n for n in (sets, *_SETS) if n <= most and sets % n == 0)
        per_block = next(dividing, min(_SETS[0], most))
        tiles_per_block = _THREADS // per_block
        blocks = ceil_div(sets, per_block) * ceil_div(self.tiles, tiles_per_block)
        return self.work.phases * blocks, per_block * tiles_per_block, per_block

    def build(self, launches: LaunchList) -> Built:
        launches.engine, work, (blocks, threads, _) = str(self), self.work, self.grid
        problem, slices, route = work.problem, addresses(work), str(self)
        is_done = slices[0]
        if isinstance(problem, ImageProblem) and problem.may_be_separable:
            is_done = if_separable(launches, problem)
            route = f"a pass along each axis if the kernel is separable, and else {route}"
        fields = float_fields([problem.value]) + self._grid_fields() + _geometry(work)
        beta = "d" if problem.has_beta else "8x"
        launch = KernelLaunch(self._kernel(launches.compiler), blocks, fields, threads, beta)
        launches.add(launch, *slices, is_done)
        return Built.of(launches, f"{route}, in {work.phases} phases" if work.phases > 1 else route)

    def _kernel(self, compiler: Compiler) -> Kernel:
        work, tile = self.work, self.tile
        multiply_adds = self.weights * tile.rows * tile.columns
        # A light kernel is memory-bound and needs few registers. A heavy one with a vector of
        # groups would spill, and it is the slowest to compile again.
        light = tile.sums <= _LIGHT_SUMS and multiply_adds <= _LIGHT_MULTIPLY_ADDS
        heavy = tile.groups > 1 and multiply_adds > _HEAVY_MULTIPLY_ADDS
        most = 5 if light and work.problem.first.dtype == FLOAT32 else 3 if heavy else 4

        def compile_for(min_blocks: int) -> Kernel:
            name = _name(work, tile, self.max_sets, min_blocks)
            return compiler("ops/conv/direct.cu", name, activation(work.problem).source)

        return at_best_occupancy(compile_for, most)[0]

    def _grid_fields(self) -> list[int]:
        """Return direct.cu's `Launch` fields up to `slices`."""
        work, sets, (_, threads, per_block) = self.work, self.sets, self.grid
        down, across = self.tile.grid(work)
        border = BORDERS.index(work.problem.border)
        fields = [border, sets, self.tiles, threads // per_block, work.group_inputs]
        set_blocks, per_group = ceil_div(sets, per_block), work.group_outputs // self.tile.outputs
        for size in (set_blocks, per_block, per_group, across, down, work.depth.outputs):
            fields += size, divider(size)
        return fields


def objection(problem: ConvProblem) -> str | None:
    """Return why dnnbind's own kernels cannot take a problem, if they cannot."""
    filters, channels = problem.w.shape[0] // problem.geometry.groups, problem.w.shape[1]
    if min(filters, channels) > FEW_CHANNELS and not isinstance(problem, ImageProblem):
        return f"it takes groups with at most {FEW_CHANNELS} channels in or out"
    if problem.direction is Direction.DATA and sum(problem.geometry.stride) > _MAX_STRIDE_SUM:
        return f"it transposes strides whose sum is at most {_MAX_STRIDE_SUM}"
    return None


def candidates(work: Correlation) -> list[DirectCandidate]:
    """Return the direct kernel's candidates for fprop or dgrad, the most promising first."""
    return [DirectCandidate(work, tile) for tile in tiles(work)]


def addresses(work: Correlation) -> tuple[BufferSlice, ...]:
    """Return a kernel's input, filter, bias, residual and result. Absent ones are never read."""
    direction, given = work.problem.direction, named_slices(work.problem.operands)
    x, w, y = (given[name] for name in (*direction.inputs, direction.target))
    w = w._replace(offset=work.w_start_bytes)
    return x, w, given.get("bias", y), given.get("residual", y), y


def activation(problem: ConvProblem) -> Functor:
    """Return the epilogue functor, which a kernel applies to each finished sum."""
    total = Input(0, accumulator_dtype(problem.x.dtype))
    return functor(activate_for(problem.result.dtype, problem.activation, total), inputs=1)


def _name(work: Correlation, tile: Tile, max_sets: int, min_blocks: int) -> str:
    problem, (pass_rows, pass_columns) = work.problem, tile.taps_per_pass(work)
    residual = problem.result if problem.has_beta else problem.residual
    deep = any(phase.taps != 1 for phase in work.depth.phases) or tile.inputs < work.group_inputs
    return template(
        "direct",
        template("Launch", *(len(line.phases) for line in work.lines)),
        work.index_type,
        _walk(work.rows, tile.rows, pass_rows),
        _walk(work.columns, tile.columns, pass_columns),
        template("Channels", tile.groups, tile.inputs, tile.outputs, deep, max_sets),
        "MAPPED" if problem.border != "constant" else "FILL" if problem.value else "ZEROS",
        _input(work, tile.groups * tile.inputs),
        problem.w.dtype,
        template("Operand", problem.bias.dtype if problem.bias else "void"),
        _output(residual, work.columns.mem_strides.residual, tile),
        _output(problem.result, work.columns.mem_strides.y, tile),
        activation(problem).name,
        isinstance(problem, ImageProblem) and problem.may_be_separable,
        _THREADS,
        min_blocks,
    )


def _geometry(work: Correlation) -> list[int]:
    """Return direct.cu's `Launch` fields after `slices`."""
    problem, depth = work.problem, work.depth
    fields = [n for line in work.lines for n in itertools.chain([line.inputs], *line.phases)]
    fields += depth.stride, depth.dilation
    specs = {
        "x": problem.first,
        "residual": problem.residual or problem.result,
        "y": problem.result,
    }
    for name, spec in specs.items():
        fields += work.strides_of(name, spec)
    return [*fields, *work.w_strides, problem.bias.strides[0] if problem.bias else 0]


def _walk(line: Line, outputs: int, taps: int) -> str:
    least = min(phase.taps and (phase.taps - 1) % taps + 1 for phase in line.phases)
    return template("Walk", line.span(outputs, taps), least, line.taps > taps)


def _input(work: Correlation, channels: int) -> str:
    x = work.problem.first
    is_whole = channels == x.shape[1] and (channels == 1 or x.strides[1] == 1)
    if x.dtype.kind in "iu" and is_whole and work.columns.mem_strides.x == channels:
        return template("Packed", x.dtype)
    if x.strides[1] != 1 or x.shape[1] == 1:
        return template("Operand", x.dtype)
    return template("Operand", x.dtype, math.gcd(channels, widest_vector(x, 1)))


def _output(spec: Spec | None, column_stride: int, tile: Tile) -> str:
    """Return the `Operand` for the result or the residual. The kernel checks row alignment."""
    channels = tile.groups * tile.outputs
    if spec is None or (channels > 1 and spec.strides[1] != 1):
        return template("Operand", spec.dtype if spec else "void")
    run = (
        tile.columns * channels if column_stride == channels else math.gcd(channels, column_stride)
    )
    return template("Operand", spec.dtype, math.gcd(run, FULL_ALIGNMENT // spec.dtype.itemsize))
