"""gemv and matmul, against PyTorch in float64."""

import concurrent.futures

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.support import (
    FLOATS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    h100_executable,
    needs_cudnn,
    numpy_dtype,
    problem_of,
    random_array,
    random_shape,
    script_output,
)

SIZES = (1, 1, 2, 7, 8, 33, 130)


def reference(a, b, alpha=1, beta=0, old=0, bias=0):
    """Return the result, and the size of its terms."""
    a, b = (torch.from_numpy(as_float64(each)) for each in (a, b))
    terms = alpha * (a @ b).numpy(), beta * as_float64(old), as_float64(bias)
    return sum(terms), max(1, *(abs(term).max() for term in terms))


@pytest.mark.parametrize("seed", range(48))
def test_random_gemv(seed, device):
    rng = np.random.default_rng(seed)
    dtype, trans, (rows, columns) = FLOATS[seed % 4], seed % 3 == 0, random_shape(rng, 2, SIZES)
    a, x, old = (random_array(rng, shape, dtype) for shape in ((rows, columns), columns, rows))
    alpha, beta = rng.choice([1, -0.5]), rng.choice([0, 2])
    out = any_view(rng, old) if beta else any_out(rng, (rows,), dtype)
    matrix = any_view(rng, a.T if trans else a)
    assert db.gemv(matrix, any_view(rng, x), trans=trans, alpha=alpha, beta=beta, out=out) is out
    expected, scale = reference(a, x, alpha, beta, old)
    assert_close(out, expected, dtype, scale)


@pytest.mark.parametrize("seed", range(80))
def test_random_matmul(seed, device):
    rng = np.random.default_rng(seed)
    dtype, (m, k, n) = FLOATS[seed % 4], random_shape(rng, 3, SIZES)
    batch = random_shape(rng, rng.integers(4), (2, 3, 5))
    leading = [tuple(rng.choice([1, n, n]) for n in batch[rng.integers(2) :]) for _ in "ab"]
    a, b = (
        random_array(rng, (*leading[0], m, k), dtype),
        random_array(rng, (*leading[1], k, n), dtype),
    )
    old = random_array(rng, (*np.broadcast_shapes(*leading), m, n), dtype)
    alpha, beta = rng.choice([1, 0.25]), rng.choice([0, 0, -1])
    bias = random_array(rng, n, dtype) if seed % 3 == 0 else None
    out = any_view(rng, old) if beta else any_out(rng, old.shape, dtype) if seed % 5 else None
    result = db.matmul(
        any_view(rng, a), any_view(rng, b), bias=bias, alpha=alpha, beta=beta, out=out
    )
    expected, scale = reference(a, b, alpha, beta, old, 0 if bias is None else bias)
    assert_close(result, expected, dtype, scale)


VECTOR_SHAPES = [
    ((7,), (7,)),
    ((1,), (1,)),
    ((5, 7), (7,)),
    ((7,), (7, 5)),
    ((2, 3, 5, 7), (7,)),
    ((7,), (2, 3, 7, 5)),
    ((3, 1, 7), (7,)),
    ((7,), (3, 7, 1)),
]


@pytest.mark.parametrize("seed", range(32))
def test_random_vectors(seed, device):
    rng = np.random.default_rng(seed)
    dtype = rng.choice(FLOATS)
    a, b = (random_array(rng, shape, dtype) for shape in VECTOR_SHAPES[seed % len(VECTOR_SHAPES)])
    old = np.asarray(random_array(rng, reference(a, b)[0].shape, dtype))
    alpha, beta = rng.choice([1, 0.25, 0], p=[0.5, 0.4, 0.1]), rng.choice([0, 0, -1])
    bias = random_array(
        rng, old.shape[-1:], rng.choice([dtype, "float32" if a.itemsize == 2 else dtype])
    )
    bias = bias if seed % 3 == 0 else None
    out = (
        any_view(rng, old.copy()) if beta else any_out(rng, old.shape, dtype) if seed % 5 else None
    )
    result = db.matmul(
        any_view(rng, a), any_view(rng, b), bias=bias, alpha=alpha, beta=beta, out=out
    )
    expected, scale = reference(a, b, alpha, beta, old, 0 if bias is None else bias)
    assert_close(result, expected, dtype, scale)


def test_the_operator_takes_vectors(device):
    a, x = db.asarray([[1.0, 2.0], [3.0, 4.0]]), db.asarray([1.0, 10.0])
    assert [(a @ x).tolist(), (x @ a).tolist(), (x @ x).tolist()] == [[21, 43], [31, 42], 101]
    assert (np.ones(2, "float32") @ a).tolist() == [4, 6]
    x @= a
    assert x.tolist() == [31, 42]
    assert (db.zeros(0) @ db.zeros(0)).tolist() == 0
    assert (db.zeros(0) @ db.zeros((3, 0, 2))).tolist() == [[0, 0]] * 3
    assert (db.zeros((0, 2)) @ x).shape == (0,)


