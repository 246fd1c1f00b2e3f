"""The layers of `integrations.cupy` other than convolutions, on CuPy's arrays and on NumPy's."""

import inspect
import itertools
import math
import textwrap

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnbind as db
from dnnbind.integrations import cupy as cudnn
from tests.helpers.support import (
    as_float64,
    assert_close,
    hold_up,
    needs_cudnn,
    random_array,
    script_output,
)
from tools.generate_reference import parameters

DTYPES = ("float16", "float32", "float64")
MAX, WITH_PAD, WITHOUT_PAD, MAX_DETERMINISTIC = range(4)
SIGMOID, RELU, TANH, CLIPPED_RELU, ELU, IDENTITY, SWISH = range(7)
PER_ACTIVATION, SPATIAL, PERSISTENT = range(3)


@pytest.fixture
def xp(device):
    return np if device == "cpu" else pytest.importorskip("cupy")


def host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def packed(xp, values):
    return xp.asarray(np.array(values, order="C"))


def strided(xp, values):
    """Return a view with gaps, whose axes lie in the opposite order in memory."""
    return packed(xp, np.stack([values.T] * 2, -1))[..., 0].T


def leaf(values):
    return torch.tensor(as_float64(values), requires_grad=True)


def gradients(y, gy, *leaves):
    return [each.numpy() for each in torch.autograd.grad(y, leaves, torch.tensor(as_float64(gy)))]


def check(xp, result, expected, dtype, scale=1.0):
    """Check a new result: its kind, its order in memory, and its values."""
    assert type(result) is xp.ndarray
    assert result.flags.c_contiguous
    assert_close(host(result), expected, dtype, scale)


def test_the_signatures_are_cupys():
    expected = """\
        activation_backward(x, y, gy, mode, coef=0.0)
        activation_forward(x, mode, coef=0.0)
        batch_normalization_backward(x, gamma, gy, mean, inv_std, eps, is_for_conv2d, \
cudnn_mode, debug, d_layout=0, *, reserve_space=None)
        batch_normalization_forward_inference(x, gamma, beta, mean, var, eps, is_for_conv2d, \
cudnn_mode, d_layout=0)
        batch_normalization_forward_training(x, gamma, beta, running_mean, running_var, mean, \
inv_std, eps, decay, is_for_conv2d, cudnn_mode, debug, d_layout=0)
        pooling_backward(x, y, gy, ksize, stride, pad, mode)
        pooling_forward(x, y, ksize, stride, pad, mode)
        softmax_backward(y, gy, axis, algorithm)
        softmax_forward(x, axis, algorithm)"""
    ours = {name + parameters(f) for name, f in inspect.getmembers(cudnn, inspect.isfunction)}
    assert set(textwrap.dedent(expected).splitlines()) <= ours


# Pooling


def check_pooling(xp, rng, x, reference, window, mode, place=packed):
    """`reference` pools a PyTorch tensor, and so decides the shape of `y`."""
    dtype, expected = x.dtype.name, reference(their_x := leaf(x))
    gy = random_array(rng, expected.shape, dtype)
    our_x, y = place(xp, x), place(xp, np.full(expected.shape, np.nan, dtype))
    assert cudnn.pooling_forward(our_x, y, *window, mode) is y
    assert_close(host(y), expected.detach(), dtype, 1)
    gx = cudnn.pooling_backward(our_x, y, place(xp, gy), *window, mode)
    check(xp, gx, *gradients(expected, gy, their_x), dtype)
    np.testing.assert_array_equal(host(our_x), x)


@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize(
    ("dtype", "rank", "ceil_mode", "place"),
    [
        ("float32", 2, False, packed),
        ("float16", 2, True, strided),
        ("float64", 3, True, packed),
        ("float32", 3, False, strided),
    ],
)
def test_pooling(dtype, rank, ceil_mode, place, mode, xp):
    rng = np.random.default_rng(mode)
    x = random_array(rng, (2, 3, *(8, 7, 5)[:rank]), dtype).round()  # with ties
    window = (3, 2, 2)[:rank], (2, 2, 1)[:rank], (1, 0, 1)[:rank]
    is_max = mode in (MAX, MAX_DETERMINISTIC)
    pool = getattr(functional, f"{'max' if is_max else 'avg'}_pool{rank}d")
    flags = {"ceil_mode": ceil_mode} | ({} if is_max else {"count_include_pad": mode == WITH_PAD})
    check_pooling(xp, rng, x, lambda x: pool(x, *window, **flags), window, mode, place)


