"""Cross-entropy and its gradient, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnbind as db
from tests.helpers.support import (
    FLOATS,
    INTEGERS,
    any_out,
    any_view,
    as_float64,
    assert_close,
    assert_same,
    awkward_view,
    random_array,
    random_shape,
)

pytestmark = pytest.mark.usefixtures("device")


def random_problem(rng, shape, dtype, label_dtype="int64"):
    """Return dy, logits and labels. A first and a last class are among the labels."""
    samples = shape[:1] + shape[2:]
    labels = rng.integers(0, shape[1], samples).astype(label_dtype)
    labels.flat[0], labels.flat[-1] = 0, shape[1] - 1
    logits = random_array(rng, shape, dtype)
    return random_array(rng, samples, dtype), logits + logits, labels


def check(dy, logits, labels, view=db.asarray, out=lambda shape, dtype: None, **ignored):
    """Compare both passes. `view` places an operand, and `out` makes room for a result."""
    x, dtype = torch.from_numpy(as_float64(logits)).requires_grad_(), logits.dtype.name
    targets = torch.from_numpy(labels.astype("int64"))
    loss = functional.cross_entropy(x, targets, reduction="none", **ignored)
    loss.backward(torch.from_numpy(as_float64(dy)))
    operands = view(logits), view(labels)
    result = db.cross_entropy(*operands, out=out(labels.shape, dtype), **ignored)
    assert_close(result, loss.detach(), dtype, 1)
    result = db.cross_entropy_backward(view(dy), *operands, out=out(x.shape, dtype), **ignored)
    # With many classes all entries are small, and none is a difference of similar numbers.
    assert_close(result, x.grad, dtype, 1 if x.shape[1] < 1000 else 1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_random_views(seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng, rng.integers(2, 6), (1, 2, 3, 8, 21))
    problem = random_problem(rng, shape, FLOATS[seed % 4], INTEGERS[seed // 3])
    out = {"out": lambda *spec: any_out(rng, *spec)} if seed % 5 < 2 else {}
    check(*problem, lambda array: any_view(rng, array), **out, ignore_index=seed % 3)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        ((2**19 + 3, 2), "NCHW", "float16"),
        ((2, 21, 160, 162), "NCHW", "float16"),
        ((1, 7, 513, 513), "NCHW", "float32"),
        ((2, 21, 161, 161), "NHWC", "float32"),
        ((2, 150, 60, 61), "NCHW", "float32"),
        ((2, 5000, 108), "NCHW", "bfloat16"),
        ((1100, 1000), "NCHW", "bfloat16"),
        ((1100, 1000), "misaligned", "float64"),
        ((130, 9000), "NCHW", "float32"),
        ((21, 50_257), "NCHW", "float16"),
        ((8, 150_000), "NCHW", "float16"),
        ((3, 150_001), "NCHW", "float64"),
        ((1, 40_000, 28), "NCHW", "float32"),
    ],
)
def test_from_two_classes_to_a_vocabulary(shape, layout, dtype):
    rng = np.random.default_rng(0)
    dy, logits, labels = random_problem(rng, shape, dtype)
    labels.flat[1::7] = -100
    check(dy, logits, labels, lambda array: awkward_view(rng, array, layout))


@pytest.mark.parametrize("classes", [3, 10_000, 40_000, 140_000])
def test_edges(classes):
    inf, nan = np.inf, np.nan
    logits = np.full((10, classes), -inf, "float32")
    logits[:4, -2:] = 1000  # a whole round of -inf may come first
    logits[4, -2:], logits[5, -2:] = [1, nan], [1, inf]
    logits[7], logits[8, -1], logits[9] = nan, np.finfo("float32").min, 0
    labels = np.array([classes - 1, 0, classes, -1, *[classes - 2] * 3, -100, classes - 1, 2**32])
    loss = [np.log(2), inf, nan, nan, nan, nan, nan, 0, 0, nan]
    assert_close(db.cross_entropy(logits, labels), loss, "float32")
    dy, expected = np.full(10, 2, "float32"), np.zeros(logits.shape)
    dy[7], expected[np.isnan(loss)] = nan, nan
    expected[0, -2:], expected[1, [0, -2, -1]] = [1, -1], [-2, 1, 1]
    assert_close(db.cross_entropy_backward(dy, logits, labels), expected, "float32")


@pytest.mark.parametrize(
    ("dtype", "label", "ignore_index", "loss"),
    [("uint8", 255, 255, 0), ("uint8", 156, -100, np.nan), ("uint64", 2**64 - 100, -100, np.nan)],
)
def test_labels_are_compared_by_value(dtype, label, ignore_index, loss):
    result = db.cross_entropy([[1.0, 2.0]], np.array([label], dtype), ignore_index=ignore_index)
    assert_close(result, [loss], "float32")


@pytest.mark.parametrize("classes", [3, 40_000, 140_000])
def test_the_gradient_may_replace_the_logits(classes):
    dy, logits, labels = map(
        db.asarray, random_problem(np.random.default_rng(0), (10, classes), "float32")
    )
    expected = db.cross_entropy_backward(dy, logits, labels)
    assert_same(db.cross_entropy_backward(dy, logits, labels, out=logits), expected)


def test_broadcast_operands():
    logits = np.broadcast_to(np.float32(3), (5, 4, 3))
    check(logits[:, 0], logits, np.broadcast_to([0, 3, 1], (5, 3)))


def test_plans_and_layouts():
    logits, labels = db.zeros((2, 4, 3, 5), layout="NHWC"), db.zeros((2, 3, 5), dtype="int64")
    loss = db.plan(db.cross_entropy, logits, labels)(logits, labels)
    assert_close(loss, np.full(labels.shape, np.log(4)), "float32")
    assert loss.strides == labels.strides
    dlogits = db.plan(db.cross_entropy_backward, loss, logits, labels, ignore_index=0)(
        loss, logits, labels
    )
    assert dlogits.layout == "NHWC"
    assert not dlogits.numpy().any()


@pytest.mark.parametrize("shape", [(0, 3), (2, 3, 0), (2, 0), (2, 0, 3)])
def test_empty_operands(shape):
    logits, labels = db.zeros(shape), np.zeros(shape[:1] + shape[2:], "int64")
    labels[:1] = -100
    loss = db.cross_entropy(logits, labels)
    assert_close(loss, np.where(labels, 0, np.nan), "float32")
    assert db.cross_entropy_backward(loss, logits, labels).shape == shape


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [16, 2**16])
def test_more_than_2_to_the_31_values(classes, whole_gpu):
    rows = 2**31 // classes + 8
    logits = db.full((rows, classes), -np.inf, dtype="float16", device="cuda")
    labels = db.full(rows, classes - 1, dtype="int32", device="cuda")
    logits[:, -1] = 0
    logits[-2, -2] = 100
    loss = db.cross_entropy(logits, labels)
    assert loss[-3:].tolist() == [0, 100, 0]
    db.cross_entropy_backward(loss, logits, labels, out=logits)
    assert logits[-2:, -3:].tolist() == [[0, 100, -100], [0, 0, 0]]


X, LABELS = np.zeros((2, 3), "float32"), np.zeros(2, "int64")


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "words"),
    [
        ((X[0], 0), {}, ValueError, r"logits must be \(N, C\)"),
        ((X, LABELS[:1]), {}, ValueError, "labels has shape"),
        ((np.zeros((2, 3, 4)), X.astype(int)), {}, ValueError, "classes second"),
        ((X, X[:, 0]), {}, TypeError, "labels must be integers"),
        ((X.astype(int), LABELS), {}, TypeError, "logits is int64"),
        ((X, LABELS), {"ignore_index": 1.0}, TypeError, "ignore_index"),
        ((X, LABELS), {"ignore_index": 2**63}, ValueError, "ignore_index"),
    ],
)
def test_bad_arguments(arguments, keywords, error, words):
    with pytest.raises(error, match=words):
        db.cross_entropy(*arguments, **keywords)


def test_dy_has_the_shape_and_dtype_of_the_loss():
    with pytest.raises(ValueError, match="dy has shape"):
        db.cross_entropy_backward(X, X, LABELS)
    with pytest.raises(TypeError, match="float64"):
        db.cross_entropy_backward(np.zeros(2), X, LABELS)
