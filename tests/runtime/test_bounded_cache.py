"""The cache behind plans and variant packs."""

import pytest

from dnnbind._core.bounded_cache import BoundedCache


@pytest.mark.parametrize(("keys", "most_misses"), [(1000, 0), (1010, 0.06), (1200, 0.4)])
def test_a_cycle_that_is_too_long_slows_down_gradually(keys, most_misses):
    cache = BoundedCache(1000)
    for _ in range(10):
        cache.misses = 0
        for key in range(keys):
            assert (cache.get(key) or cache.add(key, [key])) == [key]
    assert len(cache) <= 1000
    assert cache.misses <= most_misses * keys


def test_it_is_bounded_by_bytes_and_keeps_the_newest_entry():
    cache = BoundedCache(1000, max_bytes=500, bytes_of=len)
    for key in range(200):
        cache.add(key, bytes(key))
        assert key in cache
        assert sum(map(len, cache.values())) <= 500


def test_the_first_value_of_a_key_wins():
    cache = BoundedCache(2)
    assert [cache.add("key", value) for value in (1, 2)] == [1, 1]
