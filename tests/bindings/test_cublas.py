"""The cuBLAS bindings, against NumPy."""

import importlib.metadata
import inspect

import numpy as np
import pytest

import dnnbind as db
from dnnbind.bindings import cublas, cuda
from tests.helpers.support import FLOATS, TOLERANCE, as_float64, needs_cudnn, numpy_dtype


def on_gpu(values, dtype="float32"):
    return db.asarray(np.asarray(values).astype(numpy_dtype(dtype)), device="cuda")


def stored(matrix, dtype, pad=2):
    """Return a matrix as column-major memory with NaN between the columns, and its lda."""
    padded = np.pad(as_float64(matrix.T), ((0, 0), (0, pad)), constant_values=np.nan)
    return on_gpu(padded.copy(), dtype)[:, : len(matrix)], len(matrix) + pad


@pytest.fixture
def handle():
    with cublas.Handle() as handle:
        yield handle


@needs_cudnn
def test_version():
    wheel = "nvidia-cublas-cu12" if cublas.version() < 130_000 else "nvidia-cublas"
    major, minor, patch, _ = map(int, importlib.metadata.version(wheel).split("."))
    assert cublas.version() == major * 10_000 + minor * 100 + patch


@needs_cudnn
@pytest.mark.parametrize(
    ("status", "words"), [(7, "INVALID_VALUE.*: .*value"), (999, "UNKNOWN_999")]
)
def test_an_error_has_the_librarys_explanation(status, words):
    cublas.version()
    with pytest.raises(db.CublasError, match=words):
        db.check_cublas(lambda: status)()


@pytest.mark.skipif(db.cuda_available(), reason="needs no GPU")
def test_a_handle_needs_a_gpu():
    with pytest.raises(db.DeviceUnavailableError):
        cublas.Handle()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", [cublas.Op.N, "T"])
@pytest.mark.parametrize("incx", [1, 2, -1])
def test_gemv(incx, op, dtype, handle):
    a = np.arange(6).reshape(2, 3)
    used = a.T if op == "T" else a
    x, y = np.arange(1, used.shape[1] + 1), np.arange(len(used))
    memory, result = on_gpu(np.repeat(x, abs(incx))[:: np.sign(incx)], dtype), on_gpu(y, dtype)
    cublas.gemv(
        handle, op, 2, 3, 2, *stored(a, dtype), memory, incx, 0.5, result.ptr, 1, dtype=dtype
    )
    assert result.tolist() == (2 * used @ x + 0.5 * y).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("ops", ["NN", "NT", "TN", "TT"])
def test_gemm(ops, dtype, handle):
    a, b = np.arange(6).reshape(2, 3), np.arange(12).reshape(3, 4) - 5
    first, second = (
        stored(m.T if op == "T" else m, dtype) for m, op in zip((a, b), ops, strict=True)
    )
    c, ldc = stored(np.full((2, 4), np.nan), dtype)
    cublas.gemm(handle, *ops, 2, 4, 3, 2, *first, *second, 0, c, ldc, dtype=dtype)
    assert c.T.tolist() == (2 * a @ b).tolist()


@pytest.mark.gpu
def test_sizes_are_64_bit(handle):
    step = 2**31 + 8
    a, y = db.empty(step + 1, dtype="float16", device="cuda"), on_gpu([0], "float16")
    a[::step] = [3, 4]
    cublas.gemv(
        handle, "N", 1, 2, 1, a, step, on_gpu([1, 10], "float16"), 1, 0, y, 1, dtype="float16"
    )
    assert y.item() == 43


