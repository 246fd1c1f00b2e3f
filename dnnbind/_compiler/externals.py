"""The memory that a traced function uses and does not own: arguments, and arrays it closes over.

A *staged* array lies on the host while the work is on a GPU. Each call uploads it, and downloads it
again if it was written.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dnnbind._compiler.values import Value
from dnnbind._core.dtypes import UINT8
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, make_spec
from dnnbind._core.view import View

# The digest of a larger array covers only a sample, and so does not identify the array.
_SMALL_BYTES, _SAMPLE_SIZE = 1 << 20, 1 << 12


@dataclass(eq=False)
class External:
    """One array. A call's `sources` have a view for each."""

    #: The position among the call's arrays; or ``None``, and the array itself.
    argument: int | None
    view: View | None
    #: The spec of its copy, if it is staged.
    staged: Spec | None
    #: The address of its first element in the trace, and the bytes that it spans there.
    ptr: int
    span: range
    is_read: bool = False
    is_written: bool = False
    #: Whether only the function has it, as it has a list's array. Each call starts it afresh.
    is_private: bool = False
    #: That of a host array which the function closes over, as it was first used. An array over
    #: `bytes`, as a model's weights are, cannot change and has none.
    digest: bytes = b""

    @classmethod
    def of(cls, argument: int | None, view: View, traced: View) -> External:
        """Describe `view`, for which `traced` stands in the trace."""
        staged = traced.spec if traced.spec.on_gpu != view.spec.on_gpu else None
        if argument is not None:
            return cls(argument, None, staged, traced.ptr, span_of(traced))
        may_change = not view.spec.on_gpu and not isinstance(owner_of(view), bytes)
        digest = digest_of(view) if may_change else b""
        return cls(None, view.owning(), staged, traced.ptr, span_of(traced), digest=digest)

    @property
    def key(self) -> Hashable:
        """What tells a constant array from others, in any trace, for as long as it is alive."""
        assert self.view
        by_content = self.is_private and self.view.spec.nbytes <= _SMALL_BYTES
        return self.digest if by_content else self.view.ptr, self.view.spec


class Block(NamedTuple):
    """The externals that are one value of the graph, which begins at the address `base`."""

    value: Value
    base: int
    members: list[External]


def span_of(view: View) -> range:
    """Return the addresses from a view's lowest byte to its highest."""
    low, high = view.spec.reach
    return range(view.ptr + low, view.ptr + high)


def owner_of(view: View) -> object:
    """Return the object whose memory a view shows, through any views of NumPy's."""
    owner = view.buffer.owner
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return owner


def digest_of(view: View) -> bytes:
    """Return a hash of a host array's values."""
    values = view.numpy()
    if values.nbytes > _SMALL_BYTES:
        values = values.flat[:: values.size // _SAMPLE_SIZE | 1]
    return hashlib.sha256(values.tobytes()).digest()


def as_bytes(view: View, span: range) -> View:
    """Return other addresses of a view's buffer, as one row of bytes."""
    spec = make_spec((len(span),), (1,), UINT8, view.spec.device, span.start % FULL_ALIGNMENT)
    return View(view.buffer, span.start, spec)


def overlapping(spans: dict[int, range]) -> list[list[int]]:
    """Split keys into the sets whose spans meet, directly or through others."""
    sets: list[list[int]] = []
    end = 0
    for start, stop, key in sorted((s.start, s.stop, key) for key, s in spans.items() if s):
        if sets and start < end:
            sets[-1].append(key)
        else:
            sets.append([key])
        end = max(end, stop)
    return sets


def written_state(externals: Sequence[External]) -> list[View]:
    """Return the arrays that the function closes over and writes, if only through an argument."""
    blocks = (b.members for b in blocks_of(externals) if any(m.is_written for m in b.members))
    return [m.view for members in blocks for m in members if m.view and not m.is_private]


def blocks_of(externals: Sequence[External]) -> list[Block]:
    """Merge the externals that overlap in every call that the program serves."""
    sets: list[Iterable[int]] = []
    for members in overlapping({i: each.span for i, each in enumerate(externals)}):
        if any(externals[i].is_written for i in members):
            sets.append(members)
            continue
        sets += ([i] for i in members if externals[i].argument is not None)
        sets += overlapping({i: externals[i].span for i in members if externals[i].view})
    blocks = []
    for indices in sets:
        together = [externals[i] for i in indices]
        base = min(each.span.start for each in together) // FULL_ALIGNMENT * FULL_ALIGNMENT
        blocks.append(Block(Value(max(each.span.stop for each in together) - base), base, together))
    return blocks