@needs_cudnn
def test_the_calls_of_cublas_describe_a_product_with_vectors():
    code = f"""
        import numpy as np
        import dnnbind as db
        from tests.helpers import mock_driver
        mock, rng = mock_driver.install(), np.random.default_rng(0)
        for shapes in {VECTOR_SHAPES}:
            for step in (1, 2):
                wide = [rng.integers(-3, 4, (*s[:-1], s[-1] * step)) * 1.0 for s in shapes]
                steps = [step if len(shape) == 1 else 1 for shape in shapes]
                keys = [np.s_[..., : s[-1] * n : n] for s, n in zip(shapes, steps)]
                a, b = (db.asarray(each, device="cuda")[key] for each, key in zip(wide, keys))
                assert np.array_equal(a @ b, wide[0][keys[0]] @ wide[1][keys[1]]), (shapes, step)
        print(len(mock.launches), all(name.startswith("cublas") for name, _ in mock.launches))
    """
    assert script_output(code) == f"{2 * len(VECTOR_SHAPES)} True"


@needs_cudnn
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_calls_of_cublas_describe_the_product(dtype):
    """The mock driver computes what a call says, so this needs no GPU."""
    code = f"""
        import itertools
        import numpy as np
        import dnnbind as db
        from tests.helpers import mock_driver
        mock, rng = mock_driver.install(), np.random.default_rng(0)
        dtype = db.empty(1, dtype="{dtype}", device="cpu").numpy().dtype
        def operand(*shape, transposed=False):
            shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
            values = rng.integers(-3, 4, shape).astype(dtype)
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            tensor, values = db.asarray(values, device="cuda"), values.astype(float)
            return (tensor.permute(order), values.mT) if transposed else (tensor, values)
        for batch, *flips in itertools.product([(), (2,)], *[(False, True)] * 3):
            shapes = (*batch, 3, 5), (*batch, 5, 4), (*batch, 3, 4)
            (a, ea), (b, eb), (c, ec) = (operand(*s, transposed=t) for s, t in zip(shapes, flips))
            db.matmul(a, b, alpha=2, beta=-1, out=c)
            assert (c.numpy() == 2 * ea @ eb - ec).all(), (batch, flips)
        for flip, trans in itertools.product((False, True), repeat=2):
            (a, ea), (x, ex) = operand(3, 5, transposed=flip), operand(3 if trans else 5)
            assert (db.gemv(a, x, trans=trans).numpy() == (ea.T if trans else ea) @ ex).all()
        print(len(mock.launches), all(name.startswith("cublas") for name, _ in mock.launches))
    """
    assert script_output(code) == "20 True"


@pytest.mark.parametrize("leading", [(3, 4), (20, 30)])
def test_batch_axes_that_do_not_collapse(leading, device):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (leading[0], 1, 5, 6)), random_array(rng, (leading[1], 6, 7))
    expected, scale = reference(a, b)
    assert_close(db.matmul(a, b), expected, "float32", scale)


def test_operands_with_zero_strides(device):
    row, one = db.asarray([1.0, 2.0, 3.0]), db.asarray([2.0])
    a = db.Tensor.from_ptr(row.ptr, (4, 3), "float32", device=device, strides=(0, 1), owner=row)
    x = db.Tensor.from_ptr(one.ptr, (3,), "float32", device=device, strides=(0,), owner=one)
    assert db.gemv(a, x).tolist() == [12] * 4


@pytest.mark.parametrize(
    "arrange",
    [
        lambda t: t,
        lambda t: t.permute(0, 1, 3, 2),
        lambda t: t[..., 1:33, 1:33],
        lambda t: t[0, :, ::2, :32],
        lambda t: t.permute(0, 2, 1, 3)[:, :5, :, :4],
    ],
)
def test_cublas_reads_these_views_in_place(arrange):
    a = arrange(db.zeros((3, 4, 64, 64), device="cpu"))
    out = db.empty((*a.shape[:-1], a.shape[-1] + 1), device="cpu")[..., 1:]
    kernels = []
    for problem in (
        problem_of(db.matmul, a, a, out=out),
        problem_of(db.matmul, a, a[(0,) * (a.ndim - 2)]),
        problem_of(db.gemv, a[(0,) * (a.ndim - 2)], a[(0,) * (a.ndim - 2)][:, 0], trans=True),
    ):
        assert h100_executable(problem, compiler=lambda *name: kernels.append(name)).workspace_bytes
    assert not kernels


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("host", [False, True])
def test_beta_zero_ignores_nan_and_another_reads_out(dtype, host, device):
    out = np.array([np.nan, np.inf]).astype(numpy_dtype(dtype))
    out = out if host else db.asarray(out)
    assert as_float64(db.gemv([[1, 2], [3, 4]], [1, 1], out=out)).tolist() == [3, 7]
    assert as_float64(db.gemv([[1, 2], [3, 4]], [1, 1], beta=2, out=out)).tolist() == [9, 21]


