"""`compile(fold=True)`: weights are folded and repacked, and yet may change."""

import itertools
import pickle

import numpy as np
import pytest

import dnnbind as db
from tests.compiler.checks import assert_alike, maker, steps_of

pytestmark = pytest.mark.usefixtures("device")


def check_changes(fn, weights, x):
    """Compare calls with the eager function, while all weights change between them."""
    fast = db.compile(fn, fold=True)
    for step in range(4):
        assert_alike(fast(x), fn(x))
        for each in weights:
            each[...] = each * (1.125 if step % 2 else 0.875)
    return fast


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_many_layers_take_a_few_launches_more(dtype):
    """There are more of them than one launch's parameter holds, each with its own eps."""
    make, widths = maker(dtype), [3, *[8, 16, 24] * 15]
    layers = [
        (make(k, c, 3, 3, spread=(9 * c) ** -0.5), make(k), db.abs(make(k)) + 0.5)
        for c, k in itertools.pairwise(widths)
    ]

    def model(x):
        for i, (w, mean, var) in enumerate(layers):
            y = db.batch_norm(db.conv2d(x, w, padding=1), mean=mean, var=var, eps=0.02 * i)
            x = db.activation(y, "tanh")
        return x

    weights, x = [each for layer in layers for each in layer], make(2, 3, 6, 6)
    fast = check_changes(model, weights, x)
    assert "90 x update of weights" in fast.explain(x)
    assert fast.launches(x) <= db.compile(model, freeze=True).launches(x) + 12


def test_siblings_are_joined_after_their_casts():
    make = maker()
    weights = [make(16, 8) for _ in range(3)]

    def model(x):
        q, k, v = (db.linear(x, w.to(dtype="float16")) for w in weights)
        return q * k * v

    x = make(5, 8).to(dtype="float16")
    check_changes(model, weights, x)
    assert "3 x linear" in steps_of(model, x, freeze=False, fold=True)


def test_no_pass_relies_on_a_weights_values():
    """Frozen, the gain would become a number, and the indices would be checked once."""
    gain, table, rows = db.full(1, 2.0), maker()(4, 3), db.asarray([0, 2])
    fast = check_changes(lambda x: x * (gain + 1) + db.take(table, rows), [gain], table[0])
    rows[1] = 4
    with pytest.raises(IndexError):
        fast(table[0])


def test_large_weights_are_not_copied_for_a_small_gain():
    make = maker()
    w, scale = make(2048, 1024), make(2048)
    fast, x = db.compile(lambda x: db.linear(x, w) * scale, fold=True), make(1, 1024)
    assert "at each call would take longer" in fast.explain(x)
    assert fast.memory_bytes(x) < w.nbytes


def test_weights_that_a_call_writes_are_read_in_order():
    w = db.asarray([1.0, 2.0])

    @db.compile(fold=True)
    def step(x):
        x += 1
        return x * (w + 1)

    assert step(db.zeros(2)).tolist() == [2.0, 3.0]
    assert step(w).tolist() == [6.0, 12.0]


def test_a_copy_keeps_the_setting():
    restored = pickle.loads(pickle.dumps(db.compile(np.negative, fold=True)))
    assert restored._settings.fold


def test_a_weight_at_anothers_old_address_is_read_anew():
    """A framework reuses the memory of a weight that has been replaced."""
    make = maker("float32")
    w, mean, var = make(8, 3, 1, 1), db.full(8, -1.0), db.full(8, 2.0)
    state = {"mean": mean, "var": var}

    def layer(x):
        return db.batch_norm(db.conv2d(x, w), **state)

    fast = db.compile(layer, fold=True)
    for size in 6, 7:
        x = make(2, 3, size, size)
        assert_alike(fast(x), layer(x))
        assert "conv2d + batch_norm" in fast.explain(x)
        state["mean"], state["var"] = state["var"].fill(-1), state["mean"].fill(2)
