"""What each pass makes of a function, and what it leaves alone."""

import math
import re

import numpy as np
import pytest

import dnnbind as db
from tests.compiler.checks import assert_alike, maker, steps_of

pytestmark = pytest.mark.usefixtures("device")


def relu(x):
    return db.activation(x, "relu")


def tanh(x):
    return db.activation(x, "tanh")


def batch_norm_of(make, channels):
    vectors = {name: make(channels) for name in ("mean", "scale", "bias")}
    var = abs(make(channels)) + 0.5
    return lambda x: db.batch_norm(x, var=var, **vectors)


def test_dead_repeated_and_constant_work_goes():
    make = maker()
    w = make(4, 4)

    def fn(x):
        db.softmax(x)
        return db.cumsum(x, 1) * db.cumsum(x, 1) + db.softmax(w @ w)

    assert steps_of(fn, make(4, 4)) == ["cumsum", "multiply + add"]


def test_a_chain_of_elementwise_work_keeps_its_roundings():
    def fn(x):
        return db.floor(
            (x * 3.1 + 0.2).to(dtype="bfloat16").to(dtype="float32") * 100
        ), x * 9e4 / 9e4

    x = maker("float16")(1000)
    assert len(steps_of(fn, x)) == 2
    for result, expected in zip(db.compile(fn)(x), fn(x), strict=True):
        np.testing.assert_array_equal(result.numpy(), expected.numpy())


def test_elementwise_work_is_fused_through_views():
    def fn(x):
        return tanh((x + 1).permute(1, 0, 2)[::-1, 1:].reshape(3, -1)) * 2

    assert len(steps_of(fn, maker()(4, 3, 5))) <= 2


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_residual_block_takes_one_step_for_each_layer(dtype, layout):
    make = maker(dtype)
    w1, w2, norm = (
        make(8, 8, 3, 3, spread=0.1),
        make(8, 8, 3, 3, spread=0.1),
        batch_norm_of(make, 8),
    )

    def block(x):
        y = relu(norm(db.conv2d(x, w1, padding=1)))
        y = norm(db.conv2d(y, w2, padding=1))
        y += x
        return relu(y)

    steps = steps_of(block, make(2, 8, 6, 6, layout=layout))
    layers = [step for step in steps if step not in ("to NHWC", "copy")]
    assert layers == ["conv2d + batch_norm + relu", "conv2d + batch_norm + add + relu"]
    assert len(steps) == (4 if (dtype, layout) == ("float16", "NCHW") else 2)


def test_scales_fold_into_each_kind_of_layer():
    make = maker()
    w, grouped, matrix, gamma = make(4, 6, 2, 2), make(6, 1, 3, 3), make(5, 6), make(5)
    norm = batch_norm_of(make, 6)

    def fn(x):
        x = norm(db.conv2d(norm(db.conv_transpose(x, w, stride=2)), grouped, groups=6))
        return (1 - db.linear(x.nhwc(), matrix) * gamma) / 3

    assert steps_of(fn, make(2, 4, 3, 3)) == [
        "conv_transpose + batch_norm",
        "conv2d + batch_norm",
        "linear + multiply + subtract + divide",
    ]


@pytest.mark.parametrize(
    ("dtype", "weight", "value", "after"),
    [
        ("float16", 100, 1e-3, lambda y: y * 1000),
        ("float16", 1, 1e-3, lambda y: y * 300 * 300),
        ("float16", 1e-3, 3e4, lambda y: y / 255 / 255),
        ("float16", 1, 50.125, lambda y: (y - 400) * 300),
        ("float32", 1, 1e-30, lambda y: y * 1e30 * 1e30),
    ],
)
def test_a_scale_that_the_weights_cannot_hold_is_not_folded(dtype, weight, value, after):
    w, x = db.full((8, 8), weight, dtype=dtype), db.full((4, 8), value, dtype=dtype)
    fast = db.compile(lambda x: after(db.linear(x, w)), freeze=True)
    assert_alike(fast(x), after(db.linear(x, w)))
    assert f"would leave the range of {dtype}" in fast.explain(x)


def test_updates_in_place_are_one_step():
    def update(x, step):
        x *= 2
        x += step
        x[...] = db.sqrt(x)

    fast, x, step = db.compile(update), db.full(4, 4), db.full(4, 1)
    fast(x, step)
    assert (x.tolist(), fast.launches(x, step)) == ([3] * 4, 1)


