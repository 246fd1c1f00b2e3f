"""What a compiled function takes, returns and writes."""

import collections
import copy
import dataclasses
import gc
import io
import sys
import weakref

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind._compiler import progress
from tests.compiler.checks import assert_alike, maker
from tests.helpers.support import every_operation

pytestmark = pytest.mark.usefixtures("device")

Pair = collections.namedtuple("Pair", "first second")


def counting(fn, **settings):
    """Return `fn` compiled, and a list with an entry for each time that it was traced."""
    traces = []
    return db.compile(
        lambda *args, **kw: (traces.append(1), fn(*args, **kw))[1], **settings
    ), traces


def test_every_operation_is_traced():
    x, picks = abs(maker()(12, 4)), db.asarray([1, 0])
    fast, expected = db.compile(every_operation), every_operation(x, picks)
    for _ in range(3):
        assert_alike(fast(x, picks), expected)


def test_arrays_come_and_go_in_containers():
    def fn(pair, *, named):
        total = pair.first + pair.second[0] * named["factor"]
        return {"sum": [total, None], "pair": Pair(total - named["x"], "text"), "rank": total.ndim}

    make = maker()
    arguments = {"named": {"x": make(3), "factor": 2}}
    pair = Pair(make(2, 3), [make(3)])
    assert_alike(db.compile(fn)(pair, **arguments), fn(pair, **arguments))


def test_it_is_traced_once_for_each_set_of_specs_and_arguments():
    (fast, traces), make = counting(lambda x, factor: x * factor), maker()
    for x in (make(4), make(4), make(5), make(8)[::2], make(4).to(dtype="float16")):
        assert fast(x, 2).tolist() == (x * 2).tolist()
    assert len(traces) == 4
    x = make(4)
    for factor in (2, 2.0, 0.0, -0.0, float("nan"), float("nan"), np.float32(2)):
        assert fast(x, factor).numpy().tobytes() == (x * factor).numpy().tobytes()
    assert len(traces) == 9
    with db.options(tf32=True):
        fast(x, 2)
    assert len(traces) == 10


def test_results_are_new_and_apart():
    state = db.zeros(3)
    fast = db.compile(lambda x: (x, x[1:], state, (y := x + 1), y, x + 1))
    x = db.asarray([1.0, 2.0, 3.0])
    calls = [fast(x) for _ in range(4)]
    for result in calls[0]:
        result.fill(9)
        assert [each.tolist() for each in (x, state, *calls[1])] == [
            *([1, 2, 3], [0, 0, 0], [1, 2, 3], [2, 3], [0, 0, 0]),
            *[[2, 3, 4]] * 3,
        ]
    calls[2][3].fill(7)
    assert calls[2][4].tolist() == calls[2][5].tolist() == [2, 3, 4]


def test_results_lie_as_the_eager_ones_do():
    make = maker("float16")
    w = make(8, 8, 3, 3, spread=0.1)

    def fn(x):
        return db.conv2d(db.conv2d(x, w, padding=1), w, padding=1)

    for layout in ("NCHW", "NHWC"):
        assert db.compile(fn, freeze=True)(make(2, 8, 6, 6, layout=layout)).layout == layout


@pytest.mark.parametrize("kind", [db.asarray, np.array, torch.tensor])
def test_writes_reach_arguments_and_state(kind):
    total, x = kind(np.zeros(4, "float32")), kind(np.arange(4, dtype="float32"))

    @db.compile(freeze=True)
    def step(x):
        db.add(total, x, out=total)
        x[::2] = x[1::2] + 1

    for _ in range(4):
        assert step(x) is None
    assert (total.tolist(), x.tolist()) == ([6, 4, 14, 12], [2, 1, 4, 3])


def test_arguments_may_overlap_in_some_calls():
    def fn(a, b):
        doubled = b * 2
        a += b
        return doubled + b

    fast = db.compile(fn)
    parts = [slice(0, 4), slice(8, 12), slice(0, 4), slice(4, 8), slice(2, 6), slice(8, 12)]
    for part in parts:
        mine, theirs = (db.asarray(np.arange(12.0), copy=True) for _ in range(2))
        assert fast(mine[:4], mine[part]).tolist() == fn(theirs[:4], theirs[part]).tolist()
        assert mine.tolist() == theirs.tolist()


def test_a_copy_onto_itself_is_a_copy_in_the_next_call():
    state = db.zeros(2)
    fast = db.compile(lambda x: state.fill(x) + 1, freeze=True)
    assert fast(state).tolist() == [1, 1]
    assert fast(db.full(2, 5)).tolist() == fast(state).tolist() == [6, 6]


