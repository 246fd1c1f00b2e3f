"""The candidates of dnnbind's own attention kernels, which take any problem."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dnnbind._backends.cuda.jit.indexing import divider
from dnnbind._backends.cuda.jit.launch import KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.planning.candidate import Built, Candidate
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, named_slices
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import FLOAT64, DType, accumulator_dtype
from dnnbind._core.problems.attention import SATURATED, AnyAttention, AttentionProblem
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, packed_spec
from dnnbind.bindings.cuda._driver import DeviceProperties

KERNELS = "ops/attention/attention.cu"
# `Role` in tiles.cuh; and those that are read or written in chunks.
_OPERANDS = ("q", "k", "v", "mask", "y", "stats", "dy", "dq", "dk", "dv", "norms")
_DATA = ("q", "k", "v", "y", "dy", "dq", "dk", "dv")
_THREADS, _CHUNK, _NORMS = 128, 4, 3
# A block's rows. The larger tile reads less shared memory for each multiply-add.
_LARGE_TILE, _SMALL_TILE = 64, 32
# Of a thread's registers, how many its sums and loads may take for 3 blocks to fit an SM.
_ROOM_WITH_THREE_BLOCKS = 112


class Tile(NamedTuple):
    """The parameters of `Tiles` in tiles.cuh, and the blocks that an SM should hold."""

    rows: int
    columns: int
    width: int
    depth: int
    min_blocks: int

    @classmethod
    def of(cls, rows: int, dtype: DType, head_size: int, results: int) -> Tile:
        """Return the tile of a kernel that sums so many `results`, of up to `head_size` columns."""
        slices = ceil_div(head_size, 64 if dtype == FLOAT64 else 128)
        width = 32 * ceil_div(head_size, 32 * slices)
        if dtype == FLOAT64:
            return cls(rows, 32, width, 16, 2)
        sums = rows * (64 + results * width)
        for depth in (32, 16):
            if sums + depth * (rows + 64) <= _ROOM_WITH_THREE_BLOCKS * _THREADS:
                return cls(rows, 64, width, depth, 3)
        return cls(rows, 64, width, 32, 2)


@dataclass(frozen=True)
class DirectCandidate(Candidate):
    """The kernels of attention.cu, for blocks that own so many `rows`."""

    problem: AnyAttention
    rows: int

    def __str__(self) -> str:
        return f"direct, tiles of {self.rows} rows"

    def build(self, launches: LaunchList) -> Built:
        problem, launches.engine = self.problem, str(self)
        slices = named_slices(problem.operands)
        if not math.prod(problem.q.shape[:3]):  # without queries, dk and dv are zeros
            for name in problem.outputs:
                if slices[name].spec.size:
                    launches.clear(slices[name])
        elif isinstance(problem, AttentionProblem):
            self._add(launches, "attend", slices, ["y"])
        else:
            self._add_gradients(launches, slices)
        return Built.of(launches, str(self))

    def _add_gradients(self, launches: LaunchList, slices: dict[str, BufferSlice]) -> None:
        q, k, v = self.problem.q, self.problem.k, self.problem.v
        norms = packed_spec((*q.shape[:3], _NORMS), accumulator_dtype(q.dtype), None)
        slices["norms"] = launches.scratch(norms)
        self._add(launches, "query_gradient", slices, ["dq"])
        both = {name: slices.pop(name) for name in ("dk", "dv")}
        for results in [["dk", "dv"]] if k.shape[1] == v.shape[1] else [["dk"], ["dv"]]:
            written = {name: both[name] for name in results}
            if k.shape[2]:
                self._add(launches, "key_gradients", slices | written, results)

    def _add(
        self, launches: LaunchList, name: str, slices: Mapping[str, BufferSlice], results: list[str]
    ) -> None:
        """Append a kernel whose blocks cover `results`. It writes nothing that `slices` lacks."""
        problem, specs = self.problem, {key: each.spec for key, each in slices.items()}
        batch, heads, length, _ = specs[results[0]].shape
        head_size = max(1, *(specs[each].shape[3] for each in results))
        tile = Tile.of(self.rows, problem.q.dtype, head_size, 2 if name == "key_gradients" else 1)
        grid = ceil_div(head_size, tile.width), ceil_div(length, tile.rows), heads
        fields = [bits_of(problem.scale), bits_of(SATURATED), problem.causal]
        fields += problem.q.shape[1] // heads, *(n for size in grid for n in (size, divider(size)))
        fields += (n for each in _OPERANDS for n in _layout(problem, each, specs.get(each)))
        tiles = template(
            "Tiles",
            problem.q.dtype,
            problem.mask.dtype if problem.mask else "void",
            index_type(*specs.values()),
            all(has_aligned_rows(specs[each], _CHUNK) for each in _DATA if each in specs),
            *tile[:4],
        )
        kernel = launches.compiler(KERNELS, template(name, tiles, tile.min_blocks))
        blocks = batch * grid[0] * grid[1] * heads
        addresses = (slices.get(each, slices["q"]) for each in _OPERANDS)
        launches.add(KernelLaunch(kernel, blocks, fields, _THREADS), *addresses)


def candidates(problem: AnyAttention, properties: DeviceProperties) -> list[DirectCandidate]:
    """Return the candidates, best first. Small tiles are for a GPU that large ones leave idle."""
    if not problem.multiply_adds:  # there is nothing to tune
        return [DirectCandidate(problem, _SMALL_TILE)]
    batch, heads, queries, _ = problem.scores_shape
    fills_gpu = batch * heads * ceil_div(queries, _LARGE_TILE) >= properties.multiprocessors
    order = 1 if fills_gpu and queries > _SMALL_TILE else -1
    return [DirectCandidate(problem, rows) for rows in (_LARGE_TILE, _SMALL_TILE)[::order]]


def bits_of(number: float) -> int:
    """Return a double as one of a launch's sizes."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _layout(problem: AnyAttention, name: str, spec: Spec | None) -> Shape:
    """Return the fields of `Layout` in tiles.cuh."""
    if spec is None:
        return 0, 0, 0, 0, 0, 0, 1, divider(1)
    if name == "mask":
        spec = spec.broadcast(problem.scores_shape)
    group = problem.q.shape[1] // spec.shape[1]
    return *spec.shape[2:], *spec.strides, group, divider(group)


def has_aligned_rows(spec: Spec, width: int) -> bool:
    """Tell whether rows are contiguous, and made of whole, aligned chunks of `width` elements."""
    steps = (spec.strides[axis] for axis in range(3) if spec.shape[axis] > 1)
    is_whole = not any(n % width for n in (*steps, spec.shape[3]))
    is_aligned = spec.alignment >= min(width * spec.dtype.itemsize, FULL_ALIGNMENT)
    return spec.strides[3] == 1 and is_whole and is_aligned