@pytest.mark.parametrize("value", [0, 1])
def test_a_border_of_zeros_becomes_padding(value):
    make = maker()
    w = make(4, 4, 3, 3)

    def fn(x):
        return db.conv2d(
            db.pad(x, ((0, 0), (0, 0), (0, 1), (2, 1)), value=value), w, stride=2, padding=1
        )

    assert steps_of(fn, make(2, 4, 6, 6)) == (["pad", "conv2d"] if value else ["pad + conv2d"])


@pytest.mark.parametrize(("axis", "steps"), [(1, 1), (0, 4)])
def test_a_spelled_out_softmax_is_one_step(axis, steps):
    def fn(x):
        powers = db.exp(x - db.max(x, 1, keepdims=True))
        return powers / db.sum(powers, axis, keepdims=True)

    assert len(steps_of(fn, maker()(6, 6))) == steps


def test_a_spelled_out_log_softmax_is_one_step():
    def fn(x):
        shifted = x - db.maximum(-math.inf, db.max(x, 1, keepdims=True))
        return shifted - db.log(db.sum(db.exp(shifted), 1, keepdims=True))

    assert steps_of(fn, maker()(6, 6)) == ["softmax"]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("gain", [1, 2])
def test_an_instance_norm_between_reshapes_is_a_group_norm(gain, layout):
    make = maker("float16")
    w, scale, own = make(8, 8, 3, 3, spread=0.1), make(8, 1, 1), db.full(2, gain, dtype="float16")

    def fn(x):
        y = db.conv2d(x, w, padding=1)
        y = db.group_norm(y.reshape(3, 2, -1), 2, scale=own).reshape(y.shape)
        return db.conv2d(tanh(y * scale), w)

    steps = steps_of(fn, make(3, 8, 6, 5, layout=layout))
    assert (steps[-4:-1] == ["conv2d", "group_norm + multiply + tanh", "conv2d"]) == (gain == 1)


def test_patches_of_an_nchw_image_are_written_as_tokens():
    make = maker("float16")
    w, first = make(16, 3, 8, 8), make(1, 1, 16)

    def fn(x):
        tokens = db.conv2d(x, w, stride=8).reshape(1, 16, -1).permute(0, 2, 1)
        return db.layer_norm(db.concat([first, tokens], 1))

    fast, x = db.compile(fn, freeze=True), make(1, 3, 16, 24)
    assert_alike(fast(x), fn(x))
    assert re.search(r"concat +float16 \(1, 1, 16\)", fast.explain(x))  # only `first` is copied


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("keys", "block"),
    [
        ([np.s_[:, 0]], (3, 1, 16)),
        ([np.s_[1:, -1, :4]], (2, 1, 16)),
        ([np.s_[:, 5:2:-2], np.s_[2, 6]], (3, 4, 16)),
        ([np.s_[:, 0], np.s_[:, 9]], (3, 10, 16)),
        ([np.s_[..., 0]], (3, 10, 16)),
    ],
)
def test_rows_that_nothing_reads_are_not_computed(keys, block, dtype):
    make = maker(dtype)
    up, down, scale, shift = make(32, 16), make(16, 32, spread=0.2), make(16), make(10, 1)

    def fn(x):
        x = db.cumsum(x, 1) + shift
        y = db.layer_norm(x + db.linear(relu(db.linear(x, up)), down), scale=scale)
        return [db.softmax(y[key]) for key in keys]

    fast, x = db.compile(fn, freeze=True), make(3, 10, 16, spread=0.1)
    assert_alike(fast(x), fn(x))
    assert re.search(rf"linear \+ add +{dtype} {re.escape(str(block))}", fast.explain(x))


def test_equal_casts_are_one_and_join_a_change_of_layout():
    w = maker("float16")(8, 4, 1, 3)

    def fn(x):
        return [db.conv2d(x.to(dtype="float16"), w, stride=n) for n in (2, 3)]

    steps = steps_of(fn, maker()(2, 4, 128, 160))
    assert steps[:3] == ["copy", "conv2d", "conv2d"]


def test_explain_says_why_a_fusion_was_refused():
    make = maker()
    w, norm, x = make(4, 4, 3, 3), batch_norm_of(make, 4), make(1, 4, 5, 5)
    assert "freeze=True would fold" in db.compile(lambda x: norm(db.conv2d(x, w))).explain(x)
    shared = db.compile(lambda x: (y := db.conv2d(x, w), relu(y))).explain(x)
    assert "2 operations read the result between them" in shared
    assert "test_passes.py:" in shared


