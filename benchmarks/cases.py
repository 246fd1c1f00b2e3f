"""Timing one call beside PyTorch's and beside a copy, having checked its result."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.measure import FORMATS, capture, check, gpu_microseconds, heading, line


class Case(NamedTuple):
    """dnnbind's and PyTorch's functions of the same operands."""

    label: str
    operands: Callable[[], Sequence[torch.Tensor]]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    #: Takes the operands, and returns further ones for `theirs`: what its forward pass has kept.
    kept: Callable[..., Sequence[Any]] = lambda *operands: ()


class Times(NamedTuple):
    """Microseconds. `copy` is that of as many bytes as the call must read and write."""

    ours: float
    theirs: float
    copy: float

    @property
    def speedup(self) -> float:
        """Over PyTorch."""
        return self.theirs / self.ours

    @property
    def share_of_copy(self) -> float:
        """The speed, as a share of the copy's."""
        return self.copy / self.ours


def normal(shape: Sequence[int], layout: str = "NCHW", dtype: Any = torch.float16) -> torch.Tensor:
    """Return standard normal values on the GPU."""
    return torch.randn(tuple(shape), device="cuda").to(dtype, memory_format=FORMATS[layout])


def table(title: str, cases: Iterable[Case]) -> list[Times]:
    """Print and return the times of each case."""
    heading(f"{title} (µs)", "dnnbind", "PyTorch", "ratio", "of a copy")
    rows = []
    for case in cases:
        rows.append(times := measure(case))
        line(case.label, times.ours, times.theirs, times.speedup, times.share_of_copy)
    return rows


def measure(case: Case) -> Times:
    """Check the results against PyTorch's in float64, and time both."""
    operands = case.operands()
    results = [torch.from_dlpack(each) for each in _each(case.ours(*operands))]
    exact = [each.double() if each.dtype != torch.int64 else each for each in operands]
    for result, wanted in zip(
        results, _each(case.theirs(*exact, *case.kept(*exact))), strict=False
    ):
        check(result, wanted, 1e-4)
    half = torch.empty(sum(each.nbytes for each in (*operands, *results)) // 8, device="cuda")
    other, kept = torch.empty_like(half.normal_()), case.kept(*operands)
    works = (
        lambda: case.ours(*operands),
        lambda: case.theirs(*operands, *kept),
        lambda: torch.mul(half, 1, out=other),  # a graph's memcpy is slower than a kernel
    )
    return Times(*gpu_microseconds(list(map(capture, works)), 3))


def _each(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else [results]
