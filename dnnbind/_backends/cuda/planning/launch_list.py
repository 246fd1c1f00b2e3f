"""A route's fixed list of launches, with its temporaries in the workspace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dnnbind._backends.base import Scalars
from dnnbind._backends.cuda.jit.elementwise import copy_kernel, fill_kernel
from dnnbind._backends.cuda.jit.launch import Compiler, ceil_div
from dnnbind._core.spec import BLOCK_ALIGNMENT, Spec, packed_spec

#: The slot of the scratch memory, which comes after the operands'.
WORKSPACE = -1

#: Takes addresses, a stream and numbers, and queues work on the current GPU.
Work = Callable[[Sequence[int], int, Scalars], None]


class Place(NamedTuple):
    """A tensor within one of a call's addresses: an operand's, or the scratch memory's."""

    slot: int
    spec: Spec
    offset: int = 0

    def seen_as(self, spec: Spec) -> Place:
        return self._replace(spec=spec)


def aligned(nbytes: int) -> int:
    """Round a size up, so that what follows it in scratch memory is aligned."""
    return ceil_div(nbytes, BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT


def operand_places(*specs: Spec | None) -> list[Place]:
    """Return the places of a problem's inputs and results, leaving out those that it lacks."""
    return [Place(slot, spec) for slot, spec in enumerate(filter(None, specs))]


def named_places(operands: Mapping[str, Spec]) -> dict[str, Place]:
    """Like `operand_places`, by name."""
    return dict(zip(operands, operand_places(*operands.values()), strict=True))


class Steps:
    """Starts empty, and is filled by the function that solves its problem."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self.workspace_bytes = 0
        self._steps: list[tuple[Work, tuple[Place, ...], slice]] = []

    def add(self, work: Work, *places: Place, scalars: slice = slice(0)) -> None:
        """Append work on these places, which gets that slice of the call's scalars."""
        self._steps.append((work, places, scalars))

    def scratch(self, spec: Spec) -> Place:
        """Reserve room for a dense tensor."""
        place = Place(WORKSPACE, spec, self.workspace_bytes)
        self.workspace_bytes += aligned(spec.nbytes)
        return place

    def row_major(self, place: Place) -> Place:
        """Return `place` if it is packed in row-major order, else room for a copy that is."""
        spec = place.spec
        return (
            place
            if spec.is_packed(False)
            else self.scratch(packed_spec(spec.shape, spec.dtype, None))
        )

    def copy(self, dst: Place, src: Place) -> Place:
        """Append a copy, unless there is nothing to copy. Returns `dst`."""
        if dst != src and dst.spec.size:
            self.add(copy_kernel(self.compiler, dst.spec, src.spec), dst, src)
        return dst

    def clear(self, dst: Place) -> None:
        """Append the writing of zeros."""
        self.add(fill_kernel(self.compiler, dst.spec), dst)

    def launch(self, slots: Sequence[int], stream: int, scalars: Scalars) -> None:
        """Queue the steps on these addresses, with their GPU current."""
        for work, places, wanted in self._steps:
            work([slots[slot] + offset for slot, _, offset in places], stream, scalars[wanted])