def pool_by_loop(x, size, window, mode):
    """Pool one window at a time."""
    results = []
    for position in itertools.product(*map(range, size)):
        box, count = [], 1
        for i, n, k, s, p in zip(position, x.shape[2:], *window, strict=True):
            start = i * s - p
            box.append(slice(max(start, 0), max(start + k, 0)))
            count *= len(range(start, min(start + k, n + p)))
        values = x[:, :, *box].flatten(2)
        if not values.shape[2]:
            results.append(values.sum(2) - (math.inf if mode == MAX else 0))
        elif mode == MAX:
            results.append(values.max(2).values)
        else:
            results.append(values.sum(2) / (count if mode == WITH_PAD else values.shape[2]))
    return torch.stack(results, 2).reshape(*x.shape[:2], *size)


@pytest.mark.parametrize("mode", [MAX, WITH_PAD, WITHOUT_PAD])
@pytest.mark.parametrize(
    ("dtype", "x_size", "y_size", "window"),
    [
        pytest.param("float32", (5, 6), (4, 4), ((2, 3), (2, 2), (1, 1)), id="cover_all"),
        pytest.param("float16", (8, 8), (4, 3), ((3, 3), (2, 2), (0, 0)), id="ceil and floor"),
        pytest.param("float32", (9, 9), (2, 3), ((3, 3), (2, 2), (1, 1)), id="smaller"),
        pytest.param("float16", (4, 5), (6, 7), ((3, 3), (1, 1), (2, 2)), id="large padding"),
        pytest.param("float64", (4, 3, 5), (4, 1, 7), ((2,) * 3, (2, 1, 1), (1, 0, 3)), id="3-D"),
    ],
)
def test_y_decides_the_number_of_windows(dtype, x_size, y_size, window, mode, xp):
    rng = np.random.default_rng(mode)
    x = random_array(rng, (2, 3, *x_size), dtype)
    check_pooling(xp, rng, x, lambda x: pool_by_loop(x, y_size, window, mode), window, mode)


