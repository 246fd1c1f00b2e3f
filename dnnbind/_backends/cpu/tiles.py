"""What the CPU's convolutions share: tiles that bound their memory, and the epilogue."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from dnnbind._backends.cpu.elementwise import activated
from dnnbind._backends.cpu.patches import Box
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import Array, accumulator_dtype, convert
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.conv import ConvProblem
from dnnbind._core.view import View

#: With fewer contiguous channels than this, NumPy's inner loop is better run along the rows.
ENOUGH_CHANNELS = 16


class Tiles:
    """The boxes that cover a tensor. `fits` accepts or rejects a size of (images, *spatial)."""

    def __init__(self, shape: Shape, fits: Callable[[Shape], bool]) -> None:
        self._positions = (shape[0], *shape[2:])
        size = [max(n, 1) for n in self._positions]
        while max(size) > 1 and not fits(tuple(size)):
            axis = next(axis for axis, n in enumerate(size) if n > 1)
            size[axis] = -(-size[axis] // 2)
        self.size = tuple(size)

    def __iter__(self) -> Iterator[Box]:
        cuts = [
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(self._positions, self.size, strict=True)
        ]
        return ((images, slice(None), *rest) for images, *rest in itertools.product(*cuts))


class TiledConv(abc.ABC):
    """A convolution that is computed a tile at a time."""

    engine: str

    def __init__(self, problem: ConvProblem) -> None:
        self._problem = problem
        self._dtype = accumulator_dtype(problem.x.dtype)

    def run(self, views: Sequence[View], scalars: Scalars) -> None:
        operands = zip(self._problem.operands, views, strict=True)
        arrays = {name: view.numpy() for name, view in operands}
        for box, sums in self._sums(arrays):
            _store(self._problem, arrays, box, sums, scalars)

    @abc.abstractmethod
    def explain(self) -> list[str]:
        """Return the lines that `Plan.explain` shows."""

    @abc.abstractmethod
    def _sums(self, arrays: Mapping[str, Array]) -> Iterator[tuple[Box, Array]]:
        """Yield each box of the result with its sums. `arrays` holds the operands by name."""


def _store(
    problem: ConvProblem, arrays: Mapping[str, Array], box: Box, sums: Array, scalars: Scalars
) -> None:
    """Apply the epilogue to a box's sums, which it may overwrite, and write them to the result."""
    target = arrays[problem.direction.target][box]
    if problem.bias:
        sums += arrays["bias"].astype(sums.dtype).reshape(-1, *[1] * (sums.ndim - 2))
    if problem.residual:
        sums += arrays["residual"][box].astype(sums.dtype, copy=False)
    if problem.has_beta:
        sums += scalars[0] * target.astype(sums.dtype, copy=False)
    sums = activated(problem.activation, sums)
    if target.dtype.kind in "iu":
        sums = convert(sums, target.dtype)
    if target.shape[1] >= ENOUGH_CHANNELS:
        target[...] = sums
        return
    # NumPy's inner loop follows the target, which may be only a few channels long.
    for channel in range(target.shape[1]):
        target[:, channel] = sums[:, channel]