def test_no_columns(device):
    a, x = db.zeros((3, 0)), db.zeros(0)
    assert db.gemv(a, x, out=db.asarray([np.nan, 5, 6])).tolist() == [0, 0, 0]
    assert db.gemv(a, x, beta=2, out=db.asarray([1.0, 2, 3])).tolist() == [2, 4, 6]
    assert db.gemv(a, db.zeros(3), trans=True).shape == (0,)
    assert db.matmul(a, db.zeros((0, 2)), bias=[1, 2]).tolist() == [[1, 2]] * 3
    assert db.matmul(db.zeros((0, 3, 4)), db.zeros((4, 2))).shape == (0, 3, 2)


def test_nan_spreads_unless_alpha_is_zero(device):
    a = db.asarray([[np.nan, 1], [2, 3]])
    np.testing.assert_array_equal(db.gemv(a, [0, 1]), [np.nan, 3])
    assert db.gemv(a, [1, 1], alpha=0, beta=3, out=db.asarray([1.0, 2])).tolist() == [3, 6]


def test_out_may_be_an_operand(device):
    a, x = np.arange(4.0).reshape(2, 2), db.asarray(np.array([1.0, 2.0]))
    assert db.gemv(a, x, beta=1, out=x).tolist() == [3, 10]


def test_float32_is_not_tf32(device):
    a = np.tile(np.array([2048, 2049], "float32"), (256, 128))
    b = np.tile(np.array([[-1], [1]], "float32"), (128, 256))
    assert_same(db.matmul(a, b), np.full((256, 256), 128, "float32"))
    with db.options(tf32=True):
        assert_close(db.matmul(a, abs(b)), np.full((256, 256), 128 * 4097), "float32", 1e8)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_are_summed_in_float32(dtype, device):
    ones = db.full((2, 8192), 1, dtype=dtype)
    assert db.gemv(ones, ones[0]).tolist() == [8192] * 2
    assert db.gemv(ones.T.contiguous(), ones[0], trans=True).tolist() == [8192] * 2
    bias = np.array([64, -8192], "float32")
    assert db.matmul(ones, ones.T, bias=bias).tolist() == [[8256, 0]] * 2


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 1), (2, 3, 3)])
def test_a_half_product_is_not_rounded_before_its_bias(shape, device):
    a, b = (
        db.full((*shape[:-1], 1), 300, dtype="float16"),
        db.full((1, shape[-1]), 300, dtype="float16"),
    )
    out = db.full(shape, 16, dtype="float16")
    db.matmul(a, b, bias=np.float32(-89_999), beta=2, out=out)
    assert_same(out, np.full(shape, 33, "float16"))
    assert_same(db.matmul(a, b, bias=[-60_000]), np.full(shape, 30_000, "float16"))


def test_threads_on_their_own_streams(device):
    def work(value):
        with db.options(device=device, stream=db.Stream(device)):
            a = db.full((16, 4096), value)
            return {(a @ a.T)[3, 5].item() for _ in range(20)}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{4096 * value**2} for value in range(4)]


A, X = np.ones((2, 3), "float32"), np.ones(3, "float32")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: db.gemv(A, X, trans=True), ValueError, "3 elements.*takes 2 with trans=True"),
        (lambda: db.gemv(A, A.T), ValueError, "matmul"),
        (lambda: db.gemv(A, X, beta=1), ValueError, "pass out"),
        (lambda: db.gemv(A, X, alpha="2"), TypeError, "alpha"),
        (lambda: db.gemv(A, X, trans="T"), TypeError, "trans"),
        (lambda: db.gemv(A, X.astype("float64")), TypeError, "x is float64"),
        (lambda: db.gemv(A, X, out=X), ValueError, r"\(3,\).*\(2,\)"),
        (lambda: db.matmul(A, 2.0), ValueError, "multiply"),
        (lambda: db.matmul(X, A), ValueError, "3 columns.*2 rows"),
        (lambda: db.matmul(A, X, bias=X), ValueError, "bias"),
        (lambda: db.matmul(X, X, bias=X[:1]), ValueError, "bias"),
        (lambda: db.matmul(A, A), ValueError, "3 columns.*2 rows"),
        (lambda: db.matmul([A] * 2, [A.T] * 3), ValueError, r"\(2,\) and \(3,\)"),
        (lambda: db.matmul(A, A.T, bias=X), ValueError, "bias"),
        (lambda: db.matmul(A, A.T, bias=np.ones((2, 2, 2), "float32")), ValueError, "bias"),
    ],
)
def test_bad_arguments(call, error, words, device):
    with pytest.raises(error, match=words):
        call()