def test_random_windows():
    rng = np.random.default_rng(0)
    for case in range(300):
        rank, mode, dtype = case % 2 + 1, case % 3, str(rng.choice(DTYPES))
        n, k, s, p = (rng.integers(*limits, rank) for limits in ((1, 8), (1, 5), (1, 4), (0, 3)))
        size = np.maximum((n + 2 * p - k) // s + rng.choice([0, 1, 1, 1, 2, 2, 3], rank), 1)
        x, window = random_array(rng, (1, 2, *n), dtype), (k.tolist(), s.tolist(), p.tolist())

        def reference(x, size=size, window=window, mode=mode):
            return pool_by_loop(x, size.tolist(), window, mode)

        with db.options(device="cpu"):
            check_pooling(np, rng, x, reference, window, mode, strided)


def test_a_maximum_skips_nan(xp):
    x, y = packed(xp, np.float32([[[[np.nan, -1, 2, np.nan]]]])), xp.empty((1, 1, 1, 2), "float32")
    window = (1, 2), (1, 2), (0, 0)
    assert cudnn.pooling_forward(x, y, *window, MAX).ravel().tolist() == [-1, 2]
    assert cudnn.pooling_backward(x, y, y, *window, MAX).ravel().tolist() == [0, -1, 2, 0]


# Activations and softmax

ACTIVATIONS = {
    SIGMOID: torch.sigmoid,
    RELU: functional.relu,
    TANH: torch.tanh,
    CLIPPED_RELU: lambda x: functional.hardtanh(x, 0, 1.3),
    ELU: lambda x: functional.elu(x, 1.3),
    SWISH: functional.silu,
}


@pytest.mark.parametrize("mode", ACTIVATIONS)
@pytest.mark.parametrize(
    ("dtype", "shape", "place"),
    [
        ("float16", (3, 5, 7), strided),
        ("float32", (3, 5, 7), packed),
        ("float64", (9, 4), strided),
        ("float32", (), packed),
    ],
)
def test_activations(dtype, shape, place, mode, xp):
    rng = np.random.default_rng(mode)
    x, gy = (random_array(rng, shape, dtype) for _ in range(2))
    if shape:
        x.flat[:5] = 0, 1e3, -1e3, 1.3 - 1e-3, 1.3 + 1e-3
    expected = ACTIVATIONS[mode](their_x := leaf(x))
    our_x = place(xp, x)
    y = cudnn.activation_forward(our_x, mode, 1.3)
    check(xp, y, expected.detach(), dtype, 1e-2)
    gx = cudnn.activation_backward(our_x, y, place(xp, gy), mode, coef=1.3)
    check(xp, gx, *gradients(expected, gy, their_x), dtype, 2)
    np.testing.assert_array_equal(host(our_x), x)


@pytest.mark.parametrize("mode", [SIGMOID, RELU, TANH, CLIPPED_RELU, ELU])
def test_the_result_may_stand_for_the_input_of_a_gradient(mode, xp):
    x, gy = np.float32([-2, -0.5, 0.5, 2]), np.float32([1, 2, 3, 4])
    y = cudnn.activation_forward(packed(xp, x), mode, 1.3)
    gx = cudnn.activation_backward(y, y, packed(xp, gy), mode, 1.3)
    check(xp, gx, *gradients(ACTIVATIONS[mode](their_x := leaf(x)), gy, their_x), "float32")


@pytest.mark.parametrize(("mode", "top", "slope"), [(RELU, np.inf, 1), (CLIPPED_RELU, 2, 0)])
def test_relus_at_nan_and_at_their_kinks(mode, top, slope, xp):
    x = packed(xp, np.float32([np.nan, -np.inf, 0, 1, 2, np.inf]))
    y = cudnn.activation_forward(x, mode, 2)
    assert y.tolist() == [0, 0, 0, 1, 2, top]
    gx = cudnn.activation_backward(x, y, xp.ones_like(x), mode, 2)
    assert gx.tolist() == [0, 0, 0, 1, slope, slope]


@pytest.mark.parametrize("algorithm", range(3))
@pytest.mark.parametrize(
    ("dtype", "axis", "place"),
    [
        ("float32", 0, packed),
        ("float16", 1, packed),
        ("float64", -2, strided),
        ("float32", -1, strided),
    ],
)
def test_softmax(dtype, axis, place, algorithm, xp):
    rng = np.random.default_rng(algorithm)
    x, gy = (random_array(rng, (2, 5, 3, 4), dtype) for _ in range(2))
    expected = (torch.log_softmax if algorithm == 2 else torch.softmax)(their_x := leaf(x), axis)
    y = cudnn.softmax_forward(place(xp, x), axis, algorithm)
    check(xp, y, expected.detach(), dtype)
    gx = cudnn.softmax_backward(place(xp, host(y)), place(xp, gy), axis, algorithm)
    check(xp, gx, *gradients(expected, gy, their_x), dtype, 4)


# Batch normalization


def torch_batch_norm(x, features, gamma, beta, mean, var, training):
    """Normalize the axes `features`, in that order. Also return `x` as (samples, features)."""
    last = tuple(range(-len(features), 0))
    moved = x.movedim(features, last)
    rows = moved.reshape(-1, gamma.numel())
    vectors = (each.view(-1) for each in (mean, var, gamma, beta))
    y = functional.batch_norm(rows, *vectors, training, momentum=0.25, eps=1e-3)
    return y.reshape(moved.shape).movedim(last, features), rows.detach()


def check_batch_norm(xp, shape, features, flags, dtype, parameter_dtype, place):
    rng, (is_for_conv2d, mode, d_layout) = np.random.default_rng(0), flags
    size = tuple(shape[axis] for axis in features)
    wide = "float64" if dtype == "float64" else "float32"
    x, gy = random_array(rng, shape, dtype) + 1, random_array(rng, shape, dtype)
    gamma, beta, mean, var = (random_array(rng, size, parameter_dtype) for _ in range(4))
    var = var * var + 0.5
    theirs = [leaf(each) for each in (x, gamma, beta)]
    their_running = [torch.tensor(as_float64(each)) for each in (mean, var)]
    ours = [place(xp, each) for each in (x, gamma, beta)]
    running = [place(xp, each) for each in (mean, var)]

    expected, _ = torch_batch_norm(theirs[0], features, *theirs[1:], *their_running, False)
    y = cudnn.batch_normalization_forward_inference(*ours, *running, 1e-3, *flags)
    check(xp, y, expected.detach(), dtype, 4)

    expected, rows = torch_batch_norm(theirs[0], features, *theirs[1:], *their_running, True)
    y, *saved = cudnn.batch_normalization_forward_training(
        *ours, *running, None, None, 1e-3, 0.75, is_for_conv2d, mode, True, d_layout
    )
    check(xp, y, expected.detach(), dtype, 4)
    check(xp, saved[0], rows.mean(0).view(size), wide)
    check(xp, saved[1], (rows.var(0, correction=0) + 1e-3).rsqrt().view(size), wide)
    for updated, wanted in zip(running, their_running, strict=True):
        assert updated.dtype == parameter_dtype
        narrow = min(parameter_dtype, wide)
        assert_close(host(updated).astype(narrow), wanted, narrow, 1)

    results = cudnn.batch_normalization_backward(
        *ours[:2], place(xp, gy), *saved, 1e-3, is_for_conv2d, mode, True, d_layout
    )
    dtypes = dtype, *[wide if parameter_dtype == wide else dtype] * 2
    for result, *wanted in zip(results, gradients(expected, gy, *theirs), dtypes, strict=True):
        check(xp, result, *wanted, 8)
    for our, original in zip(ours, (x, gamma, beta), strict=True):
        np.testing.assert_array_equal(host(our), original)


@pytest.mark.parametrize(
    ("shape", "features", "flags"),
    [
        ((6, 3, 4, 5), (1,), (True, SPATIAL, 0)),
        ((6, 3, 4, 5), (3,), (True, PERSISTENT, 1)),
        ((6, 3, 2, 4, 5), (1,), (True, PERSISTENT, 0)),
        ((6, 3, 2, 4, 5), (1,), (True, SPATIAL, 1)),
        ((6, 3, 4, 5), (1, 2, 3), (True, PER_ACTIVATION, 0)),
        ((6, 3, 4, 5), (3, 1, 2), (True, PER_ACTIVATION, 1)),
        ((9, 5), (1,), (False, PER_ACTIVATION, 0)),
        ((9, 5), (1,), (True, SPATIAL, 0)),
        ((6, 3, 4, 5), (3,), (False, SPATIAL, 0)),
    ],
)
@pytest.mark.parametrize("place", [packed, strided])
def test_batch_norm_modes(place, shape, features, flags, xp):
    check_batch_norm(xp, shape, features, flags, "float32", "float32", place)


@pytest.mark.parametrize("parameter_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_batch_norm_dtypes(dtype, parameter_dtype, xp):
    check_batch_norm(xp, (6, 3, 4, 5), (1,), (True, SPATIAL, 0), dtype, parameter_dtype, packed)


def train(x, gamma, beta, running_mean, running_var, mean=None, inv_std=None, eps=1e-5, decay=0.0):
    return cudnn.batch_normalization_forward_training(
        x, gamma, beta, running_mean, running_var, mean, inv_std, eps, decay, True, SPATIAL, False
    )


def vectors(xp, *values):
    return [xp.full(3, value, "float32") for value in values]


@pytest.mark.parametrize(("dtype", "center", "spread"), [("float32", 1e4, 1), ("float16", 0, 1e3)])
def test_the_variance_neither_cancels_nor_overflows(dtype, center, spread, xp):
    x = (random_array(np.random.default_rng(0), (8, 3, 16, 16)) * spread + center).astype(dtype)
    _, _, inv_std = train(packed(xp, x), *vectors(xp, 1, 0, 0, 1))
    np.testing.assert_allclose(host(inv_std), 1 / as_float64(x).std((0, 2, 3)), rtol=1e-3)


def test_given_statistics_are_filled_and_only_y_is_returned(xp):
    x = packed(xp, np.float32([[0, 1, 2], [4, 2, 3]]))
    *others, mean, inv_std = vectors(xp, 1, 0, 0, 1, np.nan, np.nan)
    check(xp, train(x, *others, mean, inv_std, eps=0), [[-1] * 3, [1] * 3], "float32")
    assert_close(host(mean), [2, 1.5, 2.5], "float32")
    assert_close(host(inv_std), [0.5, 2, 2], "float32")


def test_one_array_may_be_the_bias_and_both_running_statistics(xp):
    """Chainer's group norm does this."""
    x, (gamma, zeros) = packed(xp, np.float32([[0, 1, 2], [4, 2, 3]])), vectors(xp, 1, 0)
    y, _, _ = train(x, gamma, zeros, zeros, zeros, eps=0, decay=1)
    check(xp, y, [[-1] * 3, [1] * 3], "float32")
    assert zeros.tolist() == [0] * 3


def test_one_sample_has_no_variance(xp):
    gamma, beta, mean, var = vectors(xp, 2, 7, 0, 1)
    y, _, _ = train(packed(xp, np.float32([[1, 2, 3]])), gamma, beta, mean, var, decay=0.5)
    assert (y.tolist(), mean.tolist(), var.tolist()) == ([[7] * 3], [0.5, 1, 1.5], [0.5] * 3)


# Bad arguments

WINDOW = (2, 2), (2, 2), (0, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, y, v: cudnn.pooling_forward(x, y, *WINDOW, 4), ValueError, "0 for MAX"),
        (lambda x, y, v: cudnn.pooling_forward(x, y[:1], *WINDOW, 0), ValueError, "N and C"),
        (lambda x, y, v: cudnn.pooling_forward(x[0, 0], y, *WINDOW, 0), ValueError, "3 to 5"),
        (lambda x, y, v: cudnn.pooling_forward(x[..., :0], y, *WINDOW, 0), ValueError, "empty"),
        (lambda x, y, v: cudnn.pooling_forward(x.astype("f8"), y, *WINDOW, 0), TypeError, "y is"),
        (lambda x, y, v: cudnn.pooling_forward(x, y, 2, *WINDOW[1:], 0), TypeError, "ksize"),
        (lambda x, y, v: cudnn.pooling_forward(x, y, (2,), *WINDOW[1:], 0), ValueError, "ksize"),
        (lambda x, y, v: cudnn.pooling_forward(x, y, *WINDOW[:2], (0, -1), 0), ValueError, "pad"),
        (lambda x, y, v: cudnn.pooling_backward(x, y, x, *WINDOW, 0), ValueError, "gy has shape"),
        (lambda x, y, v: cudnn.activation_forward(x, IDENTITY), ValueError, "6 for SWISH; not 5"),
        (lambda x, y, v: cudnn.activation_forward(x.astype("i4"), 1), TypeError, "not int32"),
        (lambda x, y, v: cudnn.activation_forward([1.0], 1), TypeError, "CuPy or NumPy"),
        (lambda x, y, v: cudnn.activation_backward(x, x, x[0], 0), ValueError, "gy has shape"),
        (lambda x, y, v: cudnn.activation_backward(x, x, x.astype("f2"), 0), TypeError, "gy is"),
        (lambda x, y, v: cudnn.softmax_forward(x, 1, 3), ValueError, "algorithm"),
        (lambda x, y, v: cudnn.softmax_forward(x, 4, 1), ValueError, "axis"),
        (lambda x, y, v: cudnn.softmax_backward(x, None, 1, 1), TypeError, "gy must be the same"),
        (lambda x, y, v: train(x, v, v, v, v, mean=v), ValueError, "both"),
        (lambda x, y, v: train(x, v, v, v, v[:2]), ValueError, "running_var .* 3 features"),
        (lambda x, y, v: train(x, v, v, v, v, v, y), ValueError, "inv_std has shape"),
        (lambda x, y, v: train(x, v, v, v, v, eps=-1), ValueError, "eps"),
        (lambda x, y, v: train(x[:0], v, v, v, v), ValueError, "empty"),
        (lambda x, y, v: train(v, v, v, v, v), ValueError, "is_for_conv2d"),
        (lambda x, y, v: infer(x, v, 3, 0), ValueError, "cudnn_mode must"),
        (lambda x, y, v: infer(x, v, 1, 2), ValueError, "d_layout must"),
    ],
)
def test_bad_arguments_write_nothing(call, error, message, xp):
    x, y = xp.zeros((2, 3, 4, 4), "float32"), xp.ones((2, 3, 2, 2), "float32")
    v = xp.ones(3, "float32")
    with pytest.raises(error, match=message):
        call(x, y, v)
    assert (host(y) == 1).all()
    assert v.tolist() == [1] * 3


