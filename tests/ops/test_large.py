"""Operations on more than 2**31 elements, where a 32-bit position would wrap."""

import numpy as np
import pytest

import dnnbind as db
from dnnbind.bindings import cublas

pytestmark = pytest.mark.gpu

ROWS, COLUMNS = 2**16 + 8, 2**15


@pytest.fixture
def x(whole_gpu):
    """Ones in float16, but for a 3 in the last row but one."""
    with db.full((ROWS, COLUMNS), 1, dtype="float16") as x:
        x[-2, -1] = 3
        yield x


def test_positions_past_32_bits(x):
    assert (x * x[-2])[-2:, -2:].tolist() == [[1, 9], [1, 3]]
    assert x.T.contiguous()[-2:, -2:].tolist() == [[1, 1], [3, 1]]
    assert db.take(x, [-2, 0])[:, -1].tolist() == [3, 1]
    assert db.concat([x[:8], x])[-2:, -1].tolist() == [3, 1]
    assert [each.item() for each in db.max_argmax(x.reshape(-1), 0)] == [3, x.size - COLUMNS - 1]
    assert [each[-1].item() for each in db.max_argmax(x, 0)] == [3, ROWS - 2]
    assert db.mean(x).item() == 1
    assert db.softmax(x.reshape(-1, 2))[-COLUMNS // 2 - 1].tolist() == pytest.approx(
        [0.1192, 0.8808], 1e-3
    )
    assert db.gemv(x[:, -4:], [0, 0, 0, 1])[-3:].tolist() == [1, 3, 1]
    line = x.reshape(1, -1)
    assert db.gemv(line, line[0], alpha=2**-17).item() == pytest.approx(x.size / 2**17, 2e-3)
    # Strided results, for which cuBLAS's own offsets overflow.
    a = x[:, -4:].clone()
    assert db.gemv(a, [1, 0, 0, 1], out=x[:, 0])[-3:].tolist() == [2, 4, 2]
    with cublas.Handle() as handle:
        cublas.gemv(handle, "T", 4, ROWS, 2, a, 4, a[0], 1, 0, x[:, 1], -COLUMNS, dtype="float16")
        cublas.gemm(
            handle, "N", "N", 1, ROWS, 4, 3, a[0], 1, a, 4, 0, x[:, 2], COLUMNS, dtype="float16"
        )
    assert (x[:3, 1].tolist(), x[-3:, 2].tolist()) == ([8, 12, 8], [12, 18, 12])


def test_the_operations_between_layers(x):
    def corner(result):
        return result.reshape(x.shape)[-2:, -2:].tolist()

    assert corner(db.activation(x * 3, "relu6")) == [[3, 6], [3, 3]]
    assert corner(db.activation_backward(x, x, "relu")) == [[1, 3], [1, 1]]
    assert corner(db.batch_norm(x, mean=x[0], var=x[0] * 4, eps=0)) == [[0, 1], [0, 0]]
    pairs = x.reshape(-1, 2)
    assert corner(db.softmax_backward(pairs, pairs)) == [[-9, -21], [-1, -1]]
    assert corner(db.tile(x[-8:], (ROWS // 8, 1))) == [[1, 3], [1, 1]]
    assert corner(x[:, ::-1].to(dtype="uint8")[:, ::-1].clone()) == [[1, 3], [1, 1]]


def test_sorted_rows(x):
    values, indices = db.sort(x.reshape(-1, 4), descending=True)
    row = -COLUMNS // 4 - 1
    assert (values[row].tolist(), indices[row].tolist()) == ([3, 1, 1, 1], [3, 0, 1, 2])
    assert (values[-1].tolist(), indices[-1].tolist()) == ([1, 1, 1, 1], [0, 1, 2, 3])


def test_pairs_of_boxes(whole_gpu):
    a, b = (db.full((n, 4), [0, 0, 2, 2], dtype="float16") for n in (ROWS, COLUMNS))
    a[-1, 2] = b[-1, 3] = 1
    assert db.boxes.iou(a, b)[-2:, -2:].reshape(-1).tolist() == pytest.approx(
        [1, 1 / 2, 1 / 2, 1 / 3], 1e-3
    )


def test_norms(x):
    """A slice of n values that has the 3 gives it sqrt(n - 1); the others are constant."""

    def last(result):
        with result:
            return result.reshape(x.shape)[-2:, -1].tolist()

    def spike(n):
        return pytest.approx([(n - 1) ** 0.5, 0], 2e-3)

    eps, ones = 1e-20, x[0]
    assert last(db.layer_norm(x.reshape(-1, 1024), eps=eps)) == spike(1024)
    assert last(db.group_norm(x.reshape(-1, 4, COLUMNS), 4, eps=eps)) == spike(COLUMNS)
    assert last(db.rms_norm(x, axis=(0, 1))) == [3, 1]
    y, mean, var = db.batch_norm_training(x, eps=eps)
    assert last(y)[0] == pytest.approx((ROWS - 1) ** 0.5, 2e-3)
    assert [mean[-1].item(), var[-1].item()] == pytest.approx([1 + 2 / ROWS, 4 / ROWS], 1e-4)
    bias = ones.to(dtype="float32")
    for backward, rows in (
        (db.layer_norm_backward, 1024),
        (db.batch_norm_training_backward, COLUMNS),
    ):
        data = x.reshape(-1, rows)
        dx, _, dbias = backward(data, data, bias=bias[:rows], eps=4)
        assert dbias[-2:].tolist() == [len(data), len(data) + 2]
        assert last(dx) == pytest.approx([1, 0], abs=3e-3)


def test_resizing(x):
    image = x[None, None]
    for mode, expected in (("nearest", [1, 3, 3]), ("linear", [1.5, 2.5, 3])):
        with db.resize(image[..., ::2, 1::2], x.shape, mode=mode) as larger:
            assert larger[0, 0, -1, -3:].tolist() == expected
    assert db.resize(image, (ROWS // 2, COLUMNS // 2), mode="area")[0, 0, -1, -2:].tolist() == [
        1,
        1.5,
    ]
    assert db.adaptive_avg_pool(image, (ROWS // 8, COLUMNS // 8))[0, 0, -1, -1].item() == 1 + 2 / 64
    photo = db.resize(image, (ROWS // 8, COLUMNS // 8), mode="area", dtype="float32")
    assert photo[0, 0, -1, -2:].tolist() == [1, 1 + 2 / 64]
    dx = db.resize_backward(image, (1, 1, ROWS // 2, COLUMNS // 2), mode="nearest")
    assert dx[0, 0, -1, -2:].tolist() == [4, 6]


@pytest.mark.parametrize("engine", ["direct", "cudnn"])
def test_linear(engine, x):
    w = db.asarray(np.eye(64), dtype="float16")
    with db.options(engine=engine, workspace_limit=16 << 30):
        y = db.linear(x.reshape(-1, 64), w, bias=w[-1], activation="relu6")
    assert y.reshape(x.shape)[-2:, -2:].tolist() == [[1, 4], [1, 2]]
