"""Stream order and lifetimes between dnnbind and PyTorch, CuPy, Numba and JAX.

Each test of order holds a stream up, so a missing wait gives a wrong value.
"""

import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind._backends.cuda.runtime import keepalive
from dnnbind.bindings import cuda
from dnnbind.bindings.cuda._api import cu
from tests.helpers.support import hold_up

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:::numba")]

SHAPE = (1, 1, 8, 8)


class PyTorch:
    def __init__(self):
        self.stream = torch.cuda.Stream()
        self.ptr, self.scope = self.stream.cuda_stream, torch.cuda.stream(self.stream)

    def empty(self):
        return torch.empty(SHAPE, device="cuda")

    def copy(self, dst, src):
        dst.copy_(src)

    def read(self, array):
        return set(array.flatten().tolist())

    view = staticmethod(torch.from_dlpack)


class CuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.scope = self.stream = self.cupy.cuda.Stream(non_blocking=True)
        self.ptr, self.view = self.stream.ptr, self.cupy.from_dlpack

    def empty(self):
        return self.cupy.empty(SHAPE, "float32")

    def copy(self, dst, src):
        self.cupy.copyto(dst, src)

    def read(self, array):
        return set(array.ravel().tolist())


class Numba:
    """It has no current stream: each array names its own."""

    def __init__(self):
        self.numba = pytest.importorskip("numba.cuda")
        self.stream, self.scope = self.numba.stream(), contextlib.nullcontext()
        self.ptr, self.view = self.stream.__cuda_stream__()[1], self.numba.as_cuda_array

    def empty(self):
        return self.numba.device_array(SHAPE, "float32", stream=self.stream)

    def copy(self, dst, src):
        dst.copy_to_device(src, stream=self.stream)

    def read(self, array):
        values = array.copy_to_host(stream=self.stream)
        self.stream.synchronize()
        return set(values.flat)


class Scene:
    """A framework on a stream of its own, with all loaded and allocated, since both can wait."""

    def __init__(self, framework):
        self.theirs, self.slow = framework, db.Stream()
        self.w, self.ours = db.full((1, 1, 1, 1), 4), db.full(SHAPE, 1)
        self.constants = {n: db.full(SHAPE, n).clone(out=framework.empty()) for n in (0, 1, 9)}
        db.synchronize()
        self.x = self.full(0)
        spare = [self.full(0) for _ in range(4)]
        db.conv2d(self.x, self.w, stream=self.slow), db.conv2d(self.ours, self.w, out=spare[0])
        hold_up(self.slow)
        db.synchronize()

    def full(self, value):
        return self.fill(self.theirs.empty(), value)

    def fill(self, array, value):
        self.theirs.copy(array, self.constants[value])
        return array


@pytest.fixture(params=[PyTorch, CuPy, Numba], ids=lambda kind: kind.__name__)
def scene(request):
    framework = request.param()
    with db.options(device="cuda"), framework.scope:
        yield Scene(framework)
        db.synchronize()


def values(tensor):
    return set(tensor.numpy().flat)


def test_work_goes_to_their_stream_without_a_copy(scene):
    hold_up(scene.theirs.stream)
    y = db.conv2d(scene.fill(scene.x, 1), scene.w)
    assert not cuda.Event().record(scene.theirs.stream).is_done()
    assert (values(y), y.stream.ptr) == ({4}, scene.theirs.ptr)
    assert db.asarray(scene.x).ptr == scene.x.__cuda_array_interface__["data"][0]


def test_our_read_waits_for_their_write(scene):
    hold_up(scene.theirs.stream)
    assert values(db.conv2d(scene.fill(scene.x, 1), scene.w, stream=scene.slow)) == {4}


def test_our_write_waits_for_their_read(scene):
    copy = scene.full(1)
    hold_up(scene.theirs.stream)
    scene.theirs.copy(copy, scene.x)
    db.conv2d(scene.ours, scene.w, out=scene.x, stream=scene.slow)
    assert scene.theirs.read(copy) == {0}


def test_their_read_waits_for_our_write(scene):
    hold_up(scene.slow)
    db.conv2d(scene.ours, scene.w, out=scene.x, stream=scene.slow)
    assert scene.theirs.read(scene.x) == {4}


