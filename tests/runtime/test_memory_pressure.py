"""A GPU that is nearly full, and is shared with other libraries.

These use the mock driver, since filling a real GPU would fail the tests that run beside them.
"""

from tests.helpers.support import needs_cudnn, script_output

pytestmark = needs_cudnn

START = """
    import dnnbind as db
    from tests.helpers import injection, mock_driver
    spy = injection.Spy()
    mock_driver.intercept(spy.watching)
    mock, GIB = mock_driver.install(), 1 << 30
    db.configure(device="cuda")
"""


def test_a_request_that_fails_hands_its_memory_back_and_gives_true_figures():
    code = """
    mock.foreign, kept = 10 * GIB, db.empty(2 * GIB, dtype="uint8")
    db.empty(GIB, dtype="uint8")
    try:
        db.empty(75 * GIB, dtype="uint8")
    except db.OutOfMemoryError as error:
        print(mock.reserved // GIB, error)
    """
    free, total, held = (f"{n << 30:,}" for n in (68, 80, 2))
    output = script_output(START + code)
    assert output.startswith("2 ")
    assert f"{free} of {total} are free, and dnnbind's tensors hold {held}" in output


def test_a_wait_hands_large_dropped_blocks_back():
    code = """
    for sizes in ([55 * GIB], [GIB] * 55, [GIB // 32] * 32 * 55):
        blocks = [db.empty(size, dtype="uint8") for size in sizes]
        del blocks
        db.synchronize()
        print(mock.reserved)
    """
    assert script_output(START + code).split() == ["0"] * 3


def test_a_loop_that_waits_in_each_round_soon_keeps_its_memory():
    code = """
    for _ in range(3):
        db.empty(2 * GIB, dtype="uint8")
        db.synchronize()
        print(mock.reserved // GIB)
    """
    assert script_output(START + code).split() == ["0", "2", "2"]


def test_a_vague_failure_on_a_full_gpu_is_a_memory_error_at_the_users_line():
    code = """
    x, w = db.empty((1, 32, 8, 8), dtype="float16"), db.empty((32, 32, 3, 3), dtype="float16")
    def is_full():
        return mock.foreign + mock.reserved > mock_driver.TOTAL_BYTES - (8 << 20)
    spy.fails = lambda name: injection.OTHER if name == "cudnnCreate" and is_full() else None
    large = db.empty(GIB, dtype="uint8")
    mock.foreign = mock_driver.TOTAL_BYTES - mock.reserved - (4 << 20)
    try:
        db.conv2d(x, w)
    except db.OutOfMemoryError as error:
        print(error.location == f"<string>:{error.__traceback__.tb_lineno}")
    del large
    print(db.conv2d(x, w).shape)
    """
    assert script_output(START + code).splitlines() == ["True", "(1, 32, 6, 6)"]
