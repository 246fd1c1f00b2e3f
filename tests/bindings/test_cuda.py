"""CUDA's memory, streams, graphs and kernels."""

import numpy as np
import pytest

import dnnbind as db
from dnnbind.bindings import cuda
from tests.helpers.support import hold_up

SCALE = """
template <class T> __global__ void scale(T* x, T factor, long long n) {
  GRID_STRIDE_LOOP(i, n) x[i] *= factor;
}
extern "C" __global__ void last_shared(int* out, int n) {
  extern __shared__ int cells[];
  cells[n - 1] = n;
  *out = *(volatile int*)&cells[n - 1];
}
"""


def test_blocks_for():
    assert [cuda.blocks_for(n) for n in (0, 1, 256, 257, 2**62)] == [0, 1, 1, 2, 2**31 - 1]
    assert cuda.blocks_for(2**32 + 1, threads=1024) == 2**22 + 1


def test_host_memory_needs_no_gpu():
    src, dst = np.arange(4, dtype="uint8"), db.zeros(4, dtype="uint8", device="cpu")
    cuda.memcpy(dst, src, 3, "H2H")
    assert dst.tolist() == [0, 1, 2, 0]
    assert (cuda.is_host_pointer(dst), cuda.is_device_pointer(dst)) == (True, False)
    assert not cuda.is_host_pointer(0)
    with pytest.raises(ValueError, match="4 bytes, but 5"):
        cuda.memcpy(dst, src, 5)
    for bad, words in ((src[::-1], "one block"), (np.frombuffer(b"abcd", "uint8"), "read-only")):
        with pytest.raises(ValueError, match=words):
            cuda.memcpy(bad, dst, 4)
    with pytest.raises(ValueError, match="H2H"):
        cuda.memcpy(dst, src, 4, cuda.CopyKind.D2H)


@pytest.mark.gpu
def test_copies_in_every_direction():
    values, result = np.arange(16, dtype="uint8"), np.zeros(16, "uint8")
    with cuda.malloc(16) as a, cuda.malloc(16) as b, cuda.malloc_host(16) as pinned:
        assert [cuda.is_device_pointer(m) for m in (a, a.ptr + 8, pinned)] == [True, True, False]
        cuda.memcpy(a, values, 16, cuda.CopyKind.H2D)
        cuda.memset(a, 255, 2)
        cuda.memcpy(b, a, 16, "D2D")
        cuda.memcpy(pinned, b, 16, "D2H")
        cuda.memcpy(result, pinned, 16)
    assert result.tolist() == [255, 255, *range(2, 16)]
    with pytest.raises(ValueError, match="closed"):
        cuda.memset(a, 0, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("allocate", [cuda.malloc, cuda.malloc_host])
def test_zero_bytes(allocate):
    with allocate(0) as nothing:
        cuda.memset(nothing, 0, 0)
        cuda.memcpy(nothing, nothing, 0)
        assert (nothing.ptr, nothing.nbytes) == (0, 0)


@pytest.mark.gpu
def test_failures_name_their_cause():
    with pytest.raises(MemoryError, match=r"cuMemAlloc.*out of memory"):
        cuda.malloc(1 << 50)
    with pytest.raises(db.DeviceUnavailableError, match="cuda:99"):
        cuda.set_device(99)


@pytest.mark.gpu
def test_events_order_and_time_streams():
    with cuda.Stream() as first, cuda.Stream() as second:
        hold_up(first)
        start = cuda.Event().record(first)
        hold_up(first)
        second.wait(cuda.Event().record(first))
        assert start.elapsed_ms(cuda.Event().record(second)) > 20
        assert start.is_done()


@pytest.mark.gpu
def test_kernels_check_their_arguments():
    x, scale = db.asarray(np.arange(1000.0), device="cuda"), cuda.Kernel(SCALE, "scale<double>")
    scale(2, (32,), x, np.float64(2), np.int64(x.size))
    scale(0, 32, x, np.float64(2), np.int64(x.size))
    assert x.tolist() == list(range(0, 2000, 2))
    for args in ((x, np.float32(2), 0), (x, 2.0, 0), (x,), (x.numpy(), np.float64(2), 0)):
        with pytest.raises(TypeError):
            scale(1, 32, *args)
    with pytest.raises(db.CudaError, match="cuLaunchKernel"):
        scale(1, 4096, x, np.float64(2), np.int64(0))


@pytest.mark.gpu
def test_large_shared_memory():
    out = db.zeros(1, dtype="int32", device="cuda")
    cuda.Kernel(SCALE, "last_shared")(1, 1, out, np.int32(16000), shared=64000)
    assert out.item() == 16000


@pytest.mark.gpu
def test_a_graph_runs_only_when_launched():
    stream, scale = db.Stream("cuda"), cuda.Kernel(SCALE, "scale<int>")
    x = db.full(3, 1, dtype="int32", device="cuda", stream=stream)
    with pytest.raises(ZeroDivisionError):
        cuda.Graph(lambda: 1 / 0, stream)
    with cuda.Graph(
        lambda: scale(1, 3, x, np.int32(2), np.int64(3), stream=stream), stream
    ) as graph:
        graph.launch(stream)
        graph.launch(stream)
        assert x.tolist() == [4, 4, 4]