def infer(x, v, mode, d_layout):
    return cudnn.batch_normalization_forward_inference(x, v, v, v, v, 0, True, mode, d_layout)


def test_a_read_only_statistic_leaves_the_other_as_it_was():
    gamma, beta, mean, var = vectors(np, 1, 0, 5, 1)
    var.flags.writeable = False
    with pytest.raises(ValueError, match="running_var is read-only"):
        train(np.ones((2, 3), "float32"), gamma, beta, mean, var)
    assert mean.tolist() == [5] * 3


# Devices, streams and memory


def through_every_layer(xp, x):
    """Return the gradient of a network that has an (N, 3, 4, 4) input, and its running mean."""
    gamma, beta, running_mean, running_var = vectors(xp, 1, 0, 0, 1)
    normal, *saved = train(x, gamma, beta, running_mean, running_var)
    active = cudnn.activation_forward(normal, ELU, 1)
    window = (3, 3), (1, 1), (2, 2), WITHOUT_PAD
    pooled = cudnn.pooling_forward(active, xp.empty((len(x), 3, 6, 6), x.dtype), *window)
    y = cudnn.softmax_forward(pooled, 1, 1)
    gy = cudnn.pooling_backward(active, pooled, cudnn.softmax_backward(y, pooled, 1, 1), *window)
    gy = cudnn.activation_backward(normal, active, gy, ELU, 1)
    gx, _, _ = cudnn.batch_normalization_backward(x, gamma, gy, *saved, 1e-5, True, SPATIAL, False)
    return gx, running_mean