@pytest.mark.gpu
def test_a_borrowed_handle_and_its_stream():
    stream, y = db.Stream("cuda"), on_gpu([1])
    with cublas.Handle(stream) as owner:
        with cublas.Handle.borrow(owner.ptr) as borrowed:
            cublas.gemv(
                borrowed, "N", 1, 1, 1, on_gpu([2]), 1, y, 1, 0, z := on_gpu([0]), 1, dtype="f4"
            )
        stream.synchronize()
        owner.set_stream(None)
    assert z.item() == 2
    with pytest.raises(ValueError, match="closed"):
        cublas.gemv(owner, "N", 1, 1, 1, y, 1, y, 1, 0, z, 1, dtype="float32")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"op": "C"}, ValueError, "N, T"),
        ({"m": -1}, ValueError, "m must be at least 0"),
        ({"lda": 1}, ValueError, "lda must be at least 2"),
        ({"lda": 3}, ValueError, "a has 16 bytes, but 20"),
        ({"n": 2**32 + 2}, ValueError, "a has 16 bytes"),
        ({"incx": 0}, ValueError, "incx"),
        ({"incy": -2}, ValueError, "y has 8 bytes, but 12"),
        ({"x": np.ones(2, "float32")}, ValueError, "x is not GPU memory"),
        ({"dtype": "int32"}, TypeError, "int32"),
        ({"handle": 1234}, TypeError, "Handle.borrow"),
    ],
)
def test_bad_arguments(changes, error, words, handle):
    memory = {"a": on_gpu([1] * 4), "x": on_gpu([1, 1]), "y": on_gpu([1, 1])}
    numbers = {"m": 2, "n": 2, "alpha": 1, "beta": 0, "lda": 2, "incx": 1, "incy": 1}
    with pytest.raises(error, match=words):
        cublas.gemv(
            **{"handle": handle, "op": "N", "dtype": "float32"} | memory | numbers | changes
        )


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["N", "T"])
@pytest.mark.parametrize("inc", [2, -2])
def test_products_that_are_cut_into_runs(inc, op, handle, monkeypatch):
    monkeypatch.setattr(cublas._runs, "_MAX_SPAN", 4)
    a, x, y = np.arange(35).reshape(5, 7) - 9, np.arange(7), np.arange(5)
    kept, backwards = a.T if op == "T" else a, slice(None, None, np.sign(inc))
    source, target = (on_gpu(np.repeat(vector, 2)[backwards]) for vector in (x, y))
    cublas.gemv(
        handle, op, *kept.shape, 2, *stored(kept, "f4"), source, inc, 3, target, inc, dtype="f4"
    )
    assert target[::2][backwards].tolist() == (2 * a @ x + 3 * y).tolist()
    row, (c, ldc) = x[None] if op == "N" else x[:, None], stored(y[None], "f4", pad=1)
    cublas.gemm(
        handle, op, op, 1, 5, 7, 2, *stored(row, "f4"), *stored(kept.T, "f4"), 3, c, ldc, dtype="f4"
    )
    assert c.T.tolist() == [(2 * a @ x + 3 * y).tolist()]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("ops", ["NT", "TN"])
def test_gemm_strided_batched(ops, dtype, handle):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-4, 5, shape) for shape in ((5, 2, 3), (3, 4), (5, 2, 4)))
    columns = a if ops[0] == "T" else a.swapaxes(1, 2)
    first = on_gpu(columns.ravel(), dtype), columns.shape[2], 6
    shared = *stored(b.T if ops[1] == "T" else b, dtype), 0
    result = on_gpu(c.swapaxes(1, 2).copy(), dtype)
    cublas.gemm_strided_batched(
        handle, *ops, 2, 4, 3, 2, *first, *shared, 0.5, result, 2, 8, 5, dtype=dtype
    )
    assert result.tolist() == (2 * a @ b + 0.5 * c).swapaxes(1, 2).tolist()


def spaced(values, inc, dtype):
    """Return a vector's memory for an increment, with 99 in the gaps."""
    memory = np.full(abs(inc) * (len(values) - 1) + 1, 99.0)
    memory[::inc] = values
    return on_gpu(memory, dtype)


X, Y = np.array([2, -3, 6]), np.array([5, 1, 4])
INCREMENTS = [(1, 1), (2, -3)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("incx", "incy"), INCREMENTS)
def test_axpy(incx, incy, dtype, handle):
    y = spaced(Y, incy, dtype)
    cublas.axpy(handle, 3, 0.5, spaced(X, incx, dtype), incx, y, incy, dtype=dtype)
    assert y.tolist() == spaced(0.5 * X + Y, incy, dtype).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("inc", [1, -2])
def test_scal(inc, dtype, handle):
    cublas.scal(handle, 3, 0.5, x := spaced(X, inc, dtype), inc, dtype=dtype)
    assert x.tolist() == spaced(0.5 * X, inc, dtype).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("incx", "incy"), INCREMENTS)
def test_dot(incx, incy, dtype, handle):
    x, y = spaced(X, incx, dtype), spaced(Y, incy, dtype)
    result = cublas.dot(handle, 3, x, incx, y, incy, dtype=dtype)
    assert (type(result), result) == (float, X @ Y)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("inc", [1, -2])
def test_nrm2(inc, dtype, handle):
    """The squares are past float16's range."""
    result = cublas.nrm2(handle, 3, spaced(256 * X, inc, dtype), inc, dtype=dtype)
    assert result == pytest.approx(np.linalg.norm(256 * X), rel=TOLERANCE[dtype])


@pytest.mark.gpu
def test_vectors_that_are_cut_into_runs(handle, monkeypatch):
    monkeypatch.setattr(cublas._runs, "_MAX_SPAN", 6)
    x, y = spaced(X, 2, "f4"), spaced(Y, -3, "f4")
    assert cublas.dot(handle, 3, x, 2, y, -3, dtype="f4") == X @ Y
    assert cublas.nrm2(handle, 3, y, -3, dtype="f4") == pytest.approx(np.linalg.norm(Y))
    cublas.scal(handle, 3, 2, y, -3, dtype="f4")
    cublas.axpy(handle, 3, 3, x, 2, y, -3, dtype="f4")
    assert y.tolist() == spaced(3 * X + 2 * Y, -3, "f4").tolist()


