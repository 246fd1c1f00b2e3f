"""The values of convolutions, on every device."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnbind as db
from tests.helpers.random_calls import random_problem
from tests.helpers.support import (
    ACTIVATIONS,
    CONVOLUTIONS,
    FLOATS,
    VIEW_KINDS,
    assert_conv,
    awkward_view,
    random_array,
    reference_conv,
    row,
)

pytestmark = pytest.mark.usefixtures("device")


def convolve_views(seed, kinds):
    rng, x, w, keywords = random_problem(seed)

    def place(values):
        return awkward_view(rng, values, rng.choice(kinds))

    operands = {name: place(keywords[name]) for name in ("bias", "residual") if name in keywords}
    inputs = place(x), place(w)
    if rng.random() < 0.3:
        shape = reference_conv(x, w, **keywords)[0].shape
        operands["out"] = place(np.full(shape, np.nan, x.dtype))
    assert_conv(CONVOLUTIONS[x.ndim - 2](*inputs, **keywords | operands), x, w, **keywords)
    np.testing.assert_array_equal(inputs[0].numpy(), x)


@pytest.mark.parametrize("seed", range(200))
def test_random_problems_in_one_layout(seed):
    convolve_views(seed, [("NCHW", "NHWC")[seed % 2]])


@pytest.mark.parametrize("seed", range(200, 400))
def test_random_problems_on_views(seed):
    convolve_views(seed, VIEW_KINDS)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_a_wide_range(activation, dtype):
    x, w = row([-1000, -20, -7, -1, -0.25, 0, 0.5, 3, 6.5, 20, 1000], dtype), row([1], dtype)
    expected, _ = reference_conv(x, w, activation=activation)
    actual = db.conv2d(x, w, activation=activation).to(dtype="float64").numpy()
    eps = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1e-6, "float64": 1e-14}[dtype]
    np.testing.assert_allclose(actual, expected, rtol=eps, atol=eps / 100)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("groups", [1, 4, 64])
def test_a_network_layer(groups, dtype, layout):
    rng = np.random.default_rng(0)
    shapes = (3, 64, 28, 30), (64, 64 // groups, 3, 3), (64,), (3, 64, 28, 30)
    x, w, bias, residual = (random_array(rng, shape, dtype) for shape in shapes)
    keywords = {"padding": 1, "groups": groups, "bias": bias, "residual": residual}
    y = db.conv2d(db.asarray(x).to(layout=layout), w, activation="relu", **keywords)
    assert y.layout == layout
    assert_conv(y, x, w, activation="relu", **keywords)


def test_odd_strides_on_axes_of_size_one(device):
    base = db.asarray([1.0, 2.0, 3.0])
    x = db.Tensor.from_ptr(base.ptr, (1, 1, 1, 3), "float32", device=device, strides=(1, 1, 1, 1))
    assert db.conv2d(x, row([1, 10])).tolist() == [[[[21, 32]]]]


def test_negative_strides():
    for x in (row([1, 2, 3]), db.asarray(row([1, 2, 3]))):
        assert db.conv2d(x[..., ::-1], row([1, 10])).tolist() == [[[[23, 12]]]]


def test_zero_strides(device):
    base = db.asarray([1.0, 2.0, 3.0])
    x = db.Tensor.from_ptr(base.ptr, (2, 4, 1, 3), "float32", device=device, strides=(0, 0, 0, 1))
    assert db.conv2d(x, np.ones((1, 4, 1, 2), "float32")).tolist() == [[[[12, 20]]]] * 2


def test_misaligned_pointer_after_an_aligned_call():
    values, w = (
        db.asarray(np.arange(33, dtype="float16")),
        db.full((8, 8, 1, 1), 1, dtype="float16"),
    )
    aligned = [[[[112, 120], [128, 136]]] * 8]
    assert db.conv2d(values[:32].reshape(1, 8, 2, 2), w).tolist() == aligned
    assert db.conv2d(values[1:].reshape(1, 8, 2, 2), w).tolist() == [[[[120, 128], [136, 144]]] * 8]
    assert db.conv2d(values[:32].reshape(1, 8, 2, 2), w).tolist() == aligned


@pytest.mark.parametrize("dtype", FLOATS[::2])
def test_same_padding_puts_the_odd_element_last(dtype):
    x = row([1, 2, 3, 4], dtype)
    strided = db.conv2d(x, row([1, 10, 100], dtype), stride=(1, 2), padding="same")
    assert strided.tolist() == [[[[321, 43]]]]
    assert db.conv2d(x, row([1, 10], dtype), padding="same").tolist() == [[[[21, 32, 43, 4]]]]
    assert db.conv2d(x, row([1, 10], dtype), padding="valid").tolist() == [[[[21, 32, 43]]]]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("keywords", [{}, {"bias": [0.0] * 32}])
def test_float32_is_not_tf32(layout, keywords):
    x = db.empty((1, 32, 8, 8), layout=layout).fill([2048, 2049] * 4)
    w = db.empty((32, 32, 1, 2), layout=layout).fill([-1, 1])
    assert (db.conv2d(x, w, **keywords).numpy() == [32, -32, 32, -32, 32, -32, 32]).all()


def test_tf32_is_close():
    rng = np.random.default_rng(0)
    x, w = random_array(rng, (2, 32, 9, 9)), random_array(rng, (32, 32, 3, 3))
    expected, scale = reference_conv(x, w)
    with db.options(tf32=True):
        np.testing.assert_allclose(db.conv2d(x, w).numpy(), expected, rtol=0, atol=2e-3 * scale)


def test_halves_are_summed_in_float32():
    x, w = np.ones((1, 5000, 1, 1), "float16"), np.ones((1, 5000, 1, 1), "float16")
    assert db.conv2d(x, w).item() == 5000


def test_nan_reaches_only_the_outputs_that_read_it():
    x = np.ones((1, 64, 16, 16), "float32")
    x[0, 5, 8, 8] = np.nan
    spoilt = np.isnan(db.conv2d(x, np.ones((64, 64, 3, 3), "float32"), padding=1).numpy())
    assert spoilt[:, :, 7:10, 7:10].all()
    assert spoilt.sum() == 64 * 9


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("activation", "groups"), [(None, 1), ("relu", 1), ("silu", 1), (None, 8)])
@pytest.mark.parametrize("target", ["x", "residual"])
def test_out_may_be_an_operand(target, activation, groups, layout, dtype):
    rng = np.random.default_rng(0)
    shapes = (2, 8, 12, 12), (8, 8 // groups, 3, 3), (2, 8, 12, 12)
    x, w, residual = (random_array(rng, shape, dtype) for shape in shapes)
    placed = {"x": awkward_view(rng, x, layout), "residual": awkward_view(rng, residual, layout)}
    keywords = {"padding": 1, "groups": groups, "activation": activation}
    result = db.conv2d(w=w, out=placed[target], **placed, **keywords)
    assert result is placed[target]
    assert_conv(result, x, w, residual=residual, **keywords)


def test_out_may_partly_overlap_an_operand():
    data = db.asarray(row(range(1000)))
    db.conv2d(data[..., :-1], row([1, 1]), out=data[..., 2:])
    assert data.reshape(-1).tolist() == [0, 1, *range(1, 1997, 2)]


def test_out_leaves_its_gaps_alone():
    canvas = db.full((1, 1, 2, 4), 7)
    db.conv2d(row([1, 2, 3]), row([1, 10]), out=canvas[:, :, 1:, 1:3])
    assert canvas.tolist() == [[[[7, 7, 7, 7], [7, 21, 32, 7]]]]


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_host_out_is_filled_on_return(dtype):
    out = np.zeros((1, 1, 1, 4), dtype)[..., ::-2]
    assert db.conv2d(db.asarray(row([1, 2, 3])), row([1, 10]), out=out) is out
    assert out.tolist() == [[[[21, 32]]]]


def test_host_arrays_in_any_byte_order_and_alignment():
    records = np.zeros((1, 1, 1, 3), [("flag", "u1"), ("value", "f4")])
    records["value"] = [1, 2, 3]
    assert db.conv2d(records["value"], row([1, 10]).astype(">f4")).tolist() == [[[[21, 32]]]]


def test_lists_adopt_the_other_operands_dtype():
    y = db.conv2d(row([1, 2, 3], "float64"), [[[[0.1, 0]]]], bias=[1])
    assert (y.dtype, y.tolist()) == (np.float64, [[[[1.1, 1.2]]]])
    assert db.conv1d([[[1, 2]]], [[[0.5]]]).dtype == np.float32


@pytest.mark.parametrize(
    ("x", "w", "padding", "shape"),
    [
        ((0, 2, 4, 4), (3, 2, 3, 3), 0, (0, 3, 2, 2)),
        ((1, 2, 4, 4), (0, 2, 3, 3), 0, (1, 0, 2, 2)),
        ((2, 0, 4, 4), (3, 0, 3, 3), 0, (2, 3, 2, 2)),
        ((1, 2, 0, 4), (3, 2, 1, 1), 1, (1, 3, 2, 6)),
        ((1, 2, 0, 4), (3, 2, 3, 3), "same", (1, 3, 0, 4)),
    ],
)
def test_empty_operands_give_empty_sums(x, w, padding, shape):
    x, w = db.full(x, 1), db.full(w, 1)
    out = db.conv2d(x, w, padding=padding, out=db.full(shape, np.nan))
    np.testing.assert_array_equal(out.numpy(), np.zeros(shape, "float32"), strict=True)
    y = db.conv2d(x, w, padding=padding, bias=db.full(shape[1], 9), activation="relu6")
    np.testing.assert_array_equal(y.numpy(), np.full(shape, 6, "float32"), strict=True)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (1, 1, 1, 1)])
def test_result_keeps_the_layout_that_x_was_made_with(shape, layout):
    x = db.zeros(shape, layout=layout)
    single = db.conv2d(x, db.zeros((1, shape[1], 1, 1)))
    assert db.conv2d(single, db.zeros((4, 1, 3, 3)), padding=2).layout == layout


def test_param_stands_for_the_keywords():
    rng = np.random.default_rng(0)
    x, w = random_array(rng, (1, 2, 11, 13)), random_array(rng, (3, 2, 2, 3))
    y = db.conv2d(x, w, db.Conv2dParam(pad_h=1, pad_w=2, dilation_h=3, dilation_w=1, u=2, v=4))
    assert_conv(y, x, w, padding=(1, 2), dilation=(3, 1), stride=(2, 4))


def test_laplacian_filter():
    w = db.laplacian_filter(2, dtype="float16")
    assert (w.dtype, w.device) == (np.float16, db.default_device())
    assert w.tolist() == [[[[1, 1, 1], [1, -8, 1], [1, 1, 1]]] * 2] * 2


def test_no_workspace_is_needed_for_a_right_answer():
    rng = np.random.default_rng(0)
    x, w = random_array(rng, (2, 3, 20, 20), "float16"), random_array(rng, (8, 3, 3, 3), "float16")
    with db.options(workspace_limit=0):
        p = db.plan(db.conv2d, view := awkward_view(rng, x, "reversed"), w)
    assert p.workspace_bytes == 0
    assert_conv(p(view, w), x, w)


def test_deterministic_repeats_its_bits():
    _, x, w, keywords = random_problem(7)
    with db.options(deterministic=True):
        results = [CONVOLUTIONS[x.ndim - 2](x, w, **keywords).numpy().tobytes() for _ in range(3)]
    assert len(set(results)) == 1


@pytest.mark.parametrize(
    ("x", "w", "remedy"),
    [
        ((1, 300, 451, 3), (3, 3, 3, 3), r"Tensor.from_nhwc\(x\); else change w"),
        ((1, 6, 5, 5), (4, 3, 3, 3), "; pass groups=2 or change w"),
        ((1, 6, 5, 5), (3, 3, 3, 3), "; change w"),
    ],
)
def test_a_mismatch_of_channels_gets_advice_that_works(x, w, remedy):
    with pytest.raises(ValueError, match=remedy):
        db.plan(db.conv2d, db.TensorSpec(x, "float32"), db.TensorSpec(w, "float32"))


def test_threads_on_their_own_streams(device):
    w, results = db.asarray(row([1, 10])), {}

    def work(number):
        with db.options(device=device, stream=db.Stream(device)):
            rows = [db.conv2d(db.full((1, 1, 1, n), number), w) for n in range(2, 30)]
            results[number] = np.concatenate([y.numpy().ravel() for y in rows])

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [set(results[number]) for number in range(8)] == [{11 * n} for n in range(8)]


def test_threads_share_a_plan_and_its_addresses(device):
    x, dw = db.full((1, 8, 4, 4), 1), db.zeros((8, 8, 1, 1))
    plan = db.plan(db.conv_backward_filter, x, x, dw.shape, beta=1)
    workspace = db.empty(plan.workspace_bytes, dtype="uint8")
    for _ in range(8):  # a new thread each time, after the last has ended
        with ThreadPoolExecutor(1) as thread:
            thread.submit(plan, x, x, out=dw, workspace=workspace).result()
    assert (dw.numpy() == 8 * 16).all()


def test_the_host_works_in_tiles():
    rng = np.random.default_rng(0)
    x, w = random_array(rng, (1, 3, 700, 900)), random_array(rng, (2, 3, 7, 7))
    tracemalloc.start()
    with db.options(device="cpu"):
        y = db.conv2d(x, w, padding=[(5, 0), 3], stride=(1, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * x.nbytes
    assert_conv(y, x, w, padding=[(5, 0), 3], stride=(1, 2))