def test_their_write_waits_for_our_read(scene):
    hold_up(scene.slow)
    y = db.conv2d(scene.x, scene.w, stream=scene.slow)
    scene.fill(scene.x, 9)
    assert values(y) == {0}


def test_their_view_waits_for_our_result(scene):
    hold_up(scene.slow)
    scene.ours.fill(2, stream=scene.slow)
    assert scene.theirs.read(scene.theirs.view(scene.ours)) == {2}


def test_their_array_may_be_dropped_under_our_read(scene):
    hold_up(scene.slow)
    y = db.conv2d(scene.x, scene.w, stream=scene.slow)
    del scene.x
    reused = [scene.full(9) for _ in range(6)]
    assert (values(y), scene.theirs.read(reused[0])) == ({0}, {9})


@pytest.mark.parametrize("kind", [PyTorch, CuPy])
def test_an_array_from_another_stream_may_be_dropped_under_our_read(kind):
    home, busy = kind(), kind()
    with db.options(device="cuda"), home.scope:
        scene = Scene(home)
        with busy.scope:
            db.conv2d(scene.x, scene.w)
            db.synchronize()
            hold_up(busy.stream)
            y = db.conv2d(scene.x, scene.w)
        del scene.x
        reused = [scene.full(9) for _ in range(6)]
    assert (values(y), len(reused)) == ({0}, 6)


@pytest.fixture
def jnp():
    return pytest.importorskip("jax.numpy")


def test_jax_is_waited_for(jnp):
    import jax

    @jax.jit
    def slowly(square, value):
        for _ in range(30):
            square = square @ square
        return square[:8, :8].reshape(SHAPE) + value

    w, stream = db.full((1, 1, 1, 1), 4, device="cuda"), db.Stream("cuda")
    zeros = jnp.zeros((8192, 8192))
    for value in (1, 2, 3):
        assert values(db.conv2d(slowly(zeros, value), w, stream=stream)) == {4 * value}


def test_jax_waits_for_our_result(jnp):
    slow, x = db.Stream("cuda"), db.zeros(SHAPE, device="cuda")
    for value in (1, 2):
        hold_up(slow)
        assert int(jnp.from_dlpack(x.fill(value, stream=slow).clone()).sum()) == 64 * value


def test_a_jax_array_may_be_dropped_under_our_read(jnp):
    slow, w = db.Stream("cuda"), db.full((1, 1, 1, 1), 4, device="cuda")
    for value in (1.0, 2.0):
        x = jnp.full(SHAPE, value).block_until_ready()
        hold_up(slow)
        y = db.conv2d(x, w, stream=slow)
        del x
        reused = [jnp.full(SHAPE, 9.0).block_until_ready() for _ in range(6)]
        assert (values(y), len(reused)) == ({4 * value}, 6)


def test_a_pytorch_tensor_is_seen_as_it_is_now():
    w, x = torch.tensor([[[1.0, 10.0]]], device="cuda"), torch.arange(4.0, device="cuda")
    x = x.reshape(1, 1, 4)
    for change in (
        lambda: None,
        lambda: x.as_strided_((1, 1, 2), (4, 4, 2)),
        lambda: x.as_strided_((1, 1, 2), (4, 4, 2), 1),
        lambda: x.resize_(1, 1, 5000).fill_(1),
        lambda: setattr(x, "data", torch.full((1, 1, 5000), 2.0, device="cuda")),
    ):
        change()
        assert db.conv1d(x, w).tolist() == torch.conv1d(x.cpu(), w.cpu()).tolist()
    with pytest.raises(TypeError, match="detach"):
        db.conv1d(x.requires_grad_(), w)


