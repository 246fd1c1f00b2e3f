"""The cuBLAS bindings, against NumPy."""

import importlib.metadata

import numpy as np
import pytest

import dnnbind as db
from dnnbind.bindings import cublas
from tests.helpers.support import FLOATS, as_float64, needs_cudnn, numpy_dtype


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
    monkeypatch.setattr(cublas._products, "_MAX_SPAN", 4)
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
