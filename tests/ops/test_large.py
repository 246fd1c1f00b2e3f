"""Operations on more than 2**31 elements, where a 32-bit position would wrap."""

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
