"""dnnbind's own kernel for thin or small dense layers, which fuses any activation and a gate."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from dnnbind._backends.cuda.cards import AMPERE
from dnnbind._backends.cuda.jit.indexing import aligned_elements, coarse_width, divider
from dnnbind._backends.cuda.jit.launch import KernelLaunch, ceil_div, template
from dnnbind._backends.cuda.ops.linear.base import LinearCandidate
from dnnbind._backends.cuda.ops.linear.staging import Operands, Staging, as_matrix, row_matrix
from dnnbind._backends.cuda.ops.linear.tiles import TILES, Tile
from dnnbind._backends.cuda.planning.candidate import Built
from dnnbind._backends.cuda.planning.launch_list import LaunchList
from dnnbind._core.dtypes import is_half
from dnnbind._core.problems.linear import GatedLinearProblem, LinearProblem
from dnnbind._core.spec import Spec
from dnnbind.bindings.cuda._driver import DeviceProperties

#: The elements of 16 bytes.
VECTOR = 8
#: The most rows or tiles, and the longest pitch, that the kernel's 32-bit arithmetic takes.
MAX_COUNT, MAX_PITCH = 2**30, 2**24


def objection(problem: LinearProblem, gpu: DeviceProperties) -> str | None:
    """Return why the kernel cannot take a problem, if it cannot."""
    if gpu.capability < AMPERE or not is_half(problem.x.dtype):
        return "takes only float16 and bfloat16, from Ampere on"
    product = Product.of(problem)
    pitches = (stride for spec in problem.operands.values() for stride in row_matrix(spec).strides)
    if max(product.rows, *map(product.blocks, TILES)) > MAX_COUNT or max(pitches) > MAX_PITCH:
        return "counts rows, tiles and the offsets within a tile in 32 bits"
    return None


class Product(NamedTuple):
    """A problem as the kernel sees it."""

    rows: int
    depth: int
    columns: int
    #: How many consecutive rows share a row of the gate; 0 without one.
    repeats: int
    #: The elements of a load from x, w or the gate, and of a store.
    load_width: int
    store_width: int

    @classmethod
    def of(cls, problem: LinearProblem) -> Product:
        (columns, depth), factors, repeats = problem.w.shape, [problem.x, problem.w], 0
        if isinstance(problem, GatedLinearProblem):
            factors.append(gate := _distinct_rows(problem.gate))
            repeats = problem.gate.size // gate.size
        load_width = coarse_width(_widest(*factors), VECTOR, problem.x.dtype.itemsize)
        rows = problem.result.size // columns
        return cls(
            rows, depth, columns, repeats, load_width, store_width(problem.result, problem.residual)
        )

    @property
    def is_aligned(self) -> bool:
        return self.load_width == self.store_width == VECTOR

    def blocks(self, tile: Tile) -> int:
        return ceil_div(self.rows, tile.rows) * ceil_div(self.columns, tile.columns)

    def gate_rows(self, tile: Tile) -> int:
        return self.repeats and tile.gate_rows(self.repeats)

    def fitted(self, tile: Tile) -> Tile:
        """Return the tile as it is compiled. Narrow accesses take more registers."""
        blocks = tile.blocks if self.is_aligned else tile.blocks // 2
        return tile.fitted(self.gate_rows(tile))._replace(blocks=blocks)

    def shared_bytes(self, tile: Tile) -> int:
        return self.fitted(tile).shared_bytes(self.gate_rows(tile), self.depth)

    def fields(self, tile: Tile, pitches: Iterable[int]) -> tuple[int, ...]:
        """Return the numbers in `Launch`, given the pitches of x, w, residual, gate and result."""
        across, repeats = ceil_div(self.columns, tile.columns), self.repeats or 1
        sizes = self.rows, self.columns, self.depth, self.rows // repeats
        return *sizes, *pitches, across, divider(across), repeats, divider(repeats)


class Mma(LinearCandidate):
    """The kernel, with one of `TILES`."""

    def __init__(self, problem: LinearProblem, tile: Tile) -> None:
        super().__init__(problem)
        self._tile = tile

    def __str__(self) -> str:
        return f"direct mma kernel, {self._tile} tiles"

    def add(self, launches: LaunchList, given: Operands) -> Built:
        product, tile = Product.of(self._problem), self._tile
        staging = Staging.of(launches, given, aligned=False)
        x, w, bias, residual, y = staging
        if gate := given.get("gate"):
            distinct = gate.seen_as(_distinct_rows(gate.spec))
            gate = as_matrix(launches, "gate", distinct, aligned=False)
        activation = self._activation()
        name = template(
            "linear_mma",
            x.spec.dtype,
            (bias or y).spec.dtype,
            bool(bias),
            bool(residual),
            product.gate_rows(tile),
            activation.name,
            template("Tile", *product.fitted(tile)),
            product.load_width,
            product.store_width == VECTOR,
        )
        pitches = ((each or y).spec.strides[0] for each in (x, w, residual, gate, y))
        launch = KernelLaunch(
            launches.compiler("ops/linear/mma.cu", name, activation.source),
            product.blocks(tile),
            product.fields(tile, pitches),
            tile.threads,
            shared_bytes=product.shared_bytes(tile),
        )
        launches.add(launch, *(each or y for each in (x, w, bias, residual, gate, y)))
        return staging.finish(launches, given, str(self), None)


def store_width(result: Spec, residual: Spec | None) -> int:
    """Return the elements of an access to these operands, whose last axis is the columns."""
    return VECTOR if _widest(result, residual or result) == VECTOR else 1


def _distinct_rows(gate: Spec) -> Spec:
    """Drop the innermost of the leading axes, as far as they only repeat a row."""
    shape, strides = list(gate.shape[:-1]), list(gate.strides[:-1])
    while shape and (shape[-1] == 1 or strides[-1] == 0):
        del shape[-1], strides[-1]
    return gate.restrided((*shape, gate.shape[-1]), (*strides, gate.strides[-1]))


def _widest(*specs: Spec) -> int:
    """Return the widest vector that tiles the rows of all these operands, once they are staged."""
    matrices = map(row_matrix, specs)
    return math.gcd(*(n for m in matrices for n in (m.shape[1], m.strides[0], aligned_elements(m))))
