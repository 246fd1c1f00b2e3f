"""Running out of memory, native calls that fail, and a GPU that has faulted."""

import json

import pytest

from tests.helpers.support import capped_output, needs_cudnn, run_python, script_output


@needs_cudnn
@pytest.mark.parametrize(
    "scenario", ["fused", "direct", "accumulated", "multiplied", "captured", "tuned"]
)
def test_a_failure_of_any_native_call_leaks_nothing(scenario, tmp_path):
    done = run_python("-m", "tests.helpers.injection", scenario, DNNBIND_CACHE_DIR=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")
    outcomes = json.loads(done.stdout)
    assert outcomes["raised"] > 40 > 4 * outcomes.get("not reached", 0)


@needs_cudnn
@pytest.mark.parametrize("call", ["cudnnCreate", "cuModuleLoadData"])
def test_a_dropped_tensor_makes_room_for_planning(call):
    code = f"""
        import dnnbind as db
        from tests.helpers import injection
        spy, _ = injection.start()
        x, w = db.empty((1, 8, 4, 8))[..., ::2], db.empty((8, 8, 3, 3))
        large = db.empty(1 << 30, dtype="uint8")
        block = "cuMemFreeAsync", large.ptr
        spy.fails = lambda name: (
            injection.OUT_OF_MEMORY if name == "{call}" and block in spy.live else None
        )
        try:
            db.conv2d(x, w)
        except MemoryError:
            del large
            print(db.conv2d(x, w).shape)
    """
    assert script_output(code) == "(1, 8, 2, 2)"


BEFORE_A_CAPTURE = """
    import dnnbind as db
    from tests.helpers import injection
    from dnnbind.bindings import cuda, cudnn
    from dnnbind.bindings.cuda._api import cu
    spy, _ = injection.start()
    x, w, stream = db.empty((1, 8, 4, 4)), db.empty((8, 8, 3, 3)), cuda.Stream()
    def capture_as_others_do(work):
        cu.cuStreamBeginCapture(stream.ptr, cu.CUstreamCaptureMode(2))
        work()
        cu.cuStreamEndCapture(stream.ptr)
"""


@needs_cudnn
@pytest.mark.parametrize(
    "capture",
    [
        "db.capture(db.conv2d, x, w)",
        "cuda.Graph(cudnn.Handle, stream)",
        "capture_as_others_do(lambda: db.plan(db.conv2d, x, w))",
    ],
)
def test_a_dropped_handle_is_not_destroyed_during_a_capture(capture):
    code = f"""
    dropped = "cudnnDestroy", cudnn.Handle().ptr
    {capture}
    print(dropped in spy.live)
    db.synchronize()
    print(dropped in spy.live)
    """
    assert script_output(BEFORE_A_CAPTURE + code).split() == ["True", "False"]


@needs_cudnn
def test_no_room_for_planning_is_a_memory_error_in_any_capture():
    code = """
    spy.fails = lambda name: injection.OUT_OF_MEMORY if name == "cudnnCreate" else None
    try:
        capture_as_others_do(lambda: db.plan(db.conv2d, x, w))
    except MemoryError:
        print("no room")
    """
    assert script_output(BEFORE_A_CAPTURE + code) == "no room"


@needs_cudnn
@pytest.mark.parametrize("call", ["cuStreamIsCapturing", "cuEventRecord", "cuStreamWaitEvent"])
def test_an_allocator_gets_its_memory_back_only_after_a_wait_that_worked(call):
    code = f"""
        import weakref, dnnbind as db
        from tests.helpers import injection
        spy, _ = injection.start()
        home, other, lent = db.Stream(), db.Stream(), weakref.WeakSet()
        blocks = [db.empty(256, dtype="uint8")]
        class Lender: pass
        def allocator(*_):
            lent.add(lender := Lender())
            return blocks[0].ptr, lender
        with db.options(allocator=allocator):
            x = db.empty(4, stream=home)
        x.fill(1, stream=other)
        del x
        spy.fails = lambda name: injection.OTHER if name == "{call}" else None
        try:
            db.release_memory()
        except db.CudaError:
            spy.fails = lambda name: None
        print(len(lent))
        db.release_memory()
        print(len(lent))
    """
    assert script_output(code).split() == ["1", "0"]


def test_the_host_survives_running_out_of_memory():
    code = """
    x, w = np.ones((1, 1, 2048, 2048), "float32"), np.ones((64, 1, 3, 3), "float32")
    line = np.broadcast_to(np.float32(1), 1 << 28)
    def small():
        return db.conv2d(x[..., :3, :3], w)[0, -1].item()
    small()
    cap(200 << 20)
    for call in (
        lambda: db.conv2d(x, w),
        lambda: db.conv_transpose(x, w[:1], stride=8),
        lambda: db.tile(x, 99),
        lambda: db.sort(line[: 10 << 20]),  # its results fit, and its temporaries do not
        lambda: db.asarray(line, dtype="uint8"),
    ):
        try:
            call()
        except MemoryError:
            print("no room", end=" ")
        print(small(), db.memory_info().used)
    """
    lines = capped_output(code).splitlines()
    assert lines == ["no room 9.0 0"] * 5


AFTER_A_FAULT = """
    for call in (
        db.synchronize,
        lambda: db.conv2d(x, w),
        lambda: db.conv2d(x[:, :, 1:], w),
        lambda: x.numpy(),
        db.check_cudnn(lambda: 5003),
        db.check_cublas(lambda: 13),
    ):
        try:
            call()
        except db.NativeError as error:
            print("ILLEGAL_ADDRESS" in str(error) and "process must restart" in str(error))
    print(db.zeros(1, device="cpu").item())
"""


@needs_cudnn
def test_after_an_injected_fault_every_error_asks_for_a_restart():
    code = """
    import dnnbind as db
    from tests.helpers import injection
    spy, _ = injection.start()
    x, w = db.zeros((1, 8, 4, 4)), db.zeros((8, 8, 3, 3))
    db.conv2d(x, w)
    on_the_host = ("cuCtxGetCurrent", "cuThread", "cudnnBackendCreate", "cudnnBackendSet", "nvrtc")
    spy.fails = lambda name: None if name.startswith(on_the_host) else injection.STICKY
    """
    assert script_output(code + AFTER_A_FAULT).split() == [*["True"] * 6, "0.0"]


@pytest.mark.gpu
def test_after_a_real_fault_every_error_asks_for_a_restart():
    code = """
    import dnnbind as db
    db.configure(device="cuda")
    x, w = db.zeros((1, 8, 4, 4)), db.zeros((8, 8, 3, 3))
    db.conv2d(x, w)
    db.bindings.cuda.Kernel("__global__ void write(int* p) { *p = 1; }", "write")(1, 1, 256)
    """
    assert script_output(code + AFTER_A_FAULT).split() == [*["True"] * 6, "0.0"]


@needs_cudnn
def test_only_a_sticky_status_asks_for_a_restart():
    code = """
        import dnnbind as db
        for status in (1, 2, 700, 701, 710, 719, 720):
            try:
                db.check_cuda(lambda: status)()
            except db.CudaError as error:
                print(status, "restart" in str(error))
    """
    assert [line for line in script_output(code).splitlines() if "True" in line] == [
        "700 True",
        "710 True",
        "719 True",
    ]
