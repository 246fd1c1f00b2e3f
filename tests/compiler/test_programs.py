"""Compiled functions at run time: threads, memory and CUDA graphs."""

import gc
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind._backends.cuda.jit.compile import kernel_files, kernel_source
from dnnbind._compiler import function
from dnnbind.bindings.cuda._api import cu
from tests.compiler.checks import assert_alike, maker
from tests.helpers.mock_gpu import is_mock, run_tests
from tests.helpers.support import hold_up, needs_cudnn


def network():
    make = maker("float16")
    first, depthwise, last = make(16, 8, 3, 3, spread=0.1), make(16, 1, 3, 3), make(10, 16)

    def fn(x):
        x = db.activation(db.conv2d(x, first, padding=1), "relu")
        x = x + db.conv2d(x, depthwise, padding=1, groups=16)
        x = db.activation(db.group_norm(db.max_pool(x, 2), 4), "silu")
        return db.linear(db.mean(x, (2, 3)), last) * 2

    return fn


def images(count, size=16):
    make = maker("float16", seed=1)
    return [make(2, 8, size, size, layout="NHWC") for _ in range(count)]


def graphs():
    return db.diagnostics()["handles"].get("cuda.DependentLaunchGraph", 0)


def used_bytes():
    gc.collect()
    return db.memory_info().used


def assert_right(fast, x):
    if is_mock():
        fast(x)
    else:
        assert_alike(fast(x), fast.__wrapped__(x))


@pytest.mark.parametrize("own_streams", [False, True])
def test_eight_threads_share_a_function(device, own_streams):
    fast = db.compile(fn := network(), freeze=True)
    inputs = [x for size in (8, 12, 16) for x in images(4, size)]
    expected, start = [fn(x).to("cpu") for x in inputs], threading.Barrier(8)

    def work(seed):
        order = np.random.default_rng(seed).integers(len(inputs), size=24)
        with db.options(device=device, stream=db.Stream(device) if own_streams else None):
            start.wait()
            results = []
            for i in order:
                results.append(fast(inputs[i]))
                if seed == 0:  # which must not collide with another thread's capture
                    db.synchronize()
            for i, result in zip(order, results, strict=True):
                assert_alike(result, expected[i])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.usefixtures("device")
def test_a_thousand_sizes_leave_memory_bounded(monkeypatch):
    monkeypatch.setattr(function, "_MAX_PROGRAMS", 64)
    make = maker()
    w, scale, inputs = make(256, 256, spread=0.1), make(256), make(1000, 256)
    before = used_bytes()

    @db.compile(freeze=True)
    def fast(x):
        return db.softmax(x @ w * scale + np.full((len(x), 1), 1, "float32")) @ w

    arena = 0
    for rows in range(1, 1001):
        result, arena = fast(inputs[:rows]), max(arena, fast.memory_bytes(inputs[:rows]))
    assert_alike(result, fast.__wrapped__(inputs))
    assert len(fast._compilations) <= 64
    limit = 4 * w.nbytes + 1.3 * arena + result.nbytes + 64 * 4096
    assert used_bytes() - before < limit
    db.release_memory()
    assert used_bytes() - before < limit - arena
    del fast, result
    assert used_bytes() == before


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_graphs_replace_the_launches_from_the_second_call_on(cuda_graph):
    gc.collect()
    fast, before = db.compile(network(), freeze=True, cuda_graph=cuda_graph), graphs()
    inputs = images(3)
    assert_right(fast, inputs[0])
    assert graphs() == before
    for x in (inputs[0], inputs[0], *inputs, *inputs):
        assert_right(fast, x)
        assert graphs() == before + cuda_graph
    del fast
    gc.collect()
    assert graphs() == before


@pytest.mark.gpu
def test_graphs_of_a_spoilt_capture_fall_back_to_the_launches(monkeypatch):
    gc.collect()
    fast, (x,), before = db.compile(network(), freeze=True), images(1), graphs()
    begin = cu.cuStreamBeginCapture

    def begin_and_spoil(*args):
        begin(*args)
        with pytest.raises(db.CudaError):
            cu.cuCtxSynchronize()  # as another library may, on another thread
        if is_mock():
            cu.cuStreamEndCapture(args[0])

    with monkeypatch.context() as patch:
        patch.setattr(cu, "cuStreamBeginCapture", begin_and_spoil)
        for _ in range(5):
            assert_right(fast, x)
    assert graphs() == before
    for _ in range(5):
        assert_right(fast, x)
    assert graphs() == before + 1


