"""The stem kernel: direct convolution on tensor cores, for a network's first layer.

cuDNN must first pad such a layer's few channels in memory. This kernel pads them as it loads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from dnnbind._backends.cuda.cards import AMPERE
from dnnbind._backends.cuda.jit.indexing import divider, widest_vector
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, even_share, template
from dnnbind._backends.cuda.ops.conv.correlation import Correlation
from dnnbind._backends.cuda.ops.conv.direct import activation, addresses
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.launch_list import LaunchList
from dnnbind._core.dtypes import is_half
from dnnbind._core.problems.conv import Direction, ImageProblem
from dnnbind._core.spec import Spec
from dnnbind.bindings.cuda._driver import DeviceProperties

# What one MMA instruction takes: a pixel's channels, taps, and the pixels of a row.
_CHANNELS, _TAPS, _COLUMNS = 4, 4, 16
_PIXEL_BYTES = 8
_SHARED_BYTES = 48 << 10
_BLOCKS_PER_SM = 2


@dataclass(frozen=True)
class StemCandidate(Candidate):
    """The stem kernel with one tile height, and one number of filters per block."""

    work: Correlation
    properties: DeviceProperties
    rows: int
    filters: int

    def __str__(self) -> str:
        return f"direct on tensor cores, tiles of {self.rows}x{_COLUMNS}x{self.filters}"

    @property
    def family(self) -> str:
        return "stem"

    @property
    def grid(self) -> tuple[int, int, int]:
        """How many sets of filters there are, and how many tiles across and down an image."""
        work = self.work
        sizes = work.group_outputs, work.columns.outputs, work.rows.outputs
        sets, across, down = map(ceil_div, sizes, (self.filters, _COLUMNS, self.rows))
        return sets, across, down

    @property
    def tiles(self) -> int:
        return self.work.problem.y.shape[0] * math.prod(self.grid[1:])

    @property
    def resident_blocks(self) -> int:
        return self.properties.multiprocessors * _BLOCKS_PER_SM

    @property
    def slots(self) -> int:
        """The taps of a filter row, plus a zero tap if that fills an MMA."""
        taps = self.work.columns.taps
        return taps + (taps % _TAPS == _TAPS - 1)

    @property
    def neighbours(self) -> str:
        """Which axis a thread can store vectors along: a `Neighbours` of stem.cu."""
        problem = self.work.problem
        specs = problem.y, problem.residual or problem.y
        columns = max(2, 3, key=problem.x.order.index)
        if all(_is_vectorizable(spec, 1, self.filters // 8) for spec in specs):
            return "FILTERS_OF_A_PIXEL"
        return (
            "PIXELS_OF_A_FILTER" if all(_is_vectorizable(s, columns, 4) for s in specs) else "NONE"
        )

    @property
    def fits(self) -> bool:
        """Whether the tile fits shared memory, and a block has a thread per input column."""
        work, columns = self.work, self.work.columns.reach(_COLUMNS, self.work.columns.taps)
        weights = ceil_div(work.rows.taps * self.slots, _TAPS) * (self.filters * _TAPS + 8)
        patch = work.rows.reach(self.rows, work.rows.taps) * columns
        nbytes = (weights + patch + self.filters) * _PIXEL_BYTES
        return columns <= THREADS and nbytes <= _SHARED_BYTES

    def build(self, launches: LaunchList) -> Built:
        # A persistent kernel: no more blocks than are resident, and about as many tiles for each.
        room = max(self.resident_blocks // self.grid[0], 1)
        blocks_per_set = even_share(self.tiles, room)
        kernel = launches.compiler(
            "ops/conv/stem.cu", self._name(), activation(self.work.problem).source
        )
        launch = KernelLaunch(kernel, blocks_per_set * self.grid[0], self._fields(blocks_per_set))
        x, w, *others = addresses(self.work)
        skipped = sum(line.phases[0].w_offset for line in self.work.lines) * w.spec.dtype.itemsize
        launches.add(launch, x, w._replace(offset=w.offset + skipped), *others)
        launches.engine = str(self)
        return Built.of(launches, str(self))

    def _name(self) -> str:
        work, problem = self.work, self.work.problem
        spans = (work.rows, self.rows), (work.columns, _COLUMNS)
        return template(
            "stem",
            problem.x.dtype,
            work.index_type,
            *(template("Patch", n, line.taps, line.stride, line.dilation) for line, n in spans),
            self.slots,
            work.group_inputs,
            self.filters,
            problem.bias.dtype if problem.bias else "void",
            problem.residual is not None,
            self.neighbours,
            activation(problem).name,
            _BLOCKS_PER_SM,
        )

    def _fields(self, blocks_per_set: int) -> list[int]:
        """Return the numbers in stem.cu's `Launch`."""
        work, problem, lines = self.work, self.work.problem, self.work.lines[1:]
        fields = [work.group_outputs, self.tiles, blocks_per_set]
        fields += (n for size in self.grid for n in (size, divider(size)))
        fields += (n for line in lines for n in line.extent)
        for name in ("x", "w", "residual", "y"):
            fields += work.strides_of(name, problem.operands.get(name, problem.y))
        return [*fields, problem.bias.strides[0] if problem.bias else 0]


def candidates(work: Correlation, properties: DeviceProperties) -> list[StemCandidate]:
    """Return the kernel's candidates, if it has any, the most promising first."""
    problem = work.problem
    if not (
        properties.capability >= AMPERE
        and problem.direction is Direction.FORWARD
        and not isinstance(problem, ImageProblem)
        and is_half(problem.x.dtype)
        and len(problem.x.shape) == 4
        and problem.x.shape[1] == work.group_inputs <= _CHANNELS
    ):
        return []
    # Sets of 64 filters halve the input loads. Prefer them if they are full and fill the GPU.
    wide = StemCandidate(work, properties, 16, 64)
    enough = wide.tiles * wide.grid[0] >= wide.resident_blocks
    sets = (64, 32) if enough and ceil_div(work.group_outputs, 32) % 2 == 0 else (32, 64)
    every = (StemCandidate(work, properties, rows, filters) for rows in (16, 8) for filters in sets)
    return [each for each in every if each.fits]


def _is_vectorizable(spec: Spec, axis: int, count: int) -> bool:
    """Tell whether an axis can be accessed in aligned vectors of `count` elements."""
    return widest_vector(spec, axis) % count == 0