def test_a_read_only_argument_is_not_written():
    fast, x = db.compile(lambda x: x.fill(1)), np.zeros(3)
    fast(x.copy())
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fast(x)
    assert not x.any()


@pytest.mark.parametrize("kind", [db.asarray, np.array])
@pytest.mark.parametrize("size", [1, 3])
def test_weights_are_read_at_each_call_unless_frozen(kind, size):
    w = kind(np.full(size, 2, "float32"))

    def fn(x):
        y = db.empty(size)
        y[...] = w
        return x[:size] * w + y

    live, frozen = db.compile(fn), db.compile(fn, freeze=True)
    for _ in range(3):
        assert live(db.full(3, 1)).tolist() == frozen(db.full(3, 1)).tolist() == [4] * size
    w[...] = 5
    for length in (3, 4):
        assert live(db.full(length, 1)).tolist() == [10] * size
        assert frozen(db.full(length, 1)).tolist() == [4] * size


def test_state_that_only_some_arguments_write_is_not_frozen():
    mean = db.zeros(2)

    @db.compile(freeze=True)
    def layer(x, training):
        if training:
            mean[...] = x
        return x - mean

    x = db.asarray([1.0, 2.0])
    assert layer(x, False).tolist() == [1, 2]
    layer(x * 3, True)
    assert layer(x, False).tolist() == [-2, -4]
    layer(x, True)
    assert layer(x, False).tolist() == [0, 0]


@pytest.mark.parametrize("freeze", [False, True])
def test_arrays_that_the_function_makes_start_afresh(freeze):
    def fn(x):
        total = np.ones(3, "float32")
        db.add(total, x, out=total)
        steps = db.asarray([1.0, 2.0, 3.0])
        steps += np.arange(3, dtype="float32")
        return total, steps

    fast = db.compile(fn, freeze=freeze)
    for _ in range(3):
        assert [each.tolist() for each in fast(db.full(3, 2))] == [[3, 3, 3], [1, 3, 5]]


def test_host_arrays_follow_the_weights():
    w = db.asarray([1.0, 2.0], device="cpu")
    result = db.compile(lambda x: x * w)(np.float32([3, 4]))
    assert (result.device, result.tolist()) == (w.device, [3, 8])


def test_plans_methods_images_and_other_compiled_functions_are_traced():
    double = db.compile(lambda x: db.multiply(x, 2))
    add = db.plan(db.add, *[db.TensorSpec((2, 2, 1), "float32")] * 2)

    class Model:
        @db.compile
        def forward(self, image):
            return db.image.Mat.wrap(add(double(image), image))

    image, model = db.image.Mat.wrap(db.full((2, 2, 1), 1)), Model()
    assert model.forward(image).at(1, 1) == 3
    assert model.forward.launches(image) == 1


@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_function_can_be_captured(warm):
    w = db.asarray([[1.0, 2.0], [3.0, 4.0]])
    fast, x = db.compile(lambda x: db.softmax(x @ (w * 2)) @ w, freeze=True), db.zeros((1, 2))
    for _ in range(3 * warm):
        fast(x)
    graph, x = db.capture(fast, x), db.asarray([[0.5, -0.25]])
    assert_alike(graph(x), fast.__wrapped__(x))


def test_an_index_out_of_range_is_an_error_at_any_call():
    table, total = db.asarray([10.0, 20.0]), db.zeros(2)
    fast = db.compile(lambda picks: db.add(total, db.take(table, picks), out=total))
    for count in range(1, 4):
        assert fast(db.asarray([1, -2])).tolist() == [20 * count, 10 * count]
    with pytest.raises(IndexError, match="index 2 is out of range"):
        fast(db.asarray([1, 2]))
    assert total.tolist() == [60, 30]
    with pytest.raises(IndexError, match="index 5 is out of range"):
        db.compile(lambda x: db.take(x, [5]))(table)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.numpy(),
        lambda x: x if db.sum(x) > 0 else -x,
        lambda x: np.asarray(x),  # noqa: PLW0108
        lambda x: x.ptr,
        lambda x: db.nonzero(x),  # noqa: PLW0108
        lambda x: db.synchronize(),
        lambda x: torch.from_dlpack(x),  # noqa: PLW0108
        lambda x: db.capture(db.exp, x),
    ],
)
def test_what_cannot_be_traced_names_its_line(misuse):
    line = misuse.__code__.co_firstlineno
    with pytest.raises(db.NotSupportedError, match=r"(?s)cannot be compiled.*\.py:\d+") as caught:
        db.compile(misuse)(db.zeros(3))
    assert f"test_calls.py:{line} " in str(caught.value)


