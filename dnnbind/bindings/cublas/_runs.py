"""Cutting long vectors into runs that cuBLAS handles well."""

from __future__ import annotations

# Once a strided result spans 2**31 elements, cuBLAS 13.1's transposed gemv writes to wrong
# addresses. With any size past that, it also sums hundreds of times more slowly.
_MAX_SPAN = 2**30


def runs(length: int, stride: int) -> list[tuple[int, int]]:
    """Split a vector into one or more runs, as (first, count), each within `_MAX_SPAN`."""
    most = max(_MAX_SPAN // abs(stride), 1)
    return [(first, min(most, length - first)) for first in range(0, length or 1, most)]


def lowest(first: int, count: int, length: int, stride: int) -> int:
    """Return how far a run's lowest address is from its vector's, in elements."""
    return (first if stride > 0 else length - first - count) * abs(stride)
