"""A cache whose hit is one dictionary lookup."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable
from typing import TypeVar

_V = TypeVar("_V")

# Choosing victims takes time in proportion to the size, so it is done for many at once.
_EVICTED_SHARE = 1 / 64


class BoundedCache(dict[Hashable, _V]):
    """Read it with `get`, and write it with `add`. It needs no lock.

    It evicts at random. Evicting the least recently used entry would make a cycle that is one entry
    too long miss every time; this way the miss rate grows with the excess.

    Args:
        max_count: The most entries.
        max_bytes: The most memory that they may hold together.
        bytes_of: Estimates the memory that a value holds.
    """

    __slots__ = ("_bytes", "_bytes_of", "_random", "hits", "max_bytes", "max_count", "misses")

    def __init__(
        self, max_count: int, max_bytes: int = 0, bytes_of: Callable[[_V], int] = lambda value: 0
    ) -> None:
        self.max_count = max_count
        self.max_bytes = max_bytes
        #: Counted by the reader, where they are wanted.
        self.hits = 0
        self.misses = 0
        self._bytes_of = bytes_of
        # Recounted at each eviction, so that racing threads and `clear` cannot make it drift.
        self._bytes = 0
        self._random: random.Random | None = None

    def add(self, key: Hashable, value: _V) -> _V:
        """Store a value, unless another thread was quicker. Returns the one to use."""
        value = self.setdefault(key, value)
        self.misses += 1
        self._bytes += self._bytes_of(value)
        if len(self) > self.max_count or self._bytes > self.max_bytes:
            self._evict(newest=key)
        return value

    def _evict(self, newest: Hashable) -> None:
        entries = self.copy()
        nbytes = sum(map(self._bytes_of, entries.values())) if self.max_bytes else 0
        count = self.max_count - int(self.max_count * _EVICTED_SHARE)
        room = self.max_bytes * (1 - _EVICTED_SHARE)
        self._random = self._random or random.Random(0)
        keys = list(entries)
        while keys and (len(self) > count or nbytes > room):
            at = self._random.randrange(len(keys))
            victim, keys[at] = keys[at], keys[-1]
            keys.pop()
            if victim is not newest or not self.max_count:
                self.pop(victim, None)
                nbytes -= self._bytes_of(entries[victim])
        self._bytes = nbytes
