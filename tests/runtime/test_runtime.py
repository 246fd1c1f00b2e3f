"""Devices, options, events and memory."""

import asyncio
import gc
import pickle
import threading
import time
from dataclasses import astuple

import numpy as np
import pytest

import dnnbind as db
from dnnbind._core.options import current_options
from tests.helpers.support import script_output

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_device_names():
    assert db.Device("cuda") == db.Device("cuda:0") == "cuda:0" != db.Device("cuda:1")
    assert (str(db.Device("cuda:12")), db.Device("cuda:12").index) == ("cuda:12", 12)
    assert pickle.loads(pickle.dumps(db.Device("cpu"))) in {db.Device("cpu")}
    for name in ("gpu", "cuda:-1", "cuda:", "cpu:0", ""):
        with pytest.raises(ValueError, match="cuda:N"):
            db.Device(name)
    with pytest.raises(TypeError):
        db.Device(0)


def test_default_device_precedence(monkeypatch):
    monkeypatch.delenv("DNNBIND_DEVICE", raising=False)
    assert db.default_device() == ("cuda:0" if db.cuda_available() else "cpu")
    monkeypatch.setenv("DNNBIND_DEVICE", "cpu")
    assert db.default_device() == "cpu"
    monkeypatch.setenv("DNNBIND_DEVICE", "cuda:99")
    with pytest.raises(db.DeviceUnavailableError):
        db.zeros(1)
    with db.options(device="cpu"):
        assert db.default_device() == "cpu"
    monkeypatch.setenv("DNNBIND_DEVICE", "tpu")
    with pytest.raises(ValueError, match="DNNBIND_DEVICE"):
        db.default_device()


def test_a_missing_gpu_is_an_error_only_when_asked_for():
    code = """
        import dnnbind as db
        from dnnbind.bindings import cuda, cudnn
        print(db.cuda_available(), db.devices(), db.zeros(1).device, cuda.device_count())
        for ask in (lambda: db.zeros(1, device="cuda"), lambda: cuda.malloc(1), cudnn.Handle):
            try:
                ask()
            except db.DeviceUnavailableError as error:
                print("driver" in str(error), "device='cpu'" in str(error))
    """
    lines = script_output(code, DNNBIND_DEVICE="", **NO_GPU).splitlines()
    assert lines == ["False [Device('cpu')] cpu 0", *["True True"] * 3]


def test_a_broken_driver_does_not_mean_the_cpu():
    code = """
        import dnnbind as db
        from dnnbind.bindings.cuda._api import cu
        cu.cuInit = db.check_cuda(lambda flags: 803)
        try:
            db.zeros(1)
        except db.DeviceUnavailableError as error:
            print(db.cuda_available(), "restart" in str(error))
    """
    assert script_output(code, DNNBIND_DEVICE="") == "False True"


def test_options_nest_and_override_the_process():
    try:
        with db.options(tf32=True, workspace_limit=5), db.options(workspace_limit=7):
            db.configure(deterministic=True, workspace_limit=9)
            assert astuple(current_options().policy) == (True, True, "auto", 7, False)
        assert astuple(current_options().policy) == (False, True, "auto", 9, False)
    finally:
        db.configure(deterministic=False, workspace_limit=1 << 30)


def test_get_options_is_one_object_until_an_option_changes():
    before = db.get_options()
    with db.options(tf32=True) as inner:
        assert db.get_options() == inner == before | {"tf32": True}
    assert db.get_options() is before
    db.configure()
    assert db.get_options() is not before
    with pytest.raises(TypeError):
        before["tf32"] = True


def test_a_configure_that_overtakes_another_leaves_no_stale_options():
    code = """
        import dnnbind as db
        class Limit:
            def __index__(self):
                db.configure(tf32=True)
                db.add(x, x)
                return 5
        x = db.full(1, 1)
        db.configure(workspace_limit=Limit())
        misses = db.diagnostics()["caches"]["plans"]["misses"]
        db.add(x, x)
        print(db.diagnostics()["caches"]["plans"]["misses"] - misses)
    """
    assert script_output(code, DNNBIND_DEVICE="cpu") == "1"


def test_options_belong_to_their_thread_or_task():
    seen = []

    async def task(limit):
        with db.options(workspace_limit=limit):
            await asyncio.sleep(0)
            return current_options().policy.workspace_limit

    async def both():
        return await asyncio.gather(task(1), task(2))

    with db.options(tf32=True):
        thread = threading.Thread(target=lambda: seen.append(current_options().policy.tf32))
        thread.start()
        thread.join()
    assert (seen, asyncio.run(both())) == ([False], [1, 2])