@pytest.mark.parametrize("lend", [False, True])
@pytest.mark.parametrize("step", [1, 2])
def test_a_plan_that_repeats_on_pytorchs_tensors_misses_no_change(step, lend):
    x = torch.zeros(1, 1, 8 * step, device="cuda")[..., ::step]
    w, out = torch.tensor([[[2.0]]], device="cuda"), torch.zeros(1, 1, 8, device="cuda")
    p, other, graph = db.plan(db.conv1d, x, w), db.Stream("cuda"), torch.cuda.CUDAGraph()
    room = torch.empty(p.workspace_bytes, dtype=torch.uint8, device="cuda") if lend else None

    def run(value, out=out, **keywords):
        version = out._version
        assert p(x.fill_(value), w, out=out, workspace=room, **keywords) is out
        assert out._version > version
        return out.unique().tolist()

    assert [run(n) for n in range(3)] == [[0], [2], [4]]
    hold_up(other)
    assert run(3, stream=other) == [6]
    assert [run(n, out=x) for n in (4, 5)] == [[8], [10]]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert [run(n) for n in (6, 7)] == [[12], [14]]
    with torch.cuda.graph(graph, stream=stream):
        p(x, w, out=out, workspace=room)
    x.fill_(8)
    graph.replay()
    assert out.unique().tolist() == [16]
    with pytest.raises(TypeError, match="detach"):
        p(x, w.requires_grad_(), out=out, workspace=room)
    with pytest.raises(ValueError, match="shape"):
        p(x, w.detach(), out=out.transpose_(1, 2), workspace=room)


def test_a_pytorch_operand_is_freed_at_once():
    w, before = torch.ones(1, 1, 1, device="cuda"), torch.cuda.memory_allocated()
    for _ in range(3):
        hold_up(None)
        db.conv1d(torch.ones(1, 1, 1 << 20, device="cuda"), w)
    assert torch.cuda.memory_allocated() <= before


def test_a_host_that_runs_ahead_keeps_few_arrays(monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(keepalive, "MAX_BYTES", 1 << 20)
    w, alive = cupy.ones((1, 1, 1), "float32"), []
    for step in range(40):
        x = cupy.ones((1, 1, 1 << 18), "float32")
        alive.append(weakref.ref(x))
        db.conv1d(x, w)
        if step == 1:
            hold_up(None)
    assert sum(array() is not None for array in alive) <= 6


def test_a_large_array_that_stays_in_use_holds_no_call_back(monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(keepalive, "MAX_BYTES", 1 << 10)
    x, w = cupy.ones((1, 1, 1 << 18), "float32"), cupy.ones((1, 1, 1), "float32")
    db.conv1d(x, w)
    hold_up(None)
    for _ in range(10):
        db.conv1d(x, w)
    assert not cuda.Event().record().is_done()


def test_the_callers_context_is_left_as_it_was():
    def work():
        theirs = getattr(cu, "cuCtxCreate_v4", cu.cuCtxCreate)(None, 0, cu.cuDeviceGet(0))
        x = db.full((1, 1, 4), 1, device="cuda", stream=db.Stream("cuda"))
        dw = db.capture(lambda x: db.conv_backward_filter(x, x, (1, 1, 1)), x)()
        answer = dw.item(), int(cu.cuCtxGetCurrent()) == int(theirs)
        cu.cuCtxDestroy(theirs)
        return answer

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() == (4, True)


@pytest.mark.parametrize("kind", [PyTorch, CuPy])
def test_eight_threads_train_on_their_own_streams(kind):
    shared = db.full((1, 1, 3, 3), 1, device="cuda")

    def work(number):
        framework, sums = kind(), set()
        with framework.scope:
            for _ in range(50):
                x = db.full(SHAPE, number, device="cuda").clone(out=framework.empty())
                y = db.conv2d(x, shared)
                dx = db.conv_backward_data(y, shared, SHAPE, out=framework.empty())
                dw = db.conv_backward_filter(x, y, shared.shape)
                sums.add((db.sum(dx).item(), *np.unique(dw).tolist()))
        return sums

    kind()
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(work, range(8)))
    assert results == [{(36 * 81 * n, 36 * 9 * n * n)} for n in range(8)]


def test_an_in_place_operator_on_a_torch_tensor_rebinds_the_name():
    """Python falls back on our reflected operator. The guide warns of it, and names `out`."""
    a = alias = torch.zeros(3)
    a += db.full(3, 1, device="cpu")
    assert (type(a), a.tolist(), alias.tolist()) == (db.Tensor, [1] * 3, [0] * 3)
    db.add(alias, a, out=alias)
    assert alias.tolist() == [1] * 3
