"""Models that are loaded for a half type."""

import numpy as np
import pytest

import dnnbind as db
from tests.onnx.models import assert_like_peer, floats, parse, steps

TOLERANCES = {"float16": 4e-3, "bfloat16": 4e-2}
RNG = np.random.default_rng(0)
X, W = floats(RNG, 5, 64), floats(RNG, 64, 64)


def after_a_layer(nodes, shape="5, 64", **weights):
    text = f"(float[5, 64] x) => (float[{shape}] y) {{ h = MatMul(x, w) {nodes} }}"
    return parse(text, 13, **{k: np.float32(v) for k, v in ({"w": W} | weights).items()})


@pytest.mark.parametrize("dtype", list(TOLERANCES))
def test_layers_compute_in_the_half_type(dtype, device):
    proto = after_a_layer("r = Relu(h) y = MatMul(r, w)")
    model = assert_like_peer(proto, {"x": X}, dtype=dtype, tolerance=TOLERANCES[dtype])
    rows = [
        line for line in model.explain(X).splitlines() if "matmul" in line and line[0].isdigit()
    ]
    assert [f" {dtype} " in row for row in rows] == [True, True]


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("s = Mul(h, h) y = ReduceMean<axes = [1]>(s)", "5, 1"),
        ("s = Pow(h, two) m = ReduceMean(s) r = Sqrt(m) y = Div(h, r)", "5, 64"),
        ("a = Abs(h) y = ReduceSum(a)", "1, 1"),
        ("y = ReduceL2<axes = [1]>(h)", "5, 1"),
        ("y = Mul(h, large)", "5, 64"),
        ("z = Sub(h, h) e = Add(z, tiny) r = Div(tiny, e) y = Mul(h, r)", "5, 64"),
        ("z = Sub(x, x) m = Add(z, lowest) s = Add(h, m) y = Softmax(s)", "5, 64"),
        ("s = Mul(h, h) t = Add(s, s) y = MatMul(t, w)", "5, 64"),
        ("m = Mul(x, large) y = Concat<axis = 0>(h, m)", "10, 64"),
        ("t = Tanh(h) m = Mul(t, twenty) e = Exp(m) y = Mul(h, e)", "5, 64"),
        ("t = Tanh(h) m = Mul(t, twenty) p = Softmax(m) y = Log(p)", "5, 64"),
        ("hide = Less(h, large) s = Where(hide, lowest, h) y = Softmax(s)", "5, 64"),
    ],
)
def test_what_float16_cannot_hold_is_float32(nodes, shape, device):
    numbers = {
        "two": 2,
        "twenty": 20,
        "large": 1e6,
        "tiny": 1e-12,
        "lowest": np.finfo("float32").min,
    }
    # These products are exact in float16, and their squares overflow.
    proto = after_a_layer(nodes, shape, w=512 * np.eye(64), **numbers)
    assert_like_peer(proto, {"x": X.round()}, dtype="float16", tolerance=TOLERANCES["float16"])


def test_weights_beyond_float16_keep_their_layer_in_float32(device):
    assert_like_peer(after_a_layer("y = Relu(h)", w=W * 1e5), {"x": X}, dtype="float16")


def test_a_spelled_out_norm_is_still_one_step(device):
    nodes = """m = ReduceMean<axes = [-1]>(h)  d = Sub(h, m)  s = Pow(d, two)
        v = ReduceMean<axes = [-1]>(s)  e = Add(v, eps)  r = Sqrt(e)  n = Div(d, r)
        g = Mul(n, gamma)  y = MatMul(g, w)"""
    proto = after_a_layer(nodes, two=2, eps=1e-12, gamma=W[0])
    model = assert_like_peer(proto, {"x": X}, dtype="float16", tolerance=TOLERANCES["float16"])
    assert steps(model, x=X) == ["copy", "matmul", "layer_norm + multiply", "matmul", "copy"]


def test_the_angles_of_a_position_encoding_stay_exact(device):
    text = """(int64[N, 1] at) => (float[N, 8] y) {
        real = Cast<to = 1>(at)  angles = MatMul(real, rates)  y = Sin(angles)
    }"""
    proto = parse(text, rates=np.float32([0.7 ** np.arange(8)]))
    assert_like_peer(proto, {"at": np.int64([[3], [5001]])}, dtype="float16", tolerance=1e-3)


def test_a_float16_file_runs_as_declared_or_in_another_type(device):
    text = "(float16[5, 64] x) => (float16[5, 64] y) { h = MatMul(x, w)  y = Add(h, x) }"
    proto, feed = parse(text, w=W.astype("float16")), {"x": X.astype("float16")}
    for dtype, tolerance in ((None, 4e-3), ("float32", 1e-3), ("bfloat16", 4e-2)):
        assert_like_peer(proto, feed, dtype=dtype, tolerance=tolerance)


def test_rounding_changes_no_shape(device):
    text = """(float[2, 2] x) => (float[N] y) {
        h = MatMul(x, w)  top = ReduceMax<keepdims = 0>(h)  end = Ceil(top)
        y = Range(one, end, one)
    }"""
    proto = parse(text, w=np.eye(2, dtype="float32"), one=np.float32(1))
    assert_like_peer(proto, {"x": np.full((2, 2), 5.0001, "float32")}, dtype="float16")


def test_a_cast_that_changes_the_type_is_kept(device):
    text = """(float16[5, 64] x) => (float[5, 64] y) {
        h = MatMul(x, w)  wide = Cast<to = 1>(h)  size = Abs(wide)  y = Mul(wide, size)
    }"""
    proto, feed = parse(text, w=np.float16(512 * np.eye(64))), {"x": np.float16(X.round())}
    assert_like_peer(proto, feed, dtype="float16")


@pytest.mark.parametrize("dtype", ["int8", "float64", "half precision"])
def test_another_dtype_is_an_error(dtype):
    with pytest.raises(ValueError, match="dtype must be 'float16'"):
        db.onnx.load(after_a_layer("y = Relu(h)"), dtype=dtype)
