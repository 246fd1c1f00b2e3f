"""attention and its gradient, against the formula and PyTorch's autograd in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnbind as db
from tests.helpers.attention import (
    assert_near,
    check_attention,
    hiding_mask,
    random_operands,
    reference_attention,
)
from tests.helpers.support import (
    FLOATS,
    any_out,
    any_view,
    assert_same,
    capped_output,
    numpy_dtype,
    random_array,
)

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def own_kernels():
    """Keep a GPU from compiling a cuDNN plan for each shape."""
    with db.options(engine="direct"):
        yield


@pytest.mark.parametrize("keywords", [{}, {"causal": True}, {"scale": -0.7}, {"mask": True}])
def test_the_reference_is_pytorchs(keywords):
    rng = np.random.default_rng(0)
    dy, *qkv = random_operands(rng, "float64", heads=(4, 2, 1), lengths=(5, 7))
    mask = hiding_mask(rng, (5, 7), "bool") if "mask" in keywords else None
    y, _, *gradients = reference_attention(dy, *qkv, **keywords | {"mask": mask})
    leaves = [torch.from_numpy(each).requires_grad_() for each in qkv]
    expected = functional.scaled_dot_product_attention(
        *leaves,
        attn_mask=None if mask is None else torch.from_numpy(mask),
        is_causal="causal" in keywords,
        scale=keywords.get("scale"),
        enable_gqa=True,
    )
    exact = expected.detach(), *torch.autograd.grad(expected, leaves, torch.from_numpy(dy))
    for ours, theirs in zip((y, *gradients), exact, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-13)


@pytest.mark.usefixtures("own_kernels")
@pytest.mark.parametrize("seed", range(32))
def test_random_views(seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 4]
    batch, lengths = rng.integers(1, 3), rng.choice([1, 2, 31, 33, 64, 70, 131], 2)
    heads = [(1, 1, 1), (3, 3, 3), (4, 2, 2), (3, 1, 1), (6, 2, 3)][rng.integers(5)]
    operands = random_operands(rng, dtype, batch, heads, lengths, rng.choice([1, 5, 8, 20, 32], 2))
    keywords = {"causal": rng.random() < 0.5, "scale": rng.choice([None, None, 0.4, -0.2])}
    if kind := [None, "bool", dtype, "float32"][seed // 4 % 4]:
        shape = [n if rng.random() < 0.7 else 1 for n in (batch, heads[0], *lengths)]
        keywords["mask"] = hiding_mask(rng, shape[rng.choice([0, 0, 1, 2, 3]) :], kind)
    out = (lambda shape, dtype: any_out(rng, shape, dtype)) if seed % 3 == 0 else None
    check_attention(*operands, view=lambda each: any_view(rng, each), out=out, **keywords)


@pytest.mark.usefixtures("own_kernels")
@pytest.mark.parametrize(
    ("dtype", "sizes", "mask"),
    [
        ("float32", (64, 64), None),
        ("float32", (40, 80), "bool"),
        ("float32", (128, 128), "float32"),
        ("float32", (264, 136), None),
        ("float32", (3, 131), None),
        ("float64", (72, 96), None),
        ("float16", (64, 64), "float16"),
        ("bfloat16", (128, 20), None),
    ],
)
@pytest.mark.parametrize("batch", [1, 40])
def test_head_sizes_in_small_and_large_tiles(dtype, sizes, mask, batch):
    rng, lengths = np.random.default_rng(batch), (150, 70) if batch == 1 else (65, 135)
    operands = random_operands(rng, dtype, batch, (2, 1, 1), lengths, sizes)
    mask = mask and hiding_mask(rng, (batch, 1, *lengths), mask)
    check_attention(*operands, mask=mask, causal=sizes[0] != sizes[1])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(700, 600), (20, 70_000)])
def test_long_sequences(lengths, causal):
    operands = random_operands(np.random.default_rng(0), "float32", 1, (2, 1, 1), lengths, (8, 8))
    check_attention(*operands, causal=causal, slack=1 if lengths[1] < 1000 else 10)


@pytest.mark.usefixtures("own_kernels")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("causal", [False, True])
def test_a_row_of_the_lowest_float_averages_the_values(dtype, causal):
    rng = np.random.default_rng(0)
    mask = hiding_mask(rng, (70, 90), "float32", hidden=np.finfo("float32").min)
    mask[1, ::3] = -np.inf
    check_attention(*random_operands(rng, dtype, lengths=(70, 90)), mask=mask, causal=causal)


def test_a_gradient_is_accurate_under_a_large_mask():
    """Whole scores, so that adding the mask rounds none."""
    q, k, v, dy = np.random.default_rng(0).integers(-1, 2, (4, 1, 1, 4, 8)).astype("float32")
    gradients = []
    for added in (0, -1e6):
        keywords = {"scale": 1, "mask": np.full((4, 4), added, "float32")}
        kept = db.attention(q, k, v, **keywords, return_stats=True)
        gradients.append(db.attention_backward(dy, q, k, v, *kept, **keywords))
    np.testing.assert_allclose(*gradients, atol=1e-5)


def test_a_list_of_ones_and_zeros_is_no_mask():
    x = zeros(1, 1, 3, 8)
    with pytest.raises(TypeError, match=r"mask is int64.*'bool'"):
        db.attention(x, x, x, mask=[1, 1, 0])


def test_large_scores_do_not_overflow():
    q = np.array([1e6, -1e6, 30], "float32").reshape(1, 1, 3, 1)
    k, v = (np.array(each, "float32").reshape(q.shape) for each in ([3e5, 3e5, -7], [2, 4, 9]))
    y, stats = db.attention(q, k, v, scale=0.3, return_stats=True)
    assert y.numpy().ravel().tolist() == [3, 9, 3]
    dv = db.attention_backward(
        np.ones_like(q)[:, :, :2], q[:, :, :2], k, v, y[:, :, :2], stats[:, :, :2], scale=0.3
    )[2]
    assert dv.numpy().ravel().tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_spoil_only_their_rows(value):
    _, q, k, v = random_operands(np.random.default_rng(0), "float32", lengths=(70, 70))
    mask, spoiled = np.zeros((70, 70), "float32"), np.zeros((2, 2, 70, 8), bool)
    q[0, 1, 3, 0], mask[66, 5], k[1, 0, 40, 2] = np.nan, value, np.nan
    spoiled[0, 1, 3] = spoiled[:, :, 66] = spoiled[1, 0, 40:] = True
    assert_same(np.isnan(db.attention(q, k, v, mask=mask, causal=True).numpy()), spoiled)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 0},
        {"heads": (0, 0, 0)},
        {"heads": (0, 2, 2)},
        {"lengths": (0, 5)},
        {"lengths": (5, 0)},
        {"sizes": (0, 8)},
        {"sizes": (8, 0)},
    ],
    ids=str,
)
def test_empty_arrays(sizes, dtype):
    rng = np.random.default_rng(0)
    operands = random_operands(rng, dtype, **sizes)
    check_attention(*operands, out=lambda shape, dtype: db.full(shape, np.nan, dtype=dtype))


def test_results_keep_the_memory_order_of_a_packed_projection():
    qkv = db.asarray(random_array(np.random.default_rng(0), (2, 9, 3, 4, 8)))
    q, k, v = (qkv[:, :, i].permute(0, 2, 1, 3) for i in range(3))
    y, stats = db.attention(q, k, v, return_stats=True)
    dy, packed = db.full(y.shape, 1), db.zeros(qkv.shape)
    gradients = db.attention_backward(dy, q, k, v, y, stats)
    assert {each.strides for each in (y, *gradients)} == {(288, 8, 32, 1)}
    out = tuple(packed[:, :, i].permute(0, 2, 1, 3) for i in range(3))
    assert db.attention_backward(dy, q, k, v, y, stats, out=out) is out
    for written, new in zip(out, gradients, strict=True):
        assert_same(written, new)


def test_broadcast_operands_lists_and_in_place():
    dy, q, k, v = random_operands(np.random.default_rng(0), "float32", lengths=(3, 3))
    dy, k = np.broadcast_to(dy[0, 0, 0, 0], dy.shape), np.broadcast_to(k[:1], k.shape)
    check_attention(dy, q, k, v, view=lambda each: each, mask=np.array(True))
    expected = reference_attention(dy, q, k, v, mask=np.array([True, False, True]))[0]
    for mask in ([True, False, True], [0, -np.inf, 0]):
        x = db.asarray(q.copy())
        assert_near(db.attention(x, k, v, mask=mask, out=x), expected, "float32")


def test_a_gradient_takes_the_stats_as_they_are():
    """So keys may be split into blocks, as ring attention does."""
    dy, q, k, v = random_operands(np.random.default_rng(0), "float32", lengths=(9, 20))
    y, stats = db.attention(q, k, v, return_stats=True)
    _, dk, dv = db.attention_backward(dy, q, k[:, :, 8:], v[:, :, 8:], y, stats)
    for part, whole in zip((dk, dv), reference_attention(dy, q, k, v)[3:], strict=True):
        assert_near(part, whole[:, :, 8:], "float32")


def test_memory_is_linear_in_the_length(device):
    if device != "cpu":
        x, stats = db.TensorSpec((1, 1, 2**16, 8), "float32"), db.TensorSpec((1, 1, 2**16, 1), "f4")
        assert db.plan(db.attention, x, x, x).workspace_bytes == 0
        assert db.plan(db.attention_backward, x, x, x, x, x, stats).workspace_bytes < 2**20
        return
    code = """
        x, mask = np.ones((1, 1, 12_000, 2), "float32"), np.ones(12_000, bool)
        db.attention(*[x[:, :, :999]] * 3)
        cap(100 << 20)
        y, stats = db.attention(x, x, x, mask=mask, return_stats=True)
        print(round(db.attention_backward(x, x, x, x, y, stats, mask=mask)[2][0, 0, 0, 0].item()))
    """
    assert capped_output(code) == "1"


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, numpy_dtype(dtype))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": zeros(4, 5, 8)}, ValueError, r"q must be \(B, H, S, D\)"),
        ({"k": zeros(1, 4, 6, 8)}, ValueError, "k .* the B of q"),
        ({"k": zeros(2, 3, 6, 8)}, ValueError, "k has 3 heads"),
        ({"v": zeros(2, 8, 6, 8)}, ValueError, "v has 8 heads"),
        ({"v": zeros(2, 0, 6, 8)}, ValueError, "v has 0 heads"),
        ({"k": zeros(2, 4, 6, 9)}, ValueError, "k .* the D of q"),
        ({"v": zeros(2, 4, 5, 8)}, ValueError, "v .* the S of k"),
        ({"v": zeros(2, 4, 6, 8, dtype="float16")}, TypeError, "v is float16"),
        ({"k": None}, TypeError, "k must be an array"),
        ({"mask": zeros(2, 6)}, ValueError, r"mask .* broadcast to \(2, 4, 5, 6\)"),
        ({"mask": zeros(6, dtype="int64")}, TypeError, "mask is int64"),
        ({"mask": zeros(6, dtype="float64")}, TypeError, "mask is float64"),
        ({"scale": "1"}, TypeError, "scale"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"causal": "no"}, TypeError, "causal"),
    ],
)
def test_bad_arguments(changes, error, message):
    q, k = zeros(2, 4, 5, 8), zeros(2, 4, 6, 8)
    arguments = {"q": q, "k": k, "v": k} | changes
    with pytest.raises(error, match=message):
        db.attention(**arguments)
    with pytest.raises(error, match=message):
        db.attention_backward(q, y=q, stats=zeros(2, 4, 5, 1), **arguments)


def test_bad_results_of_the_forward_call():
    x, stats = zeros(1, 2, 3, 8, dtype="float16"), zeros(1, 2, 3, 1)
    for dy, y, rows, error, message in (
        (x[:, :1], x, stats, ValueError, "dy has shape"),
        (x, x[..., :4], stats, ValueError, "y is .* return_stats"),
        (x, x, stats[..., 0], ValueError, r"stats .* \(1, 2, 3, 1\)"),
        (x, x, x[..., :1], TypeError, "stats is float16"),
    ):
        with pytest.raises(error, match=message):
            db.attention_backward(dy, x, x, x, y, rows)
    with pytest.raises(TypeError, match="tuple of 2"):
        db.attention(x, x, x, return_stats=True, out=x.copy())