@pytest.mark.gpu
def test_graphs_are_not_captured_under_a_wait_of_another_thread(monkeypatch):
    fast, (x,) = db.compile(network(), freeze=True), images(1)
    begin, waits = cu.cuStreamBeginCapture, []
    fast(x)

    with ThreadPoolExecutor(1) as pool:

        def begin_and_let_wait(*args):
            begin(*args)
            waits.append(pool.submit(db.synchronize, "cuda"))
            with pytest.raises(TimeoutError):
                waits[0].result(0.05)

        monkeypatch.setattr(cu, "cuStreamBeginCapture", begin_and_let_wait)
        assert_right(fast, x)
    assert [wait.result() for wait in waits] == [None]


@needs_cudnn
@pytest.mark.skipif(db.cuda_available(), reason="the tests run on the GPU itself")
def test_with_the_mock_gpu(tmp_path):
    assert "4 passed" in run_tests(tmp_path, __file__, "-k", "test_graphs_")


@pytest.mark.gpu
def test_calls_on_two_streams_are_ordered_with_their_operands():
    state, (first, second) = db.zeros(1 << 16), (db.Stream(), db.Stream())
    fast = db.compile(
        lambda x: db.cumsum(db.add(state, db.cumsum(db.sign(x), 0), out=state) * 0 + 1, 0)
    )
    x = db.full(1 << 16, 1)
    for i in range(8):
        hold_up(stream := second if i % 2 else first)
        result = fast(x, stream=stream)
        assert result.stream == stream
    assert state[:3].tolist() == [8, 16, 24]


@pytest.mark.gpu
def test_weights_are_ordered_again_after_calls_that_needed_no_event():
    w, x, other = db.zeros(64), db.zeros(64), db.Stream()
    fast = db.compile(lambda x: x + w)
    for value in (1, 2):
        for _ in range(3):
            fast(x)
        hold_up(other)
        w.fill(value, stream=other)
        assert fast(x).tolist() == [value] * 64
    with torch.cuda.stream(theirs := torch.cuda.Stream()):
        shared = torch.from_dlpack(w)
        hold_up(theirs)
        shared.fill_(3)
    assert fast(x).tolist() == [3] * 64


@pytest.mark.gpu
def test_a_compiled_function_joins_pytorchs_stream_and_graph():
    fast = db.compile(fn := network(), freeze=True)
    x, other = (torch.from_dlpack(each) for each in images(2))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            assert fast(x).stream.ptr == stream.cuda_stream
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = torch.from_dlpack(fast(x))
    x.copy_(other)
    graph.replay()
    assert_alike(db.asarray(y), fn(other))


@pytest.mark.gpu
def test_fusions_are_tuned_and_remembered(caplog):
    make = maker("float16")
    w, x, gate = make(64, 64, spread=0.1), make(4, 256, 64), make(4, 1, 64)

    def fn(x, gate):
        return db.activation(db.linear(x * gate, w), "silu")

    expected = fn(x, gate)
    with caplog.at_level("INFO", "dnnbind"), db.options(autotune=True):
        assert_alike(db.compile(fn, freeze=True)(x, gate), expected)
        gc.collect()
        assert_alike(db.compile(fn, freeze=True)(x, gate), expected)
    assert sum(message.startswith("tuned gatedlinear") for message in caplog.messages) == 1


@pytest.mark.parametrize("file", kernel_files())
def test_every_kernel_waits_for_the_prior_grid(file):
    """A graph lets any of them start early. A load through the read-only cache may be hoisted."""
    source = kernel_source(file)
    waiting = set()
    for head, body in re.findall(
        r"^((?:template|__global__|__device__)[^{;]*)\{(.*?)^\}", source, re.M | re.S
    ):
        waits = any(re.search(rf"\b{name}[<(]", body) for name in {"wait_for_prior_grid", *waiting})
        assert waits or "__global__" not in head, head
        waiting.update(re.findall(r"void (\w+)\(", head) if waits else ())
    assert not re.search(r"__ldg|__restrict__|\.nc\b", source)


def test_a_function_without_weights_keeps_few_streams_alive(device):
    double, references = db.compile(lambda x: 2 * x), []
    for _ in range(100):
        with db.options(stream=(stream := db.Stream())):
            assert double(db.full(3, 1.0)).tolist() == [2, 2, 2]
        references.append(weakref.ref(stream._stream))
    db.release_memory()  # the pool's free lists keep a bounded number of streams too
    gc.collect()
    assert len({reference() for reference in references}) < 40