SPELLINGS = [
    ("relu", lambda x: db.maximum(0, x)),
    ("relu6", lambda x: db.clip(x, 0, 6)),
    ("leaky_relu", lambda x: db.where(x > 0, x, 0.2 * x)),
    ("sigmoid", lambda x: 1 / (1 + db.exp(-x))),
    ("silu", lambda x: db.activation(x, "sigmoid") * x),
    ("silu", lambda x: x / (db.exp(-x) + 1)),
    ("hardsigmoid", lambda x: db.clip(x * (1 / 6) + 0.5, 0, 1)),
    ("hardswish", lambda x: x * db.activation(x + 3, "relu6") / 6),
    ("hardswish", lambda x: x * db.activation(x, "hardsigmoid")),
    ("gelu", lambda x: x * 0.5 * (1 + db.erf(x / math.sqrt(2)))),
    ("gelu", lambda x: (db.erf(x * np.array(0.5**0.5, x.dtype)) + 1) * x * [0.5]),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)))),
    ("mish", lambda x: x * tanh(db.activation(x, "softplus"))),
]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("name", "spelling"), SPELLINGS)
def test_a_spelled_out_activation_joins_the_layer(name, spelling, dtype):
    make = maker(dtype)
    w, bias = make(8, 8), make(8)
    assert steps_of(lambda x: spelling(x @ w + bias), make(5, 8)) == [f"matmul + add + {name}"]


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x: x * 0.5 * (1 + db.erf(x / 1.41)),
        lambda x: x * db.activation(1.702 * x, "sigmoid"),
        lambda x: x * db.activation(x[::-1], "sigmoid"),
        lambda x: db.clip(x, 0, 5.99),
        lambda x: db.maximum((x + 2.0**23) - 2.0**23, 0),
        lambda x: db.maximum(x.to(dtype="int8").to(dtype="float32"), 0),
    ],
)
def test_a_near_miss_is_not_taken_for_an_activation(near_miss):
    x = maker()(64, spread=4)
    np.testing.assert_allclose(db.compile(near_miss)(x).numpy(), near_miss(x).numpy(), 1e-5, 1e-6)


def _mean(x):
    return db.mean(x, -1, keepdims=True)


NORMS = [
    ("layer_norm", lambda x: (d := x - _mean(x)) / db.sqrt(_mean(d**2) + 1e-2)),
    ("layer_norm", lambda x: (x - _mean(x)) * db.rsqrt(db.var(x, -1)[..., None] + 1e-2)),
    ("layer_norm", lambda x: (x - _mean(x)) * (_mean(x * x) - _mean(x) ** 2) ** -0.5),
    (
        "layer_norm",
        lambda x: (x - _mean(x)) / db.sqrt(db.maximum(_mean(x * x) - _mean(x) ** 2, 0) + 1e-2),
    ),
    ("rms_norm", lambda x: x * db.rsqrt(db.sum(x * x, -1, keepdims=True) / 8 + 1e-2)),
    ("rms_norm", lambda x: ((y := x.to(dtype="float64")) / db.sqrt(_mean(y**2))).to(dtype=x.dtype)),
]


@pytest.mark.parametrize(("name", "spelling"), NORMS)
def test_a_spelled_out_norm_is_one_step(name, spelling):
    make = maker()
    scale, bias = make(8), make(8)
    steps = steps_of(lambda x: spelling(x) * scale + bias, make(3, 8, 8))
    assert steps == [f"{name} + multiply + add"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * db.rsqrt(db.mean(x * x, -1) + 1e-2),
        lambda x: (d := x - _mean(x)) * db.rsqrt(db.mean(d * d, 0, keepdims=True) + 1e-2),
    ],
)
def test_a_mean_of_other_slices_is_no_norm(fn):
    assert "mean" in steps_of(fn, maker()(8, 8))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("masking", ["none", "add", "keep", "hide"])
