"""What NumPy did during a trace: changing an array that was used, or making one."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import numpy as np

from dnnbind._backends import HOST
from dnnbind._compiler.externals import External, as_bytes, digest_of, owner_of, span_of
from dnnbind._core.buffer import Buffer
from dnnbind._core.dtypes import UINT8, Array
from dnnbind._core.spec import FULL_ALIGNMENT
from dnnbind._core.view import View
from dnnbind.errors import NotSupportedError


def check_unchanged(externals: Iterable[External]) -> None:
    """Raise if NumPy has changed an array after an operation took it."""
    for each in externals:
        if each.view and each.digest and digest_of(each.view) != each.digest:
            raise NotSupportedError(
                f"the function changes a host array, {each.view.spec}, after passing it to "
                "dnnbind, which a compiled call would not repeat; change it with out="
            )


def find_private(externals: Iterable[External]) -> None:
    """Mark the NumPy arrays that nothing but the trace holds: the function has made them."""
    by_array: dict[int, list[External]] = {}
    for each in externals:
        if each.view and _owning_array(each.view) is not None:
            by_array.setdefault(id(_owning_array(each.view)), []).append(each)
    for members in by_array.values():
        _let_go(members)


def _owning_array(view: View) -> Array | None:
    return owner if isinstance(owner := owner_of(view), np.ndarray) else None


def _let_go(members: list[External]) -> None:
    """Drop the views of one array, and see whether it survives. If not, a copy takes its place."""
    views = [each.view for each in members if each.view]
    array, places = _owning_array(views[0]), [(view.ptr, view.spec) for view in views]
    buffers = [weakref.ref(view.buffer) for view in views]
    span = range(min(span_of(v).start for v in views), max(span_of(v).stop for v in views))
    del views
    for each in members:
        each.view = None

    shift = 0
    if not any(buffer() for buffer in buffers):  # as one would be if a Tensor held the array
        copy, start = _aligned_copy(View(Buffer(HOST.default_stream, array), *places[0]), span)
        survivor = weakref.ref(array)
        del array
        if (array := survivor()) is None:
            array, shift = copy, start - span.start
            for each in members:
                each.is_private = True
    for each, buffer, (ptr, spec) in zip(members, buffers, places, strict=True):
        each.view = View(buffer() or Buffer(HOST.default_stream, array), ptr + shift, spec)


def _aligned_copy(view: View, span: range) -> tuple[Array, int]:
    """Return a copy of these bytes of a view's buffer, and its address, which is aligned alike."""
    room = np.empty(len(span) + FULL_ALIGNMENT, UINT8)
    start = (span.start - room.ctypes.data) % FULL_ALIGNMENT
    room[start : start + len(span)] = as_bytes(view, span).numpy()
    return room, room.ctypes.data + start
