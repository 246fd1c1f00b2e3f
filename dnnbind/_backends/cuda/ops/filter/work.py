"""What the launches of one filter have in common."""

from __future__ import annotations

from typing import NamedTuple

from dnnbind._backends.cuda.jit.launch import SMALL_PROBLEM
from dnnbind._backends.cuda.planning.launch_list import BufferSlice
from dnnbind._core.dtypes import DType
from dnnbind._core.spec import Spec

# Above this many multiply-adds, even a small problem repays a kernel of its own.
_WORTH_UNROLLING = 1 << 25


class Work(NamedTuple):
    """`real` is the type of the sums, and `value` lies beyond a constant border."""

    real: DType
    value: float
    #: Whether it takes the one kernel that serves all lengths of filter.
    is_small: bool
    skips_zeros: bool = False
    #: The weights, unless the filters hold them; and whether they are factor.cu's.
    memory: BufferSlice | None = None
    is_factored: bool = False


def is_small(x: Spec, taps: int) -> bool:
    """Tell whether a filter with so many multiply-adds an element is not worth compiling for."""
    return x.size < SMALL_PROBLEM and x.size * taps < _WORTH_UNROLLING
