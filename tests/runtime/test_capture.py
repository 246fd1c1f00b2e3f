"""`capture`, on every device."""

import contextvars
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch

import dnnbind as db
from tests.helpers.random_calls import KINDS, random_call
from tests.helpers.support import (
    assert_conv,
    every_operation,
    hold_up,
    needs_cudnn,
    random_array,
    row,
    script_output,
)

pytestmark = pytest.mark.usefixtures("device")


def test_a_graph_refills_the_same_results():
    rng = np.random.default_rng(0)
    w, bias = random_array(rng, (8, 8, 3, 3), "float16"), random_array(rng, 8, "float16")
    ours_w, ours_bias = db.asarray(w), db.asarray(bias)

    def layer(x):
        return db.conv2d(x, ours_w, padding=1, bias=ours_bias, activation="relu"), 2 * x

    g = db.capture(layer, db.zeros((2, 8, 9, 9), dtype="float16", layout="NHWC"))
    first = g()
    for convert in (np.asarray, db.asarray, torch.from_numpy):
        x = random_array(rng, (2, 8, 9, 9), "float16")
        assert g(convert(x)) is first
        assert_conv(first[0], x, w, padding=1, bias=bias, activation="relu")
        np.testing.assert_array_equal(first[1], 2 * x)
    assert first[0].layout == "NHWC"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(500, 510))
def test_convolutions_that_have_never_run(seed, kind):
    call = random_call(kind, seed)
    arrays = call.arrays | {"out": call.start}

    def run(*tensors):
        return call.operation(**dict(zip(arrays, tensors, strict=True)), **call.keywords)

    g = db.capture(run, *map(np.zeros_like, arrays.values()))
    call.check(g(*arrays.values()))


def test_every_operation_can_be_captured():
    x, picks = np.random.default_rng(0).random((5000, 4), "float32"), db.asarray([1, 0])
    g = db.capture(every_operation, np.zeros_like(x), picks)
    for replayed, direct in zip(g(x, picks), every_operation(db.asarray(x), picks), strict=True):
        np.testing.assert_array_equal(replayed, direct)


def test_it_works_first_thing_in_a_process(device):
    code = """
        import dnnbind as db
        g = db.capture(lambda x: db.softmax(db.conv1d(x, x) @ x), [[[0.0, 0.0]]])
        print(g([[[1.0, 1.0]]]).tolist())
    """
    assert script_output(code, DNNBIND_DEVICE=device) == "[[[0.5, 0.5]]]"


def test_inputs_are_private_and_may_be_filled():
    x = db.asarray([1.0, 2.0])
    g = db.capture(lambda x: x * x, x)
    x.fill(9)
    assert g().tolist() == [1, 4]
    g.inputs[0].fill(3)
    assert (g().tolist(), g(x).tolist(), x.tolist()) == ([9, 9], [81, 81], [9, 9])


def test_inputs_may_be_passed_back_in_another_order():
    g = db.capture(lambda a, b: a - b, [1.0], [10.0])
    assert g(*reversed(g.inputs)).tolist() == [9]


def test_a_result_may_be_fed_back():
    g = db.capture(lambda x: x + 1, [0.0])
    assert g(g(g())).tolist() == [3]


def test_an_update_in_place_happens_once_per_call():
    total, x = db.zeros(2), db.asarray([1.0, 2.0])

    def step(x):
        db.add(total, x, out=total)
        x *= 2

    g = db.capture(step, x)
    assert (total.tolist(), g.inputs[0].tolist()) == ([0, 0], [1, 2])
    assert g() is g() is None
    assert (total.tolist(), x.tolist()) == ([3, 6], [1, 2])


def test_tensors_made_inside_start_afresh():
    g = db.capture(lambda x: db.add(ones := db.full(2, 1), x, out=ones), [1.0, 2.0])
    assert g().tolist() == g().tolist() == [2, 3]


def test_other_streams_that_it_names_are_captured():
    stream = db.Stream()
    g = db.capture(lambda x: db.add(x, x, stream=stream).clone(stream=db.Stream()), [1.0])
    assert g([4.0]).tolist() == [8]


def test_a_graph_may_call_a_graph_and_a_plan():
    w = db.asarray(row([1, 10]))
    inner, p = db.capture(lambda x: 2 * x, row([0, 0, 0])), db.plan(db.conv2d, row([0, 0, 0]), w)
    outer = db.capture(lambda x: p(inner(x), w), row([0, 0, 0]))
    inner.close()
    assert outer(row([1, 2, 3])).tolist() == [[[[42, 64]]]]


def test_context_variables_that_the_function_sets_stay_set():
    variable = contextvars.ContextVar("variable")
    db.capture(lambda: variable.set(1))
    assert variable.get() == 1


def test_nothing_to_do():
    assert db.capture(lambda: None)() is None
    assert db.capture(lambda x: x[::-1], [0, 0])([1, 2]).tolist() == [2, 1]
    assert db.capture(lambda x: x + x, db.zeros((0, 3)))().shape == (0, 3)


