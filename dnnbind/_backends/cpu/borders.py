"""Reading an array beyond its edges."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from dnnbind._core.dtypes import Array


def extend(
    patch: Array, x: Array, origins: Sequence[int], borders: Sequence[str], value: float
) -> None:
    """Fill a patch with the box of `x` that begins at `origins`, and may stick out anywhere."""
    for runs in itertools.product(*map(_runs, origins, patch.shape, x.shape, borders)):
        targets, sources = zip(*runs, strict=True)
        patch[targets] = value if None in sources else x[sources]


def _runs(origin: int, length: int, size: int, border: str) -> Iterator[tuple[slice, slice | None]]:
    """Yield slices of the patch along one axis, each with that of the array, or ``None``."""
    at, stop = origin, origin + length
    while at < stop:
        source: slice | None
        if 0 <= at < size:
            count = min(size, stop) - at
            source = slice(at, at + count)
        elif border in ("constant", "replicate") or size == 1:
            count, edge = (min(0, stop) - at, 0) if at < 0 else (stop - at, size - 1)
            source = None if border == "constant" else slice(edge, edge + 1)
        else:
            period = {"wrap": size, "reflect": 2 * size, "reflect101": 2 * size - 2}[border]
            phase = at % period
            count = min((size if phase < size else period) - phase, stop - at)
            source = slice(phase, phase + count)
            if phase >= size:
                first = period - phase - (border == "reflect")
                source = slice(first, first - count if first >= count else None, -1)
        yield slice(at - origin, at - origin + count), source
        at += count