def test_spelled_out_attention_is_one_step(dtype, masking):
    make, keep = maker(dtype), db.asarray(np.tri(16, dtype=bool))
    mask, hide = make(2, 1, 1, 16), ~keep

    def fn(q, k, v):
        scores = ((q * 0.5).reshape(6, 16, 8) @ k.reshape(6, 16, 8).permute(0, 2, 1)) / 2
        scores = scores.reshape(2, 3, 16, 16)
        masked = {
            "none": lambda: scores,
            "add": lambda: mask + scores,
            "keep": lambda: db.where(keep, scores, -math.inf),
            "hide": lambda: db.where(hide, -math.inf, scores),
        }[masking]()
        return db.softmax(masked.to(dtype="float32")).to(dtype=dtype) @ v

    assert steps_of(fn, *(make(2, 3, 16, 8) for _ in range(3))) == ["attention"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("fill", [-math.inf, -1e30, float(np.finfo("float32").min)])
@pytest.mark.parametrize("hides", [False, True])
def test_guarded_attention_keeps_its_fully_masked_rows(dtype, fill, hides):
    make, keep = maker(dtype), db.asarray(np.tri(16, k=-2, dtype=bool) != hides)

    def fn(q, k, v):
        scores = (q @ k.permute(0, 1, 3, 2)).to(dtype="float32")
        p = db.softmax(db.where(keep, fill, scores) if hides else db.where(keep, scores, fill))
        return db.where(db.isnan(p), 0.0, p).to(dtype=dtype) @ v

    assert steps_of(fn, *(make(2, 3, 16, 8) for _ in range(3))) == ["attention"]


@pytest.mark.parametrize(("fill", "guard"), [(-3.0, 0.0), (-math.inf, 0.25)])
def test_other_fills_are_no_attention(fill, guard):
    keep = db.asarray(np.tri(8, k=-2, dtype=bool))

    def fn(x):
        p = db.softmax(db.where(keep, x @ x.T, fill))
        return db.where(db.isnan(p), guard, p) @ x

    assert "softmax" in steps_of(fn, maker()(8, 8))


def test_attention_whose_weights_are_returned_stays():
    def fn(x):
        weights = db.softmax(x @ x.T)
        return weights @ x, weights

    assert "softmax" in steps_of(fn, maker()(4, 8))


def test_sibling_layers_are_one_product():
    make = maker("float16")
    layers = [(make(n, 16), make(n)) for n in (8, 16, 8)]

    def fn(x):
        a, b, c = (db.linear(x, w, bias=bias) for w, bias in layers)
        return a * c + b[..., ::2]

    assert steps_of(fn, make(2, 5, 16)) == ["3 x linear", "multiply + add"]


def test_a_gate_joins_the_layer_after_it():
    make = maker("float16")
    w = make(24, 16, 1, 1)
    steps = steps_of(
        lambda x, gate: db.conv2d(x * gate, w), make(3, 16, 5, 5, layout="NHWC"), make(3, 16, 1, 1)
    )
    assert steps == ["multiply + conv2d"]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_large_patches_become_a_product(layout):
    make = maker()
    w, bias = make(16, 3, 8, 8), make(16)
    x = make(2, 3, 17, 26, layout=layout)
    assert steps_of(lambda x: db.conv2d(x, w, stride=8, bias=bias), x)[0] == "gather patches"


@pytest.mark.parametrize("keeps_sum", [False, True])
def test_a_residual_joins_the_norm_after_it(keeps_sum):
    def fn(x, y):
        total = x + y
        return db.layer_norm(total), total if keeps_sum else None

    make = maker("float16")
    assert steps_of(fn, make(6, 32), make(6, 32)) == ["add + layer_norm"]


def test_producers_write_into_a_concatenation():
    make = maker()
    w = make(4, 4, 3, 3)

    def fn(x):
        inner = db.concat([db.conv2d(x, w, padding=1), db.max_pool(x, 1)], 1)
        return db.concat([inner, db.exp(x)], 1)

    assert steps_of(fn, make(2, 4, 5, 5, layout="NHWC")) == ["conv2d", "max_pool", "exp"]


def test_no_read_moves_past_a_write():
    def fn(x):
        y = db.exp(x)
        x[0] = 0
        return y + x

    values = np.arange(4, dtype="float32")
    result = db.compile(fn)(db.asarray(values, copy=True))
    np.testing.assert_allclose(result.numpy(), np.exp(values) + values, 1e-6)


def test_temporaries_share_the_arena():
    def fn(x):
        for _ in range(20):
            x = db.softmax(x)
        return x

    x = db.zeros((64, 64))
    assert db.compile(fn).memory_bytes(x) == 2 * x.nbytes
    assert db.compile(db.exp).memory_bytes(x) == 0