def test_other_arrays_are_refused_before_anything_is_written():
    g = db.capture(db.add, [1.0, 2.0], [1.0, 2.0])
    for bad in (np.zeros(3, "float32"), np.zeros(2, "float64"), np.float32(1)):
        with pytest.raises(ValueError, match="captured as"):
            g([7.0, 7.0], bad)
    with pytest.raises(ValueError, match="captured as"):
        db.capture(lambda x: x, [1, 2])([1.5, 2.5])
    with pytest.raises(ValueError, match="2 arrays or none"):
        g([7.0, 7.0])
    with pytest.raises(TypeError, match="function"):
        db.capture([1.0])
    with pytest.raises(TypeError, match="capture again"):
        pickle.dumps(g)
    assert g().tolist() == [2, 4]


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.numpy(),
        lambda x: x[0].item(),
        lambda x: x.format(),
        pickle.dumps,
        lambda x: db.synchronize(),
        lambda x: x.stream.synchronize(),
        lambda x: db.Event().record().synchronize(),
        lambda x: db.release_memory(),
        lambda x: db.boxes.nms(x[None], x[:1], 0.5),
        lambda x: db.capture(lambda: None),
        torch.from_dlpack,
    ],
)
def test_a_call_that_waits_raises_and_spoils_nothing(wait):
    x = db.asarray([0.0, 0.0, 1.0, 1.0])
    with pytest.raises(db.NotSupportedError, match="cannot be captured"):
        db.capture(lambda x: wait(x + x), x)
    assert db.capture(lambda x: x + x, x)().tolist() == (x + x).tolist() == [0, 0, 2, 2]


@needs_cudnn
def test_a_kernel_of_the_users_is_captured_or_refused():
    code = """
        import dnnbind as db
        from tests.helpers import injection
        _, is_real = injection.start()
        negate = db.bindings.cuda.Kernel("__global__ void f(float* p) { *p = -*p; }", "f")
        if not is_real:
            negate._parameter_sizes = None  # the mock driver cannot tell them
        def function(x, named):
            with db.options() as settings:
                negate(1, 1, y := x * 2, stream=settings["stream"] if named else None)
            return y + 1
        try:
            db.capture(lambda x: function(x, False), db.full(1, 1))
        except db.NotSupportedError as error:
            print("left out of the graph" in str(error))
        graph = db.capture(lambda x: function(x, True), db.full(1, 1))
        print(graph(db.full(1, 5)).item() == -9 or not is_real)
    """
    assert script_output(code).split() == ["True", "True"]


def test_an_upload_raises(device):
    if device == "cpu":
        assert db.capture(lambda x: x + np.ones(1, "float32"), [1.0])().tolist() == [2]
        return
    with pytest.raises(db.NotSupportedError, match="upload"):
        db.capture(lambda x: x + np.ones(1, "float32"), [1.0])


def test_it_keeps_what_it_uses_until_it_is_closed(device):
    gc.collect()
    before = db.memory_info().used
    weights = [db.full(4096, 2), torch.full((4096,), 3.0, device=device)]
    storage = weakref.ref(weights[1].untyped_storage())
    g = db.capture(lambda x: x * weights[0] * weights[1], db.full(4096, 1))
    weights.clear()
    db.release_memory()
    db.full(4096, 9)
    with g:
        result = g()
    assert set(result.tolist()) == {6}
    db.synchronize()
    assert (db.memory_info().used - before, storage()) == (result.nbytes, None)
    with pytest.raises(ValueError, match="closed"):
        g()


def test_another_thread_is_not_captured(device):
    results = []

    def elsewhere():
        results.append((db.full(2, 1, device=device) * 3).tolist())

    def fn(x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return -x

    assert (db.capture(fn, [1.0])().tolist(), results) == ([-1], [[3, 3]])


@pytest.mark.gpu
@pytest.mark.parametrize("capturing_threads", [1, 3])
def test_threads_capture_convolutions_while_others_launch_them(capturing_threads):
    """cuDNN's handles have an event and side streams, which must not tie the threads together."""
    rng, done = np.random.default_rng(0), threading.Event()
    x, w = (random_array(rng, shape) for shape in ((2, 64, 8, 8), (64, 32, 3, 3)))
    x, w = db.asarray(x, device="cuda"), db.asarray(w, device="cuda")
    expected = db.conv2d(x, w, groups=2).numpy()  # whose groups cuDNN spreads over side streams
    assert "direct" not in db.plan(db.conv2d, x, w, groups=2).engine

    def capture():
        for _ in range(100):
            graph = db.capture(lambda x: db.conv2d(x, w, groups=2), x)
        return graph()

    def launch(stream):
        while not done.is_set():
            result = db.conv2d(x, w, groups=2, stream=stream)
        return result

    with ThreadPoolExecutor(2 + capturing_threads) as pool:
        launching = [pool.submit(launch, stream) for stream in (None, db.Stream("cuda"))]
        capturing = [pool.submit(capture) for _ in range(capturing_threads)]
        wait(capturing)
        done.set()
    for future in (*capturing, *launching):
        np.testing.assert_array_equal(future.result().numpy(), expected)


def test_temporaries_share_memory_on_a_gpu(device):
    def chain(x):
        for _ in range(50):
            x = x + 1
        return x

    x, before = db.zeros(1 << 16), db.memory_info().used
    g = db.capture(chain, x)
    assert set(g().tolist()) == {50}
    assert device == "cpu" or db.memory_info().used - before <= 4 * x.nbytes


def test_replays_on_any_stream_are_ordered(device):
    slow, other, weight = db.Stream(), db.Stream(), db.zeros(4)
    g = db.capture(lambda x: x * weight, db.full(4, 2))
    g().clone()
    for step in (1, 2):
        if device != "cpu":
            hold_up(slow)
        weight.fill(step, stream=slow)
        seen = g(stream=other).clone(stream=db.Stream())
        weight.fill(9, stream=db.Stream())
        assert seen.tolist() == [2 * step] * 4
