"""The tile shapes of mma.cu, and what each takes of an SM."""

from __future__ import annotations

from typing import NamedTuple

from dnnbind._backends.cuda.jit.launch import WARP, ceil_div

# The shared memory that a block can have on every GPU from Ampere on, and without asking for it.
_MOST_SHARED_BYTES, _DEFAULT_SHARED_BYTES = 99 << 10, 48 << 10
_FEW_GATE_ROWS = 8


class Tile(NamedTuple):
    """The arguments of `Tile` in mma.cu."""

    rows: int
    columns: int
    #: Of one stage.
    depth: int
    #: The warps along the rows, the columns and the depth.
    down: int
    across: int
    splits: int
    stages: int
    #: How many blocks fit an SM's registers.
    blocks: int
    #: Whether each operand is read through L1, and not straight from L2.
    caches_x: bool = False
    caches_w: bool = False

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    @property
    def warps(self) -> int:
        return self.down * self.across * self.splits

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def gate_rows(self, repeats: int) -> int:
        """Return the rows of a gate that a stage holds, if each serves `repeats` rows of x."""
        spanned = ceil_div(self.rows - 1, repeats) + 1
        return _FEW_GATE_ROWS if spanned <= _FEW_GATE_ROWS else self.rows

    def fitted(self, gate_rows: int) -> Tile:
        """Return the tile with no more stages than fit a block's shared memory."""
        fitting = _MOST_SHARED_BYTES // self._stage_bytes(gate_rows)
        return self._replace(stages=min(self.stages, fitting))

    def shared_bytes(self, gate_rows: int, depth: int) -> int:
        """Return a block's shared memory. A short depth takes less, so that more blocks fit."""
        stage = self._stage_bytes(gate_rows)
        sums = self.rows * self.columns * 4 * self.splits if self.splits > 1 else 0
        needed = max(min(ceil_div(depth, self.depth), self.stages) * stage, sums)
        # A raised limit belongs to the kernel, so all of its launches must ask for the same.
        return needed if needed <= _DEFAULT_SHARED_BYTES else max(self.stages * stage, sums)

    def _stage_bytes(self, gate_rows: int) -> int:
        return 2 * (self.rows + self.columns + gate_rows) * self.depth


#: A dense layer's. The first two have shallow stages and many blocks to an SM, for thin products,
#: whose blocks would all queue for the same few lines of w in L2. The others get smaller and
#: deeper, so that a small product has many blocks and all of its loads in flight. They are few, so
#: that a new size seldom compiles.
TILES = (
    Tile(128, 64, 32, down=4, across=1, splits=1, stages=4, blocks=4, caches_w=True),
    Tile(128, 32, 32, down=4, across=1, splits=1, stages=4, blocks=7, caches_w=True),
    Tile(64, 32, 64, down=4, across=1, splits=1, stages=6, blocks=7),
    Tile(16, 16, 256, down=1, across=1, splits=8, stages=6, blocks=4),
)
