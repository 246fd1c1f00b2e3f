"""Stream order on a GPU. Each test holds a stream up, so a missing wait gives a wrong value."""

import gc
import weakref

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind.bindings import cuda
from tests.helpers.support import every_operation, hold_up

pytestmark = pytest.mark.gpu

SHAPE = (1, 1, 8, 8)


@pytest.fixture
def w():
    """Ones of (1, 1, 2, 2), with the plan and its kernels loaded: loading waits for the GPU."""
    with db.options(device="cuda"):
        w = db.full((1, 1, 2, 2), 1)
        db.conv2d(db.zeros(SHAPE), w)
        hold_up(None)
        db.synchronize()
        yield w


@pytest.fixture
def theirs():
    x = torch.zeros(SHAPE, device="cuda").fill_(0)
    x.clone()
    torch.cuda.synchronize()
    return x


def values(array):
    return set(array.reshape(-1).tolist())


@pytest.mark.parametrize("make", [db.Stream, cuda.Stream, torch.cuda.Stream])
@pytest.mark.parametrize("raw", [False, True])
def test_work_goes_to_the_callers_stream(make, raw, w):
    owner, x = make(), db.zeros(SHAPE)
    handle = getattr(owner, "ptr", None) or owner.cuda_stream
    stream = handle if raw else owner
    hold_up(stream)
    x.fill(1, stream=stream)
    y = db.conv2d(x, w, stream=stream)
    assert y.stream.ptr == handle
    assert values(y) == {4}


def test_the_call_returns_before_the_work_is_done(w):
    stream, x = db.Stream(), db.zeros(SHAPE)
    hold_up(stream)
    db.conv2d(x.fill(1, stream=stream), w, stream=stream).clone()
    assert not cuda.Event().record(stream).is_done()


def test_which_stream_is_chosen(w, theirs):
    own, option, explicit, current = db.Stream(), db.Stream(), db.Stream(), torch.cuda.Stream()
    x = db.zeros(SHAPE, stream=own)
    assert db.conv2d(x, w).stream == own
    assert db.plan(db.conv2d, x, w, stream=explicit)(x, w).stream == explicit
    assert db.conv2d(x.numpy(), w.numpy()).stream.ptr == 0
    with torch.cuda.stream(current):
        assert db.conv2d(x, theirs).stream.ptr == current.cuda_stream
        with db.options(stream=option):
            assert db.conv2d(x, theirs).stream == option
            assert db.conv2d(x, theirs, stream=explicit).stream == explicit


def test_a_reader_waits_for_the_writer(w):
    first, second, x = db.Stream(), db.Stream(), db.zeros(SHAPE)
    hold_up(first)
    x.fill(1, stream=first)
    assert values(db.conv2d(x, w, stream=second)) == {4}


@pytest.mark.parametrize("other_readers", [0, 40])
def test_a_writer_waits_for_readers(other_readers, w):
    slow, writer, x = db.Stream(), db.Stream(), db.full(SHAPE, 1)
    readers = [db.Stream() for _ in range(other_readers)]
    copies = [db.zeros(SHAPE, stream=reader) for reader in readers]
    db.synchronize()
    hold_up(slow)
    y = db.conv2d(x, w, stream=slow)
    for copy in copies:
        x.clone(out=copy, stream=copy.stream)
    x.fill(9, stream=writer)
    assert values(y) == {4}


@pytest.mark.parametrize("batch", [1, 65536])
def test_memory_is_not_reused_under_a_reader(batch, w):
    first, slow = db.Stream(), db.Stream()
    x = db.full((batch, *SHAPE[1:]), 1, stream=first)
    hold_up(slow)
    y = db.conv2d(x[:1], w, stream=slow)
    x.close()
    db.full((batch, *SHAPE[1:]), 9, stream=first)
    assert values(y) == {4}


def test_a_closed_stream_lasts_while_tensors_need_it(w):
    x = db.full(SHAPE, 1)
    with cuda.Stream() as stream:
        hold_up(stream)
        y = db.conv2d(x, w, stream=stream)
    x.fill(9)
    assert values(db.conv2d(y, w)) == {16}


def test_a_stream_may_be_collected_in_one_cycle_with_its_tensor(w):
    gc.collect()
    x, cycle = db.full(SHAPE, 1), [db.Stream()]
    cycle += [cycle, db.zeros(1 << 25, stream=cycle[0])]
    del cycle
    gc.collect()
    assert values(db.conv2d(x, w)) == {4}
    db.release_memory()


