"""Random numbers, and their generator."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._backends.cpu.elementwise import VALUES_AT_ONCE
from dnnbind._core.dtypes import FLOAT64, Array, DType, bits_dtype, compute_dtype, convert
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.random import RandomProblem
from dnnbind._core.view import View

_ROUNDS = 10
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def random(problem: RandomProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Walk the elements in row-major order."""
    result, real = views[-1].numpy(), compute_dtype(problem.result.dtype)
    seed = views[0].numpy().item() % 2**64 if problem.seed else scalars[0]
    target = result.reshape(-1) if result.flags.c_contiguous else result.flat
    for start in range(0, result.size, VALUES_AT_ONCE):
        stop = min(start + VALUES_AT_ONCE, result.size)
        counters = np.arange(start, stop, 2, dtype=np.uint64) // 2
        pairs = philox(seed, counters, problem.series).view("<u8")
        values = _normal(pairs, real) if problem.is_normal else _uniform(pairs, real, problem)
        target[start:stop] = convert(values.ravel()[: stop - start], result.dtype)


def philox(key: int, low: Array, high: int) -> Array:
    """Return Philox4x32-10's four words for each counter: `low`, a uint64, plus ``high << 64``."""
    a, b, c, d = low & _WORD, low >> 32, np.full_like(low, high), np.zeros_like(low)
    keys = [key & _WORD, key >> 32]
    for _ in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, c = second >> 32 ^ b ^ keys[0], first >> 32 ^ d ^ keys[1]
        b, d = second & _WORD, first & _WORD
        keys = [(word + step) & _WORD for word, step in zip(keys, _KEY_STEPS, strict=True)]
    return np.stack([a, b, c, d], -1).astype("<u4")


def _fraction(numbers: Array, real: DType) -> Array:
    digits = np.finfo(real).nmant + 1
    return np.asarray((numbers >> 64 - digits) * 2.0**-digits)


def _uniform(pairs: Array, real: DType, problem: RandomProblem) -> Array:
    bits = _fraction(pairs, real).astype(real).view(bits_dtype(real))
    return np.asarray(bits >> problem.dropped_bits << problem.dropped_bits).view(real)


def _normal(pairs: Array, real: DType) -> Array:
    radii = np.sqrt(-2 * np.log((pairs[:, 0] | 1).astype(real).astype(FLOAT64) * 2.0**-64))
    angles = 2 * np.pi * _fraction(pairs[:, 1], real)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], -1)