@pytest.mark.parametrize("setter", [db.options, db.configure])
@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"tf23": True}, TypeError),
        ({"tf32": "false"}, TypeError),
        ({"engine": "fast"}, ValueError),
        ({"workspace_limit": -1}, ValueError),
        ({"device": "gpu"}, ValueError),
        ({"stream": 1.5}, TypeError),
    ],
)
def test_bad_options(setter, settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        setter(**settings)


def test_events_measure_time(device):
    stream = db.Stream()
    start = db.Event().record(stream)
    start.synchronize()
    time.sleep(0.02)
    assert start.elapsed_ms(db.Event().record(stream)) >= 19
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_ms(db.Event())


@pytest.mark.parametrize("nbytes", [4096, 1001 * 512, 64 << 20])
def test_memory_is_counted_and_handed_back(nbytes, device):
    gc.collect()
    db.release_memory()
    before = db.memory_info()
    t = db.empty(nbytes, dtype="uint8")
    view = t[1:]
    t.close()
    assert db.memory_info().reserved >= db.memory_info().used == before.used + nbytes
    view.close()
    assert db.memory_info().used == before.used
    db.release_memory()
    assert db.memory_info() == before


def test_many_sizes_do_not_pile_up(device):
    before = db.memory_info().reserved
    for size in range(3000):
        db.empty((1 << 20) + 512 * size, dtype="uint8")
    assert db.memory_info().reserved - before < 1 << 30


@pytest.mark.parametrize("nbytes", [1 << 50, 1 << 70])
def test_out_of_memory_is_survived(nbytes, device):
    with pytest.raises(db.OutOfMemoryError, match=f"{nbytes:,} bytes"):
        db.empty(nbytes, dtype="uint8")
    assert db.full(2, 1).tolist() == [1, 1]


def test_a_new_thread_reuses_freed_memory(device):
    stream, results = db.Stream(), []
    db.zeros((1, 1, 3), stream=stream)
    ones = np.ones((1, 1, 3), "float32")
    work = threading.Thread(
        target=lambda: results.append(
            db.conv1d(db.asarray(ones, device=device, stream=stream), ones).item()
        )
    )
    work.start()
    work.join()
    assert results == [3]


def test_exit_is_clean(device):
    code = """
        import dnnbind as db
        stream, x = db.Stream(), db.zeros((1, 1, 4, 4))
        cycle = [db.plan(db.conv2d, x, x), db.conv2d(x, x, stream=stream), x.__dlpack__()]
        if x.is_gpu:
            cycle += [db.bindings.cudnn.Handle(stream), db.zeros(4, pinned=True)]
        cycle.append(cycle)
    """
    assert script_output(code, DNNBIND_DEVICE=device) == ""


@pytest.mark.gpu
def test_fork_before_and_after_the_first_use():
    code = """
        import os, warnings
        import dnnbind as db
        warnings.simplefilter("ignore", DeprecationWarning)

        def in_child(work):
            if not os.fork():
                try:
                    print(work(), flush=True)
                except db.DeviceUnavailableError as error:
                    print("spawn" in str(error), flush=True)
                os._exit(0)
            os.wait()

        in_child(lambda: db.full(1, 5).item())
        x = db.full((1, 1, 1), 2)
        db.conv1d(x, x), db.add(x, x)
        in_child(lambda: db.zeros(1))
        in_child(lambda: db.add(x, x).shape)
        in_child(lambda: db.conv1d(x, x))
        in_child(lambda: (x.close(), db.zeros(1, device="cpu").item())[1])
        print(x.item())
    """
    assert script_output(code, DNNBIND_DEVICE="cuda").split() == [
        "5.0",
        "True",
        "True",
        "True",
        "0.0",
        "2.0",
    ]


@pytest.mark.gpu
def test_work_goes_to_its_own_context_whichever_is_current():
    """A kernel's launch relies on the driver's refusal to tell that another context is current."""
    code = """
        import dnnbind as db
        from dnnbind.bindings.cuda._api import cu
        x, w = db.full((1, 8, 4, 4), 1), db.full((8, 8, 1, 1), 1)
        def work(stream):
            y = db.add(db.conv2d(x, w, stream=stream), x, stream=stream)
            return db.matmul(y[0, 0], y[0, 0]).numpy().max()
        streams = None, db.Stream()
        print(*map(work, streams))
        arguments = (0, cu.cuDeviceGet(0))
        other = cu.cuCtxCreate(*(None, *arguments) if cu.CUDA_VERSION >= 13000 else arguments)
        for context in (other, cu.CUcontext(0)):
            cu.cuCtxSetCurrent(context)
            print(*map(work, streams), int(context) in (0, int(cu.cuCtxGetCurrent())))
    """
    output = script_output(code, DNNBIND_DEVICE="cuda")
    assert output.splitlines() == ["324.0 324.0", *["324.0 324.0 True"] * 2]
