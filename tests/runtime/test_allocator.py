"""The `allocator` option."""

import gc
import weakref

import numpy as np
import pytest

import dnnbind as db
from dnnbind.bindings import cuda
from tests.helpers.support import assert_conv, every_operation, hold_up, random_array, row


class Pool:
    """Like a framework's: a block is used again on its stream as soon as its owner is dropped."""

    class Owner:
        pass

    def __init__(self):
        self.requests, self.lent, self._free, self._blocks = [], 0, {}, []

    def __call__(self, nbytes, index, stream):
        self.requests.append((nbytes, index, stream))
        free = self._free.setdefault((nbytes, stream), [])
        if not free:
            self._blocks.append(cuda.malloc(nbytes))
            free.append(self._blocks[-1].ptr)
        ptr, owner = free.pop(), self.Owner()
        self.lent += 1
        weakref.finalize(owner, self._take_back, free, ptr)
        return ptr, owner

    def _take_back(self, free, ptr):
        self.lent -= 1
        free.append(ptr)


@pytest.fixture
def pool():
    gc.collect()
    with db.options(device="cuda", allocator=Pool()) as settings:
        yield settings["allocator"]
        db.synchronize()


def test_the_cpu_does_not_ask():
    with db.options(device="cpu", allocator=lambda *request: 1 / 0):
        assert db.conv2d(row([1, 2, 3]), row([1, 10])).tolist() == [[[[21, 32]]]]


def test_it_must_be_a_function():
    with pytest.raises(TypeError, match="nbytes, device_index, stream_ptr"):
        db.options(allocator=256)


@pytest.mark.gpu
def test_results_uploads_and_scratch_memory_are_borrowed(pool):
    rng, stream, before = np.random.default_rng(0), db.Stream(), db.memory_info().used
    x, w = random_array(rng, (2, 3, 20, 20), "float16"), random_array(rng, (8, 3, 3, 3), "float16")
    with db.options(stream=stream):
        y = db.conv2d(db.asarray(x)[..., ::-1], w)
        assert (pool.lent, len(pool.requests)) == (1, 4)
        results = every_operation(db.full((5000, 4), 0.5), db.asarray([1, 0]))
    assert db.memory_info().used == before
    assert {request[1:] for request in pool.requests} == {(0, stream.ptr)}
    assert_conv(y, x[..., ::-1], w)
    del y, results
    assert pool.lent == 0


@pytest.mark.gpu
def test_an_owner_is_kept_until_its_stream_has_waited_for_readers(pool):
    home, slow, y = db.Stream(), db.Stream(), db.zeros(64)
    x = db.full(64, 1, stream=home)
    db.add(y, y, out=y, stream=slow)
    db.synchronize()
    ptr = x.ptr
    hold_up(slow)
    db.add(x, x, out=y, stream=slow)
    del x
    assert db.full(64, 9, stream=home).ptr == ptr
    assert set(y.tolist()) == {2}


@pytest.mark.gpu
def test_a_plan_keeps_its_allocator(pool):
    x, w = db.asarray(row([1, 2, 3])), db.asarray(row([1, 10]))
    p, lent = db.plan(db.conv2d, x, w), pool.lent
    with db.options(allocator=None):
        y = p(x, w)
    assert (pool.lent - lent, y.tolist()) == (1, [[[[21, 32]]]])


@pytest.mark.gpu
def test_a_graph_keeps_what_it_borrows(pool):
    with db.capture(lambda x: (x + x) * x, [1.0, 2.0]) as g:
        lent = pool.lent
        db.full(2, 9)
        assert (lent, g([3.0, 4.0]).tolist()) == (3, [18, 32])
    db.synchronize()
    assert pool.lent == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("allocator", "error", "message"),
    [
        (lambda *request: 256, TypeError, r"\(ptr, owner\)"),
        (lambda *request: (0, None), ValueError, "ptr"),
        (lambda *request: (4096 + 16, None), ValueError, "aligned"),
        (lambda *request: {}["full"], KeyError, "full"),
    ],
)
def test_a_bad_answer_is_an_error(allocator, error, message):
    x = db.full(2, 1, device="cuda")
    with db.options(allocator=allocator), pytest.raises(error, match=message):
        x + x
    assert (x + x).tolist() == [2, 2]
