"""The memory that a traced function uses and does not own: arguments, and arrays it closes over.

A *staged* array lies on the host while the work is on a GPU. Each call uploads it, and downloads it
again if it was written.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dnnbind._backends import HOST
from dnnbind._compiler.values import Value
from dnnbind._core.buffer import Buffer
from dnnbind._core.dtypes import UINT8, Array
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, make_spec
from dnnbind._core.view import View
from dnnbind.errors import NotSupportedError

# Up to this size a host array's content is remembered as it is first used.
_SMALL_BYTES = 1 << 20

#: For each set of arrays that overlap, and of which one is written: each one's index and distance.
Aliasing = tuple[tuple[tuple[int, int], ...], ...]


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
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def of(cls, argument: int | None, view: View, traced: View) -> External:
        """Describe `view`, for which `traced` stands in the trace."""
        staged = traced.spec if traced.spec.on_gpu != view.spec.on_gpu else None
        if argument is not None:
            return cls(argument, None, staged, traced.ptr, span_of(traced))
        is_small = not view.spec.on_gpu and view.spec.nbytes <= _SMALL_BYTES
        content = view.numpy().tobytes() if is_small else None
        return cls(None, view.owning(), staged, traced.ptr, span_of(traced), content=content)

    @property
    def key(self) -> Hashable:
        """What tells a constant array from others, in any trace, for as long as it is alive."""
        assert self.view
        by_content = self.is_private and self.content is not None
        return self.content if by_content else self.view.ptr, self.view.spec


class Block(NamedTuple):
    """The externals that are one value of the graph, which begins at the address `base`."""

    value: Value
    base: int
    members: list[External]


def span_of(view: View) -> range:
    """Return the addresses from a view's lowest byte to its highest."""
    low, high = view.spec.reach
    return range(view.ptr + low, view.ptr + high)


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


def aliasing(externals: Sequence[External], sources: Sequence[View]) -> Aliasing:
    """Return what a program must know of a call's addresses: the overlaps that a write sees."""
    spans = {i: span_of(view) for i, view in enumerate(sources) if not externals[i].is_private}
    return tuple(
        sorted(
            tuple((i, sources[i].ptr - sources[members[0]].ptr) for i in members)
            for members in overlapping(spans)
            if len(members) > 1 and any(externals[i].is_written for i in members)
        )
    )


def check_staging(externals: Sequence[External], pattern: Aliasing) -> None:
    """Raise if a write to one upload should show in another."""
    if any(externals[i].staged for members in pattern for i, _ in members):
        raise NotSupportedError(
            "the function writes to a host array that overlaps another one which it uses; "
            "move their memory to the GPU with asarray"
        )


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


def check_unchanged(externals: Iterable[External]) -> None:
    """Raise if NumPy has changed a small array after an operation took it."""
    for each in externals:
        if each.view and each.content is not None and each.view.numpy().tobytes() != each.content:
            raise NotSupportedError(
                f"the function changes a host array, {each.view.spec}, after passing it to "
                "dnnbind, which a compiled call would not repeat; change it with out="
            )


def find_private(externals: Iterable[External], freeze: bool) -> None:
    """Mark the NumPy arrays that nothing but the trace holds: the function has made them.

    The test is to let go of them, so those that pass it are replaced by copies. A large array that
    is frozen anyway is spared that.
    """
    by_array: dict[int, list[External]] = {}
    for each in externals:
        if each.view and (array := _owning_array(each.view)) is not None:
            by_array.setdefault(id(array), []).append(each)
            del array
    for members in by_array.values():
        if not freeze or any(each.is_written or each.content is not None for each in members):
            _let_go(members)


def _owning_array(view: View) -> Array | None:
    array = view.buffer.owner
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array if isinstance(array, np.ndarray) else None


def _let_go(members: list[External]) -> None:
    views = [each.view for each in members if each.view]
    array, places = _owning_array(views[0]), [(view.ptr, view.spec) for view in views]
    buffers = [weakref.ref(view.buffer) for view in views]
    span = range(min(span_of(v).start for v in views), max(span_of(v).stop for v in views))
    bytes_spec = as_bytes(views[0], span).spec
    del views
    for each in members:
        each.view = None

    if any(buffer() for buffer in buffers):  # a Tensor holds it
        owner, shift = array, 0
    else:
        room = np.empty(len(span) + FULL_ALIGNMENT, UINT8)
        start = (span.start - room.ctypes.data) % FULL_ALIGNMENT
        whole = View(Buffer(HOST.default_stream), span.start, bytes_spec)
        room[start : start + len(span)] = whole.numpy()
        survivor = weakref.ref(array)
        del array
        owner, shift = survivor(), 0
        if owner is None:
            owner, shift = room, room.ctypes.data + start - span.start
            for each in members:
                each.is_private = True
    for each, buffer, (ptr, spec) in zip(members, buffers, places, strict=True):
        each.view = View(buffer() or Buffer(HOST.default_stream, owner), ptr + shift, spec)
