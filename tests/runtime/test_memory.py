"""The memory pool, in front of a driver that only counts."""

import itertools
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from dnnbind._backends.cuda.runtime import allocator as memory


class Stream:
    anchored, handle = True, 0

    def wait(self, other):
        pass


@pytest.fixture
def pool(monkeypatch):
    """Its `live` holds the addresses that the driver has not got back."""
    addresses, live = itertools.count(1), set()
    driver = types.SimpleNamespace(
        cuMemAllocFromPoolAsync=lambda *_: live.add(ptr := next(addresses)) or ptr,
        cuMemFreeAsync=lambda ptr, _: live.remove(ptr),
        cuCtxSynchronize=lambda: None,
        cuMemPoolTrimTo=lambda *_: None,
    )
    monkeypatch.setattr(memory, "cu", driver)
    monkeypatch.setattr(memory, "require_gpu", lambda: None)
    monkeypatch.setattr(memory, "_create_pool", lambda context: types.SimpleNamespace(ptr=1))
    context = types.SimpleNamespace(index=0, call=lambda function, *args: function(*args))
    made = memory.Pool(context, stream := Stream())
    made.live = live
    made.get = lambda nbytes, on=stream: made.allocate(types.SimpleNamespace(nbytes=nbytes), on)
    return made


def test_each_round_of_a_loop_gets_the_same_addresses(pool):
    def addresses():
        x, seen = pool.get(512), []
        for _ in range(3):
            x = [pool.get(1024), pool.get(512)][1]
            seen.append(x.ptr)
        return seen

    assert addresses() == addresses() == addresses()


def test_a_large_block_is_used_again_or_freed_by_the_next_call(pool):
    small = pool.get(512).ptr
    first, second = (pool.get(1 << 32).ptr for _ in range(2))
    assert first == second
    pool.get(512)
    assert pool.live == {small}


def test_a_block_that_another_stream_used_goes_back_to_the_driver(pool):
    view = pool.get(512)
    view.buffer.users += (Stream(),)
    ptr = view.ptr
    del view
    assert pool.get(512).ptr != ptr
    assert ptr not in pool.live


@pytest.mark.parametrize(("size", "most"), [(512, 260), (32 << 20, 20)])
def test_the_bins_are_bounded(size, most, pool):
    for i in range(1000):
        pool.get(size + 512 * i)
        assert len(pool.live) <= most


def test_threads_that_trim_share_no_block_and_lose_none(pool):
    held = set()

    def work(thread):
        for i in range(3000):
            view = pool.get(512 * (1 + i % 3))
            assert view.ptr not in held
            held.add(view.ptr)
            if i % 97 == thread:
                pool.trim()
            held.remove(view.ptr)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    pool.trim()
    assert (pool.live, pool._used()) == (set(), 0)