def check_every_layer(xp, x, results):
    with db.options(device="cpu"):
        expected = through_every_layer(np, x)
    for result, wanted in zip(results, expected, strict=True):
        check(xp, result, wanted, "float32", 10)


@pytest.mark.gpu
def test_numpys_arrays_work_beside_a_gpu():
    x = random_array(np.random.default_rng(0), (2, 3, 4, 4))
    with db.options(device="cuda"):
        check_every_layer(np, x, through_every_layer(np, x))


@pytest.mark.gpu
def test_the_work_follows_cupys_stream():
    cupy, rng = pytest.importorskip("cupy"), np.random.default_rng(0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros((2, 3, 4, 4), "float32")
        for _ in range(2):  # the first round compiles, which outlasts the delay
            source = packed(cupy, values := random_array(rng, x.shape))
            hold_up(stream)
            x[...] = source
            check_every_layer(cupy, values, through_every_layer(cupy, x))


@pytest.mark.gpu
def test_all_memory_comes_from_cupys_pool():
    pytest.importorskip("cupy")
    code = """
        import cupy
        import dnnbind as db
        from dnnbind.integrations import cupy as cudnn

        x, y = cupy.ones((8, 3, 4, 4), "float16"), cupy.empty((8, 3, 1, 1), "float16")
        v = cupy.ones(3, "float16")
        _, *saved = cudnn.batch_normalization_forward_training(
            x, v, v, v, v, None, None, 1e-5, 0.9, True, 1, False
        )
        cudnn.batch_normalization_backward(x, v, x, *saved, 1e-5, True, 1, False)
        for mode in (0, 1):
            cudnn.pooling_forward(x, y, (2, 2), (2, 2), (0, 0), mode)
            cudnn.pooling_backward(x, y, y, (2, 2), (2, 2), (0, 0), mode)
        print(db.memory_info().reserved)
    """
    assert script_output(code) == "0"


@needs_cudnn
def test_numpys_arrays_need_no_cupy_on_a_gpu():
    code = """
        import sys
        import numpy as np
        from tests.helpers import mock_driver

        sys.modules["cupy"] = None
        mock_driver.install()
        import dnnbind as db
        from dnnbind.integrations import cupy as cudnn

        with db.options(device="cuda"):
            y = cudnn.softmax_forward(np.ones((2, 3), "float32"), 1, 1)
        print(type(y).__name__, db.memory_info("cuda").reserved > 0)
    """
    assert script_output(code) == "ndarray True"
