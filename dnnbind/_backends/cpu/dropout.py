"""Dropout."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._backends.cpu.elementwise import VALUES_AT_ONCE
from dnnbind._backends.cpu.random import philox
from dnnbind._core.dtypes import Array, convert, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.dropout import DRAWS_PER_CALL, DropoutProblem
from dnnbind._core.view import View


def dropout(problem: DropoutProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Walk the elements in row-major order."""
    x, result, (threshold, scale) = views[0].numpy(), views[-1].numpy(), scalars[:2]
    seed = views[1].numpy().item() % 2**64 if problem.seed else scalars[2]
    source, target = (a.reshape(-1) if a.flags.c_contiguous else a.flat for a in (x, result))
    for start in range(0, x.size, VALUES_AT_ONCE):
        part = slice(start, start + VALUES_AT_ONCE)
        values = widen(source[part])
        kept = _kept(seed, start, values.size, threshold)
        target[part] = convert(np.where(kept, values * values.dtype.type(scale), 0), x.dtype)


def _kept(seed: int, start: int, count: int, threshold: int) -> Array:
    """Return the mask of `count` positions. `start` is the first of a call's elements."""
    counters = np.arange(start, start + count, DRAWS_PER_CALL, dtype=np.uint64) // DRAWS_PER_CALL
    draws = philox(seed, counters, 0).view("<u2").astype(np.int64) << 16
    if (tied := np.flatnonzero(draws >> 16 == threshold >> 16) // DRAWS_PER_CALL).size:
        draws[tied] |= philox(seed, counters[tied], 1).view("<u2")
    return np.asarray(draws.ravel()[:count] >= threshold)