def test_a_bare_handle_may_be_destroyed(w):
    with cuda.Stream() as stream:
        hold_up(stream)
        y = db.conv2d(db.full(SHAPE, 1, stream=stream.ptr), w, stream=stream.ptr)
        db.empty(1 << 24, stream=stream.ptr)
    assert set(y.numpy().flat) == {4}
    y.close()
    db.release_memory()


def test_a_stream_lent_to_pytorch_may_be_destroyed(w, theirs):
    with cuda.Stream() as stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        hold_up(stream)
        y = db.conv2d(theirs.fill_(1), w)
    assert not y.stream._stream.handle_is_valid
    assert set(y.numpy().flat) == {4}


def test_the_stream_of_a_cuda_interface_is_waited_for(w):
    class Theirs:
        pass

    stream, memory, x = cuda.Stream(), db.zeros(SHAPE), Theirs()
    x.__cuda_array_interface__ = memory.__cuda_array_interface__ | {"stream": stream.ptr}
    db.synchronize()
    hold_up(stream)
    cuda.memset(memory, 0x3F, memory.nbytes, stream)
    y, x = db.conv2d(x, w), weakref.ref(x)
    assert values(y) == {4 * np.frombuffer(b"\x3f" * 4, "float32").item()}
    assert x() is None


@pytest.mark.parametrize("export", [torch.from_dlpack, lambda t: torch.as_tensor(t, device="cuda")])
def test_an_export_is_ordered_for_good(export, w, theirs):
    slow, x = db.Stream(), db.zeros(SHAPE)
    with torch.cuda.stream(current := torch.cuda.Stream()):
        hold_up(slow)
        view = export(x.fill(1, stream=slow))
        assert values(view) == {1}
        hold_up(slow)
        x.fill(2, stream=slow)
        assert values(view) == {2}
        hold_up(current)
        theirs.copy_(view)
        del view, x
        db.full(SHAPE, 9, stream=slow)
        assert values(theirs) == {2}


def test_a_foreign_operand_is_kept_until_its_work_is_done(w):
    cupy = pytest.importorskip("cupy")
    slow, x = db.Stream(), cupy.ones(SHAPE, "float32")
    hold_up(slow)
    y, x = db.conv2d(x, w, stream=slow), weakref.ref(x)
    gc.collect()
    assert x() is not None
    assert values(y) == {4}
    db.synchronize()
    assert x() is None


@pytest.mark.parametrize("through_event", [False, True])
def test_explicit_waits(through_event, w):
    first, second, x = db.Stream(), db.Stream(), db.zeros(SHAPE)
    untracked = db.Tensor.from_ptr(x.ptr, SHAPE, "float32", device="cuda")
    db.synchronize()
    hold_up(first)
    x.fill(1, stream=first)
    second.wait(db.Event().record(first) if through_event else first)
    assert set(untracked.numpy(stream=second).flat) == {1}


def test_concat_reads_before_its_input_is_reused(w):
    first, slow = db.Stream(), db.Stream()
    x = db.asarray([1.0, 2.0, 3.0], stream=first)
    db.concat([db.zeros(3)] * 2, stream=slow).tolist()
    db.full(3, 9, stream=first).tolist()
    hold_up(slow)
    y = db.concat([x, x], stream=slow)
    del x
    reused = [db.full(3, 9, stream=first) for _ in range(4)]
    assert reused[0].tolist() == [9, 9, 9]
    assert y.tolist() == [1, 2, 3, 1, 2, 3]


def test_each_array_of_a_pair_is_ordered(w):
    slow, x = db.Stream(), db.asarray([2.0, 1.0])
    out = db.sort(db.zeros(2))
    db.synchronize()
    hold_up(slow)
    db.sort(x, out=out, stream=slow)
    assert db.asarray(out[1], copy=True, stream=db.Stream()).tolist() == [1, 0]


def test_operations_neither_wait_nor_download(w):
    stream, x, picks = db.Stream(), db.full((5000, 4), 0.5), db.asarray([1, 0])
    with db.options(stream=stream):
        every_operation(x, picks)
        hold_up(stream)
        every_operation(x, picks)
    assert not cuda.Event().record(stream).is_done()
