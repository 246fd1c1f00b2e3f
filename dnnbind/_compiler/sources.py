"""A call's *sources*: a view for each external. And which of them overlap.

A function may close over hundreds of weights, so a call's work here is only for its arguments.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dnnbind._compiler.externals import External, overlapping, span_of
from dnnbind._core.view import View
from dnnbind.errors import NotSupportedError

#: For each set of arrays that overlap, and of which one is written: each one's index and distance.
Aliasing = tuple[tuple[tuple[int, int], ...], ...]


class Sources:
    """Finds the sources for the calls of one program."""

    def __init__(self, externals: Sequence[External]) -> None:
        self._externals = externals
        self._views: list[Any] = [each.view for each in externals]
        #: The position among a call's arrays, by the index among the externals.
        self._arguments = {i: m.argument for i, m in enumerate(externals) if m.argument is not None}
        self.written_arguments = [
            at for i, at in self._arguments.items() if externals[i].is_written
        ]

        spans = {i: span_of(view) for i, view in enumerate(self._views) if view}
        self._among_closed_over = self._aliasing(spans, self._views)
        self._closed_over = _Addresses(spans, overlapping(spans))
        self._state = _Addresses(spans, self._written_sets(spans))

    def of(self, views: Sequence[View]) -> list[View]:
        """Return the sources, given the views of a call's arrays."""
        sources = self._views.copy()
        for i, position in self._arguments.items():
            sources[i] = views[position]
        return sources

    def aliasing(self, sources: Sequence[View]) -> Aliasing:
        """Return what a program must know of a call's addresses: the overlaps that a write sees."""
        spans, end, written_end = [], 0, 0
        for i in self._arguments:
            span = span_of(sources[i])
            spans.append((span.start, span.stop, self._externals[i].is_written))
        for start, stop, is_written in sorted(spans):
            others = self._closed_over if is_written else self._state
            if start < (end if is_written else written_end) or others.meet(start, stop):
                return self._aliasing(dict(enumerate(map(span_of, sources))), sources)
            end, written_end = max(end, stop), max(written_end, stop * is_written)
        return self._among_closed_over

    def check_staging(self, views: Sequence[View]) -> None:
        """Raise if a write to one upload should show in another."""
        sets = self.aliasing(self.of(views))
        if any(self._externals[i].staged for members in sets for i, _ in members):
            raise NotSupportedError(
                "the function writes to a host array that overlaps another one which it uses; "
                "move their memory to the GPU with asarray"
            )

    def _written_sets(self, spans: dict[int, range]) -> list[list[int]]:
        sets = overlapping(spans)
        return [each for each in sets if any(self._externals[i].is_written for i in each)]

    def _aliasing(self, spans: dict[int, range], sources: Sequence[View]) -> Aliasing:
        return tuple(
            sorted(
                tuple((i, sources[i].ptr - sources[members[0]].ptr) for i in members)
                for members in self._written_sets(spans)
                if len(members) > 1
            )
        )


class _Addresses:
    """Those that some of the sets from `overlapping` cover."""

    def __init__(self, spans: Mapping[int, range], sets: Iterable[list[int]]) -> None:
        self._starts, self._stops = [], []
        for members in sets:
            self._starts.append(spans[members[0]].start)
            self._stops.append(max(spans[i].stop for i in members))

    def meet(self, start: int, stop: int) -> bool:
        return bisect.bisect_right(self._stops, start) < bisect.bisect_left(self._starts, stop)