@pytest.mark.gpu
def test_empty_vectors_sum_to_zero(handle):
    x = on_gpu([1])
    assert cublas.dot(handle, 0, x, 1, x, 1, dtype="f4") == 0
    assert cublas.nrm2(handle, 0, x, 1, dtype="f4") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["axpy", "scal", "dot", "nrm2"])
def test_increments_are_64_bit(name, handle):
    step = 2**31 + 8
    x = db.empty(step + 1, dtype="float16", device="cuda")
    x[::step] = [3, 4]
    arguments, result, values = {
        "axpy": ((1, on_gpu([1, 2], "float16"), 1, x, step), None, [4, 6]),
        "scal": ((2, x, step), None, [6, 8]),
        "dot": ((x, step, x, step), 25, [3, 4]),
        "nrm2": ((x, step), 5, [3, 4]),
    }[name]
    assert getattr(cublas, name)(handle, 2, *arguments, dtype="float16") == result
    assert x[::step].tolist() == values


@pytest.mark.gpu
def test_vector_operations_are_captured(handle):
    x, y = on_gpu(X), on_gpu(Y)

    def record():
        cublas.scal(handle, 3, 2, y, 1, dtype="f4")
        cublas.axpy(handle, 3, 3, x, 1, y, 1, dtype="f4")
        with pytest.raises(db.NotSupportedError, match="dot waits"):
            cublas.dot(handle, 3, x, 1, y, 1, dtype="f4")

    db.synchronize("cuda")
    handle.set_stream(stream := cuda.Stream())
    graph = cuda.Graph(record, stream)
    assert y.tolist() == Y.tolist()
    graph.launch(stream)
    stream.synchronize()
    assert y.tolist() == (3 * X + 2 * Y).tolist()


@pytest.mark.gpu
def test_scalars_on_the_gpu_are_refused(handle):
    cublas.raw.cublasSetPointerMode_v2(handle, cublas.raw.CUBLAS_POINTER_MODE_DEVICE)
    with pytest.raises(ValueError, match="CUBLAS_POINTER_MODE_HOST"):
        cublas.nrm2(handle, 3, on_gpu(X), 1, dtype="f4")


@pytest.mark.parametrize(
    ("name", "changes", "error", "words"),
    [
        ("axpy", {"n": -1}, ValueError, "n must be at least 0"),
        ("axpy", {"alpha": "1"}, TypeError, "alpha"),
        ("axpy", {"incy": -8}, ValueError, "y has 32 bytes, but 36"),
        ("scal", {"incx": 0}, ValueError, "incx must not be 0"),
        ("scal", {"n": 2**32 + 2}, ValueError, "x has 32 bytes"),
        ("dot", {"y": np.ones(8, "float32")}, ValueError, "y is not GPU memory"),
        ("dot", {}, TypeError, "Handle.borrow"),
        ("nrm2", {"dtype": "int32"}, TypeError, "int32"),
        ("gemm_strided_batched", {"batch_count": 3}, ValueError, "a has 32 bytes, but 48"),
        ("gemm_strided_batched", {"stride_b": 5}, ValueError, "b has 32 bytes, but 36"),
        ("gemm_strided_batched", {"stride_c": 5}, ValueError, "c has 32 bytes, but 36"),
        ("gemm_strided_batched", {"stride_a": -4}, ValueError, "stride_a must be at least 0"),
        ("gemm_strided_batched", {"stride_c": 3}, ValueError, "overlap"),
        ("gemm_strided_batched", {"stride_c": 0}, ValueError, "overlap"),
        # Results may interleave, so this call gets as far as its handle.
        ("gemm_strided_batched", {"stride_c": 2, "ldc": 4}, TypeError, "Handle.borrow"),
    ],
)
def test_arguments_are_checked_before_the_handle(name, changes, error, words, monkeypatch):
    memory = np.ones(8, "float32")
    monkeypatch.setattr(cuda._memory, "pointer_device", {memory.ctypes.data: 0}.get)
    good = {"handle": None, "op_a": "N", "op_b": "N", "dtype": "float32", "tf32": False}
    good |= dict.fromkeys("abcxy", memory) | {f"stride_{each}": 4 for each in "abc"}
    function = getattr(cublas, name)
    arguments = {key: good.get(key, 2) for key in inspect.signature(function).parameters}
    with pytest.raises(error, match=words):
        function(**arguments | changes)