def test_state_that_is_rebound_is_refused():
    state = {"h": db.zeros(2)}

    def step(x):
        state["h"] = state["h"] + x
        return state["h"]

    with pytest.raises(db.NotSupportedError, match=r"(?s)keep state in place.*\+ x"):
        db.compile(step)(db.zeros(2))


def test_a_tensor_that_leaves_the_trace_has_no_values():
    kept = []
    fast = db.compile(lambda x: (kept.append(x + 1), x * 2)[1])
    assert fast(db.full(2, 1)).tolist() == [2, 2]
    for use in (lambda t: t.numpy(), lambda t: t + 1, lambda t: t.ptr, db.compile(db.exp)):
        with pytest.raises(db.NotSupportedError, match="no values outside that trace"):
            use(kept[0])


@pytest.mark.parametrize("rows", [1, 1 << 18])
def test_numpy_must_not_change_an_array_that_was_used(rows):
    def fn(x):
        offset = np.zeros((rows, 2), "float32")
        y = x + offset
        offset += 1
        return y + offset

    with pytest.raises(db.NotSupportedError, match="changes a host array"):
        db.compile(fn)(db.zeros(2))


def test_bad_arguments_are_named():
    @dataclasses.dataclass
    class Box:
        content: object

    x = db.zeros(2)
    with pytest.raises(TypeError, match="takes a function first"):
        db.compile(3)
    with pytest.raises(TypeError, match="freeze"):
        db.compile(db.exp, freeze="yes")
    with pytest.raises(TypeError, match="not a Box"):
        db.compile(lambda box: box.content)(Box(x))
    with pytest.raises(db.NotSupportedError, match="returns a Box"):
        db.compile(lambda x: Box(x + 1))(x)
    with pytest.raises(ValueError, match="do not broadcast"):
        db.compile(db.add)(x, db.zeros(3))


def test_each_object_has_its_own_programs_for_a_method():
    @dataclasses.dataclass
    class Model:
        w: object

        @db.compile(freeze=True)
        def forward(self, x):
            return x * self.w

    model, x = Model(db.full(2, 2)), db.full(2, 3)
    assert model.forward(x).tolist() == [6, 6]
    for other in (copy.copy(model), copy.deepcopy(model)):
        other.w = db.full(2, 5)
        assert (other.forward(x).tolist(), model.forward(x).tolist()) == ([15, 15], [6, 6])
    reference = weakref.ref(model)
    del model, other
    gc.collect()
    assert reference() is None


def test_an_inner_compiled_function_returns_new_tensors_too():
    state = db.zeros(2)
    tick = db.compile(lambda step: db.add(state, step.T, out=state))
    outer = db.compile(lambda: tick(np.ones(2, "float32")) - tick(db.full(2, 3)))
    assert outer().tolist() == [-3, -3]


def test_a_framework_array_that_the_function_makes_must_not_be_written():
    def fn(x):
        total = torch.zeros(2)
        return db.add(total, x, out=total)

    with pytest.raises(db.NotSupportedError, match="makes with another library"):
        db.compile(fn)(db.zeros(2))


def test_state_that_was_frozen_thaws_once_even_if_that_call_fails():
    first, second = db.zeros(2), db.zeros(2)

    def fn(x, written):
        if written is not None:
            db.take(x, [written])
            (first, second)[written % 2][...] += 1
        return x + first + second

    (fast, traces), x = counting(fn, freeze=True), db.zeros(2)
    fast(x, None)
    with pytest.raises(IndexError):
        fast(x, 2)
    for count in range(1, 20, 2):
        for written, expected in ((0, count), (None, count), (1, count + 1), (None, count + 1)):
            assert fast(x, written).tolist() == [expected] * 2
    assert len(traces) < 10


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_slow_first_call_shows_progress_on_a_terminal(monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    db.compile(db.softmax)(db.zeros(3, device="cpu"))
    assert not screen.getvalue()
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    db.compile(db.softmax)(db.zeros(3))
    shown = "\r\x1b[Kdnnbind: compiling softmax, 1 of 1 steps\r\x1b[K"
    assert screen.getvalue() == shown * is_terminal
