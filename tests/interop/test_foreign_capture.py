"""Calls inside someone else's CUDA graph capture."""

import gc

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind._dispatch.plan import plan_cache
from dnnbind.bindings import cuda
from tests.helpers.random_calls import KINDS, random_call
from tests.helpers.support import every_operation, hold_up

pytestmark = pytest.mark.gpu

SHAPE = (1, 1, 8, 8)


@pytest.fixture(autouse=True)
def w():
    with db.options(device="cuda"):
        w = db.full((1, 1, 2, 2), 1)
        db.conv2d(db.zeros(SHAPE), w)
        db.synchronize()
        yield w


def values(array):
    return set(array.reshape(-1).tolist())


def test_a_convolution_can_be_captured(w):
    stream, x = db.Stream(), db.zeros(SHAPE)
    results = []
    with cuda.Graph(lambda: results.append(db.conv2d(x, w, stream=stream)), stream) as graph:
        for value in (1, 2):
            x.fill(value, stream=stream)
            graph.launch(stream)
            assert values(results[0]) == {4 * value}


def test_work_for_another_stream_joins_the_capture_of_a_current_external_stream():
    x, y, other = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda"), db.Stream()
    db.add(x, x, out=y)
    torch.cuda.synchronize()
    with (
        cuda.Stream() as stream,
        torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)),
        cuda.Graph(lambda: db.add(x, x, out=y, stream=other), stream) as graph,
    ):
        x.fill_(5)
        graph.launch(stream)
        assert values(y) == {10}


def test_operations_work_inside_a_foreign_capture():
    source, picks = torch.rand(5000, 4, device="cuda"), db.asarray([1, 0])
    x, graph = db.asarray(source), torch.cuda.CUDAGraph()
    every_operation(x, picks)
    db.synchronize()
    with torch.cuda.graph(graph), db.options(stream=torch.cuda.current_stream()):
        captured = every_operation(x, picks)
    source.uniform_()
    graph.replay()
    for replayed, direct in zip(captured, every_operation(x, picks), strict=True):
        np.testing.assert_array_equal(replayed, direct)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(600, 606))
def test_convolutions_of_pytorchs_tensors(seed, kind):
    call, graph = random_call(kind, seed), torch.cuda.CUDAGraph()
    arrays = call.arrays | {"out": call.start}
    tensors = {name: torch.from_dlpack(db.asarray(a)).clone() for name, a in arrays.items()}
    call.operation(**tensors, **call.keywords)
    with torch.cuda.graph(graph):
        call.operation(**tensors, **call.keywords)
    plan_cache().clear()
    gc.collect()
    db.release_memory()
    db.asarray(tensors["out"]).fill(call.start)
    graph.replay()
    call.check(db.asarray(tensors["out"]))


def test_results_pass_to_pytorch_and_back(w):
    x, graph = torch.zeros(SHAPE, device="cuda"), torch.cuda.CUDAGraph()

    def chain():
        y = torch.from_dlpack(db.conv2d(x + 1, w)) * 2
        return db.conv2d(db.conv2d(y, w), w)

    chain()
    with torch.cuda.graph(graph):
        result = chain()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for value in (1, 2):
            hold_up(stream)
            x.fill_(value)
            graph.replay()
            assert values(result) == {128 * (value + 1)}


@pytest.mark.parametrize("named", [False, True])
def test_later_calls_follow_the_first_into_the_capture(named, w):
    x, graph, side = torch.zeros(SHAPE, device="cuda"), torch.cuda.CUDAGraph(), db.Stream()
    y, one = db.zeros((1, 1, 7, 7), stream=side), db.full(1, 1, stream=side)
    doubling = db.capture(lambda y: y + y, y)

    def step():
        with db.options(stream=side if named else None):
            db.conv2d(x, w, out=y)
            return doubling(db.add(one, y.clone())).clone()

    step()
    with torch.cuda.graph(graph):
        result = step()
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert values(result) == {8 * value + 2}
    assert values(one + one) == {2}


def test_tensors_from_outside_are_ordered_against_replays(w):
    side, launcher, graph = db.Stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x, y = db.zeros(SHAPE, stream=side), db.zeros((1, 1, 7, 7), stream=side)
    with torch.cuda.graph(graph):
        db.conv2d(x, w, out=y, stream=torch.cuda.current_stream())
    for value, slow in enumerate((side, side, launcher), 1):
        hold_up(slow)
        x.fill(value)
        with torch.cuda.stream(launcher):
            graph.replay()
        assert set(y.numpy().flat) == {4 * value}


def test_cupys_capture(w):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.zeros(SHAPE, "float32"), cupy.zeros((1, 1, 6, 6), "float32")
        db.conv2d(db.conv2d(x, w), w, out=out)
        stream.begin_capture()
        db.conv2d(db.conv2d(x, w), w, out=out)
        graph = stream.end_capture()
        for value in (1, 2):
            x.fill(value)
            graph.launch()
            assert values(out) == {16 * value}


def test_memory_lasts_as_long_as_the_graph(w):
    x, out = torch.ones(SHAPE, device="cuda"), torch.zeros(1, 1, 6, 6, device="cuda")
    db.conv2d(db.conv2d(x, w), w, out=out)
    gc.collect()
    db.synchronize()
    before, graph = db.memory_info().used, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        db.conv2d(db.conv2d(x, w), w, out=out)
    db.release_memory()
    others = [db.full((1, 1, 7, 7), 9) for _ in range(20)]
    graph.replay()
    assert [values(each) for each in (out, *others)] == [{16}] + [{9}] * 20
    del others
    assert db.memory_info().used > before
    del graph
    for _ in range(50):  # the driver tells of it from a thread of its own
        hold_up(None)
        db.synchronize()
        if db.memory_info().used <= before:
            break
    assert db.memory_info().used <= before
    assert not w._view.buffer.shared


def test_a_call_that_waits_raises_and_spoils_nothing(w):
    x, graph = torch.ones(SHAPE, device="cuda"), torch.cuda.CUDAGraph()
    db.conv2d(x, w)
    with torch.cuda.graph(graph):
        y = db.conv2d(x, w)
        for wait in (y.numpy, lambda: db.conv2d(x, np.ones((1, 1, 2, 2), "float32"))):
            with pytest.raises(db.NotSupportedError, match="cannot be captured"):
                wait()
    graph.replay()
    assert values(y) == {4}
