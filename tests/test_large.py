"""Our kernels on more than 2**31 elements, where a 32-bit position would wrap."""

import pytest

import dnnbind as db

pytestmark = pytest.mark.gpu

ROWS, COLUMNS = 2**16 + 8, 2**15


@pytest.fixture
def x():
    """Ones in float16, but for a 3 in the last row but one."""
    with db.options(device="cuda"):
        try:
            db.empty(7 * ROWS * COLUMNS, dtype="uint8")
        except MemoryError:
            pytest.skip("needs 15 GB on the GPU")
        x = db.full((ROWS, COLUMNS), 1, dtype="float16")
        x[-2, -1] = 3
        yield x
        x.close()
        db.release_memory()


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
    assert db.gemv(x[:, -4:].clone(), [1, 0, 0, 1], out=x[:, 0])[-3:].tolist() == [2, 4, 2]
