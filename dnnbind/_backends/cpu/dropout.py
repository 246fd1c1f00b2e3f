"""Dropout, and its random numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._core.dtypes import Array, convert, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.dropout import DRAWS_PER_CALL, DropoutProblem
from dnnbind._core.view import View

# The temporaries of this many values stay in the cache.
_VALUES_AT_ONCE = 1 << 16

_ROUNDS = 10
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def dropout(problem: DropoutProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Walk the elements in row-major order."""
    x, result, (threshold, scale) = views[0].numpy(), views[-1].numpy(), scalars[:2]
    seed = views[1].numpy().item() % 2**64 if problem.seed else scalars[2]
    source, target = (a.reshape(-1) if a.flags.c_contiguous else a.flat for a in (x, result))
    for start in range(0, x.size, _VALUES_AT_ONCE):
        part = slice(start, start + _VALUES_AT_ONCE)
        values = widen(source[part])
        kept = _kept(seed, start, values.size, threshold)
        target[part] = convert(np.where(kept, values * values.dtype.type(scale), 0), x.dtype)


def _philox(key: int, low: Array, high: int) -> Array:
    """Return Philox4x32-10's four words for each counter: `low`, a uint64, plus ``high << 64``."""
    a, b, c, d = low & _WORD, low >> 32, np.full_like(low, high), np.zeros_like(low)
    keys = [key & _WORD, key >> 32]
    for _ in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, c = second >> 32 ^ b ^ keys[0], first >> 32 ^ d ^ keys[1]
        b, d = second & _WORD, first & _WORD
        keys = [(word + step) & _WORD for word, step in zip(keys, _KEY_STEPS, strict=True)]
    return np.stack([a, b, c, d], -1).astype("<u4")


def _kept(seed: int, start: int, count: int, threshold: int) -> Array:
    """Return the mask of `count` positions. `start` is the first of a call's elements."""
    counters = np.arange(start, start + count, DRAWS_PER_CALL, dtype=np.uint64) // DRAWS_PER_CALL
    draws = _philox(seed, counters, 0).view("<u2").astype(np.int64) << 16
    if (tied := np.flatnonzero(draws >> 16 == threshold >> 16) // DRAWS_PER_CALL).size:
        draws[tied] |= _philox(seed, counters[tied], 1).view("<u2")
    return np.asarray(draws.ravel()[:count] >= threshold)
