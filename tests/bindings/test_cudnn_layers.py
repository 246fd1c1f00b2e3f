"""cuDNN's classic layers, against PyTorch in float64."""

import gc
import inspect
import math
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnbind as db
from dnnbind.bindings import cuda, cudnn
from dnnbind.bindings._owner import live_handles
from tests.helpers.support import FLOATS, as_float64, needs_cudnn, numpy_dtype

pytestmark = needs_cudnn

SHAPE = (4, 8, 5, 6)
BLEND = {"alpha": 2, "beta": 0.5}
# A share of the largest expected value. A gradient starts from a rounded forward result.
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-7}
FORMATS = [(dtype, layout) for dtype in FLOATS for layout in ("NCHW", "NHWC")]
ACTIVATIONS = {
    "SIGMOID": torch.sigmoid,
    "RELU": torch.relu,
    "TANH": torch.tanh,
    "CLIPPED_RELU": lambda x: x.clamp(0, 1.5),
    "ELU": lambda x: functional.elu(x, 1.5),
    "IDENTITY": torch.clone,
    "SWISH": lambda x: x * torch.sigmoid(1.5 * x),
}


class Array(NamedTuple):
    """A descriptor and its memory, as a call takes them."""

    descriptor: cudnn.TensorDescriptor
    memory: Any

    def values(self):
        flat, d = as_float64(self.memory), self.descriptor
        return torch.from_numpy(flat).as_strided(d.shape, d.strides)


def upload(values, dtype="float32", layout="NCHW", kind=cudnn.TensorDescriptor):
    values = as_float64(values.detach())
    flat = (np.moveaxis(values, 1, -1) if layout == "NHWC" else values).ravel()
    memory = db.asarray(flat.astype(numpy_dtype(dtype)), device="cuda")
    return Array(kind(values.shape, dtype, layout), memory)


def noise(shape):
    """Return values that every float type holds exactly."""
    return torch.randn(shape).bfloat16().double()


def distinct(shape):
    """Return exact values with no tie in a channel, and none at an activation's kink."""
    count = math.prod(shape[2:])
    ranks = torch.rand(*shape[:2], count).argsort().reshape(shape).double()
    return (ranks - count // 2 + 0.5) / 8


def unwritten(shape, *how):
    return upload(torch.full(shape, math.nan), *how)


def assert_holds(array, expected):
    expected = expected.detach()
    atol = TOLERANCE[array.descriptor.dtype.name] * float(expected.nan_to_num().abs().max())
    torch.testing.assert_close(array.values(), expected, rtol=0, atol=atol, equal_nan=True)


def check_forward(call, reference, x, *how):
    """Compare ``call(xd, x, yd, y, alpha=, beta=)`` with `reference`."""
    expected = reference(x)
    y = upload(old := noise(expected.shape), *how)
    call(*upload(x, *how), *y, **BLEND)
    assert_holds(y, 2 * expected + 0.5 * old)


def check_backward(call, reference, x, *how, takes_x=True):
    """Compare ``call(yd, y, dyd, dy, xd, x, dxd, dx, alpha=, beta=)`` with autograd."""
    y = reference(x.requires_grad_())
    (expected,) = torch.autograd.grad(y, x, dy := noise(y.shape))
    dx = upload(old := noise(x.shape), *how)
    inputs = [each for values in (y, dy, x)[: 2 + takes_x] for each in upload(values, *how)]
    call(*inputs, *dx, **BLEND)
    assert_holds(dx, 2 * expected + 0.5 * old)


def bound(function, *first, **keywords):
    return lambda *args, **blend: function(*first, *args, **keywords, **blend)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def handle():
    with db.options(device="cuda"), cudnn.Handle() as handle:
        yield handle


# ---- Descriptors


@pytest.mark.parametrize("mode", cudnn.ActivationMode)
def test_an_activation_reads_back(mode):
    for spelling in (mode, mode.name):
        with cudnn.ActivationDescriptor(spelling, 1.5) as ad:
            assert (ad.mode, ad.coef) == (mode, 1.5)


def test_swish_is_silu_by_default():
    assert cudnn.ActivationDescriptor("SWISH").coef == 1


@pytest.mark.parametrize(
    ("shape", "window", "padding", "stride"),
    [
        ((2, 3, 11), 3, 1, 2),
        ((2, 3, 11), (4,), 0, 3),
        ((2, 3, 11, 8), 3, 1, 2),
        ((2, 3, 11, 8), (3, 2), (1, 0), 3),
        ((2, 3, 11, 8, 7), 2, 0, 2),
        ((2, 3, 11, 8, 7), 3, (0, 1, 1), (1, 2, 3)),
    ],
)
def test_the_shape_of_a_pooling(shape, window, padding, stride):
    pool = getattr(functional, f"max_pool{len(shape) - 2}d")
    pd = cudnn.PoolingDescriptor("MAX", window, padding, stride)
    expected = pool(torch.empty(shape), window, stride, padding).shape
    assert pd.output_shape(cudnn.TensorDescriptor(shape)) == expected


def pooled(shape, *arguments):
    return cudnn.PoolingDescriptor("MAX", *arguments).output_shape(cudnn.TensorDescriptor(shape))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: cudnn.ActivationDescriptor("GELU"), ValueError, "SIGMOID, RELU"),
        (lambda: cudnn.ActivationDescriptor(cudnn.PoolingMode.MAX), TypeError, "ActivationMode"),
        (lambda: cudnn.ActivationDescriptor("CLIPPED_RELU", -1), ValueError, "coef"),
        (lambda: cudnn.ActivationDescriptor("ELU", math.nan), ValueError, "coef"),
        (lambda: cudnn.ActivationDescriptor("ELU", "1"), TypeError, "coef"),
        (lambda: cudnn.PoolingDescriptor("MEAN", 2, 0, 2), ValueError, "MAX, AVERAGE"),
        (lambda: pooled(SHAPE, 0, 0, 1), ValueError, "window must be at least 1"),
        (lambda: pooled(SHAPE, 2, -1, 1), ValueError, "padding must be at least 0"),
        (lambda: pooled(SHAPE, 2, 0, 2**32 + 1), ValueError, "32 bits"),
        (lambda: pooled(SHAPE, 2, 2, 1), ValueError, "less than window"),
        (lambda: pooled(SHAPE, (), 0, 1), ValueError, "1 to 3 spatial axes"),
        (lambda: pooled(SHAPE, (2, 2), (0, 0, 0), 1), ValueError, "one entry for each"),
        (lambda: pooled(SHAPE, (2, 2, 2), 0, 1), ValueError, "xd has 2 spatial axes"),
        (lambda: pooled((*SHAPE, 2, 2), 2, 0, 1), ValueError, "xd has 4 spatial axes"),
        (lambda: pooled(SHAPE, 6, 0, 2), ValueError, "larger than xd"),
    ],
)
def test_bad_descriptors(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_closed_pooling_fits_no_rank():
    with cudnn.PoolingDescriptor("MAX", 2, 0, 2) as pd:
        pass
    with pytest.raises(ValueError, match="closed"):
        pd.output_shape(cudnn.TensorDescriptor((1, 1, 4)))


@pytest.mark.parametrize(
    ("setter", "make"),
    [
        ("cudnnSetActivationDescriptor", lambda: cudnn.ActivationDescriptor("RELU")),
        ("cudnnSetActivationDescriptorSwishBeta", lambda: cudnn.ActivationDescriptor("SWISH")),
        ("cudnnSetPoolingNdDescriptor", lambda: cudnn.PoolingDescriptor("MAX", 2, 0, 2)),
    ],
)
def test_a_setter_that_fails_leaks_nothing(setter, make, monkeypatch):
    def count():
        gc.collect()
        return {kind: n for kind, n in live_handles().items() if kind.endswith("Descriptor")}

    before = count()
    monkeypatch.setattr(cudnn.raw, setter, db.check_cudnn(lambda *_: 2000))
    with pytest.raises(db.CudnnError):
        make()
    assert count() == before


# ---- Bad calls. Descriptors are checked before memory and the handle, so these need no GPU.


def described(shape=SHAPE, *args, **keywords):
    return lambda: cudnn.TensorDescriptor(shape, *args, **keywords)


def good_arguments(name):
    """Return all arguments of a call that is right, but for its host memory and its handle."""
    channels = described((1, 8, 1, 1))
    makers = {
        "handle": lambda: None,
        "ad": lambda: cudnn.ActivationDescriptor("RELU"),
        "pd": lambda: cudnn.PoolingDescriptor("MAX", 3, 1, 1),
        "wd": lambda: cudnn.FilterDescriptor((8, 8, 1, 1)),
        "cd": cudnn.ConvolutionDescriptor,
        **dict.fromkeys(("sd", "bd", "dbd"), channels),
        **dict.fromkeys(("xd", "yd", "zd", "dxd", "dyd"), described()),
    }
    return {
        each.name: makers.get(each.name, lambda: np.zeros(SHAPE, "float32"))()
        for each in inspect.signature(getattr(cudnn, name)).parameters.values()
        if each.kind is each.POSITIONAL_OR_KEYWORD
    }


TRAINING, INFERENCE = (f"batch_normalization_forward_{each}" for each in ("training", "inference"))
NORM_BACKWARD, FUSED = "batch_normalization_backward", "convolution_bias_activation_forward"
NHWC, HALF = described(layout="NHWC"), described(dtype="float16")
SMALL, GAPS = described((4, 8, 5, 5)), described(strides=(480, 60, 12, 2))
SAMPLE, SINGLE = described((1, 8, 5, 6)), described((1, 8, 1, 1))
SHARED = np.zeros(2 * math.prod(SHAPE), "float32")
BAD_CALLS = [
    ("activation_forward", {"ad": "RELU"}, TypeError, "ad must be a cudnn.ActivationDescriptor"),
    ("activation_forward", {"xd": cudnn.ConvolutionDescriptor}, TypeError, "xd must be a cudnn.T"),
    ("activation_forward", {"xd": described(dtype="int32")}, TypeError, "xd is int32"),
    ("activation_forward", {"yd": HALF}, TypeError, "yd is float16, but must be float32 like xd"),
    ("activation_forward", {"yd": SMALL}, ValueError, "yd has shape"),
    ("activation_forward", {"xd": described(strides=(240, -30, 6, 1))}, ValueError, "negative"),
    ("activation_forward", {"yd": described(strides=(1, 1, 1, 1))}, ValueError, "y is written"),
    ("activation_forward", {"x": SHARED, "y": SHARED[1:]}, ValueError, "y overlaps x"),
    ("activation_forward", {"x": SHARED[1:], "y": SHARED}, ValueError, "y overlaps x"),
    ("activation_forward", {"x": SHARED, "y": SHARED, "yd": NHWC}, ValueError, "y overlaps x"),
    ("activation_forward", {"x": SHARED[:10]}, ValueError, "x has 40 bytes, but 3840"),
    ("activation_forward", {"alpha": "1"}, TypeError, "alpha must be a real number"),
    ("activation_backward", {"xd": NHWC}, ValueError, "xd has strides"),
    ("activation_backward", {"xd": SMALL}, ValueError, "xd has shape"),
    ("pooling_forward", {"yd": SMALL}, ValueError, "output_shape"),
    ("pooling_forward", {"yd": HALF}, TypeError, "yd is float16"),
    ("pooling_forward", {"x": SHARED, "y": SHARED}, ValueError, "y overlaps x"),
    ("pooling_backward", {"yd": SMALL, "dyd": SMALL}, ValueError, "output_shape"),
    ("pooling_backward", {"dyd": NHWC}, ValueError, "dyd has strides"),
    ("pooling_backward", {"dxd": SMALL}, ValueError, "dxd has shape"),
    ("softmax_forward", {"mode": "ROW"}, ValueError, "INSTANCE, CHANNEL"),
    ("softmax_forward", {"log": "no"}, TypeError, "log"),
    ("softmax_forward", {"yd": SMALL}, ValueError, "yd has shape"),
    ("softmax_forward", {"mode": "INSTANCE", "yd": NHWC}, ValueError, "yd has strides"),
    ("softmax_forward", {"mode": "INSTANCE", "xd": GAPS, "yd": GAPS}, ValueError, "without gaps"),
    ("softmax_backward", {"dyd": NHWC}, ValueError, "dyd has strides"),
    (TRAINING, {"xd": HALF, "yd": HALF, "sd": HALF}, TypeError, "must be float32 for float16"),
    (TRAINING, {"sd": described((1, 4, 1, 1))}, ValueError, "sd has shape"),
    (TRAINING, {"sd": described((1, 8, 1, 1), strides=(16, 2, 1, 1))}, ValueError, "packed"),
    (TRAINING, {"running_var": None}, ValueError, "both running_mean and running_var"),
    (TRAINING, {"saved_mean": None}, ValueError, "both saved_mean and saved_inv_std"),
    (TRAINING, {"running_mean": SHARED, "saved_mean": SHARED}, ValueError, "overlaps"),
    (TRAINING, {"xd": SINGLE, "yd": SINGLE}, ValueError, "no unbiased variance"),
    (TRAINING, {"eps": -1e-5}, ValueError, "eps"),
    (TRAINING, {"momentum": 1.5}, ValueError, "momentum"),
    (INFERENCE, {"yd": NHWC}, ValueError, "yd has strides"),
    (INFERENCE, {"eps": math.nan}, ValueError, "eps"),
    (INFERENCE, {"mode": "PER_ACTIVATION"}, ValueError, "sd has shape"),
    (INFERENCE, {"mode": 0, "sd": SAMPLE, "xd": NHWC, "yd": NHWC}, ValueError, "packed NCHW"),
    (NORM_BACKWARD, {"dyd": NHWC}, ValueError, "dyd has strides"),
    (NORM_BACKWARD, {"dscale": SHARED, "dbias": SHARED}, ValueError, "dbias overlaps dscale"),
    (FUSED, {"yd": SMALL}, ValueError, "output_shape"),
    (FUSED, {"bd": SAMPLE}, ValueError, "bd has shape"),
    (FUSED, {"bd": described((1, 8, 1, 1), "float16")}, TypeError, "bd is float16"),
    (FUSED, {"zd": NHWC}, ValueError, "zd has strides"),
    (FUSED, {"z": None, "beta": 1}, ValueError, "there is no z"),
    (FUSED, {"x": SHARED, "y": SHARED}, ValueError, "y overlaps x"),
    (FUSED, {"cd": lambda: cudnn.ConvolutionDescriptor(dtype="f8")}, TypeError, "make cd with"),
    (
        FUSED,
        {"ad": lambda: cudnn.ActivationDescriptor("IDENTITY"), "algorithm": "GEMM"},
        ValueError,
        "needs algorithm IMPLICIT_PRECOMP_GEMM",
    ),
    ("convolution_backward_bias", {"dbd": SAMPLE}, ValueError, "dbd has shape"),
    ("convolution_backward_bias", {"dyd": described(dtype="bfloat16")}, TypeError, "bfloat16"),
    ("transform_tensor", {"yd": SMALL}, ValueError, "yd has shape"),
    ("transform_tensor", {"yd": described(dtype="float64")}, TypeError, "float64 is not converted"),
    ("transform_tensor", {"x": SHARED, "y": SHARED}, ValueError, "y overlaps x"),
]


@pytest.mark.parametrize(("name", "changes", "error", "words"), BAD_CALLS)
def test_bad_calls(name, changes, error, words):
    made = {key: value() if callable(value) else value for key, value in changes.items()}
    with pytest.raises(error, match=words):
        getattr(cudnn, name)(**good_arguments(name) | made)


@pytest.mark.parametrize("name", sorted({name for name, *_ in BAD_CALLS}))
def test_each_memory_and_the_handle_are_checked(name, monkeypatch):
    good = good_arguments(name)
    memory = {key: value for key, value in good.items() if isinstance(value, np.ndarray)}
    on_gpu = {array.ctypes.data: 0 for array in memory.values()}
    monkeypatch.setattr(cuda._memory, "pointer_device", on_gpu.get)
    for key, array in memory.items():
        with pytest.raises(ValueError, match=f"^{key} is not GPU memory"):
            getattr(cudnn, name)(**good | {key: array.copy()})
        with pytest.raises(ValueError, match=f"^{key} has 28 bytes"):
            getattr(cudnn, name)(**good | {key: array.ravel()[:7]})
    with pytest.raises(TypeError, match=r"must be a cudnn\.Handle"):
        getattr(cudnn, name)(**good)


# ---- Activations, pooling and softmax

ACTIVATION_CASES = [
    *((mode, "float32", "NCHW") for mode in ACTIVATIONS),
    *(("TANH", *each) for each in FORMATS if each != ("float32", "NCHW")),
]
POOLING_CASES = [
    *((mode.name, SHAPE, "float32", "NCHW") for mode in cudnn.PoolingMode),
    *(("MAX", SHAPE, *each) for each in FORMATS if each != ("float32", "NCHW")),
    ("AVERAGE_COUNT_EXCLUDE_PADDING", SHAPE, "float16", "NHWC"),
    ("MAX", (2, 3, 11), "float32", "NHWC"),
    ("AVERAGE_COUNT_INCLUDE_PADDING", (2, 3, 4, 5, 3), "float32", "NCHW"),
]
SOFTMAX_CASES = [
    *(("CHANNEL", False, SHAPE, *each) for each in FORMATS),
    ("CHANNEL", True, SHAPE, "float32", "NHWC"),
    ("CHANNEL", False, (2, 3, 11), "float32", "NCHW"),
    ("INSTANCE", False, SHAPE, "float32", "NHWC"),
    ("INSTANCE", True, SHAPE, "float64", "NCHW"),
]


def pooling(mode):
    """Return PyTorch's pooling with a window of 3, a padding of 1 and a stride of 2."""
    if mode.startswith("MAX"):
        return lambda x: getattr(functional, f"max_pool{x.ndim - 2}d")(x, 3, 2, 1)
    counted = {"count_include_pad": "INCLUDE" in mode}
    return lambda x: getattr(functional, f"avg_pool{x.ndim - 2}d")(x, 3, 2, 1, **counted)


def softmax(mode, log):
    function = torch.log_softmax if log else torch.softmax
    return lambda x: function(x.flatten(1) if mode == "INSTANCE" else x, 1).reshape(x.shape)


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "dtype", "layout"), ACTIVATION_CASES)
def test_activation_forward(mode, dtype, layout, handle):
    call = bound(cudnn.activation_forward, handle, cudnn.ActivationDescriptor(mode, 1.5))
    check_forward(call, ACTIVATIONS[mode], distinct(SHAPE), dtype, layout)


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "dtype", "layout"), ACTIVATION_CASES)
def test_activation_backward(mode, dtype, layout, handle):
    call = bound(cudnn.activation_backward, handle, cudnn.ActivationDescriptor(mode, 1.5))
    check_backward(call, ACTIVATIONS[mode], distinct(SHAPE), dtype, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["RELU", "IDENTITY"])
def test_an_activation_in_place(mode, handle):
    x = upload(values := noise((2, 3, 11)))
    cudnn.activation_forward(handle, cudnn.ActivationDescriptor(mode), *x, *x, **BLEND)
    assert_holds(x, 2 * ACTIVATIONS[mode](values) + 0.5 * values)


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "shape", "dtype", "layout"), POOLING_CASES)
def test_pooling_forward(mode, shape, dtype, layout, handle):
    call = bound(cudnn.pooling_forward, handle, cudnn.PoolingDescriptor(mode, 3, 1, 2))
    check_forward(call, pooling(mode), distinct(shape), dtype, layout)


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "shape", "dtype", "layout"), POOLING_CASES)
def test_pooling_backward(mode, shape, dtype, layout, handle):
    call = bound(cudnn.pooling_backward, handle, cudnn.PoolingDescriptor(mode, 3, 1, 2))
    check_backward(call, pooling(mode), distinct(shape), dtype, layout)


@pytest.mark.gpu
def test_the_gradient_of_an_average_needs_neither_x_nor_y(handle):
    mode = "AVERAGE_COUNT_EXCLUDE_PADDING"
    pd = cudnn.PoolingDescriptor(mode, 3, 1, 2)

    def call(yd, y, dyd, dy, xd, x, dxd, dx, **factors):
        cudnn.pooling_backward(handle, pd, yd, None, dyd, dy, None, None, dxd, dx, **factors)

    check_backward(call, pooling(mode), distinct(SHAPE), "float32", "NCHW")


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "log", "shape", "dtype", "layout"), SOFTMAX_CASES)
def test_softmax_forward(mode, log, shape, dtype, layout, handle):
    call = bound(cudnn.softmax_forward, handle, mode=mode, log=log)
    check_forward(call, softmax(mode, log), noise(shape), dtype, layout)


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "log", "shape", "dtype", "layout"), SOFTMAX_CASES)
def test_softmax_backward(mode, log, shape, dtype, layout, handle):
    call = bound(cudnn.softmax_backward, handle, mode=mode, log=log)
    check_backward(call, softmax(mode, log), noise(shape), dtype, layout, takes_x=False)


@pytest.mark.gpu
def test_softmax_of_large_values_in_place(handle):
    x = upload(values := 512 * noise(SHAPE))
    cudnn.softmax_forward(handle, *x, *x)
    assert_holds(x, values.softmax(1))


def layer(name, handle):
    """Return a forward call that takes ``xd, x, yd, y``, and PyTorch's."""
    relu, pd = cudnn.ActivationDescriptor("RELU"), cudnn.PoolingDescriptor("MAX", 3, 1, 2)
    return {
        "relu": (bound(cudnn.activation_forward, handle, relu), torch.relu),
        "max_pool": (bound(cudnn.pooling_forward, handle, pd), pooling("MAX")),
        "softmax": (bound(cudnn.softmax_forward, handle), softmax("CHANNEL", log=False)),
    }[name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["relu", "max_pool"])
def test_nan_propagates(name, handle):
    (call, reference), x = layer(name, handle), noise(SHAPE)
    x[1, 2, 3, 3] = math.nan
    check_forward(call, reference, x)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["relu", "max_pool", "softmax"])
def test_the_result_may_have_another_layout(name, handle):
    (call, reference), x = layer(name, handle), noise(SHAPE)
    call(*upload(x), *(y := unwritten(reference(x).shape, "float32", "NHWC")))
    assert_holds(y, reference(x))


# ---- Batch normalisation

NORM_CASES = [
    *(("SPATIAL", SHAPE, *each) for each in FORMATS),
    ("SPATIAL", (4, 3, 11), "float32", "NCHW"),
    ("SPATIAL", (2, 3, 4, 5, 3), "float32", "NCHW"),
    ("SPATIAL_PERSISTENT", SHAPE, "float16", "NHWC"),
    ("PER_ACTIVATION", (8, 3, 2, 5), "float32", "NCHW"),
]
EPS = 0.125


class Norm:
    """A batch, its parameters and statistics, and PyTorch's result in training."""

    def __init__(self, mode, shape, dtype):
        self.axes = (0,) if mode == "PER_ACTIVATION" else (0, *range(2, len(shape)))
        self.x = x = noise(shape).requires_grad_()
        self.mean, self.var = x.mean(self.axes, True), x.var(self.axes, False, True)
        self.inv_std = (self.var + EPS).rsqrt()
        self.scale, self.bias = (noise(self.mean.shape).requires_grad_() for _ in range(2))
        columns = x.reshape(len(x), self.mean.numel(), -1)
        affine = self.scale.flatten(), self.bias.flatten()
        self.y = functional.batch_norm(columns, None, None, *affine, True, eps=EPS).reshape(shape)
        self.dtype = "float64" if dtype == "float64" else "float32"

    def upload(self, *parameters):
        """Return the arrays, and the descriptor and memory that a call takes for them."""
        arrays = [upload(values, self.dtype) for values in parameters]
        return arrays, (arrays[0].descriptor, *(array.memory for array in arrays))


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "shape", "dtype", "layout"), NORM_CASES)
def test_batch_norm_training(mode, shape, dtype, layout, handle):
    norm, old = Norm(mode, shape, dtype), noise(shape)
    mean, var = noise(norm.mean.shape), noise(norm.mean.shape).abs()
    arrays, parameters = norm.upload(norm.scale, norm.bias, mean, var, mean * 0, mean * 0)
    x, y = upload(norm.x, dtype, layout), upload(old, dtype, layout)
    cudnn.batch_normalization_forward_training(
        handle, *x, *y, *parameters, mode=mode, momentum=0.25, eps=EPS, **BLEND
    )
    assert_holds(y, 2 * norm.y + 0.5 * old)
    running = mean.lerp(norm.mean, 0.25), var.lerp(norm.x.var(norm.axes, True, True), 0.25)
    for array, expected in zip(arrays[2:], (*running, norm.mean, norm.inv_std), strict=True):
        assert_holds(array, expected)


@pytest.mark.gpu
def test_batch_norm_training_without_statistics(handle):
    norm, y = Norm("SPATIAL", SHAPE, "float32"), unwritten(SHAPE)
    _, parameters = norm.upload(norm.scale, norm.bias)
    cudnn.batch_normalization_forward_training(handle, *upload(norm.x), *y, *parameters, eps=EPS)
    assert_holds(y, norm.y)


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "shape", "dtype", "layout"), NORM_CASES)
def test_batch_norm_inference(mode, shape, dtype, layout, handle):
    norm = Norm(mode, shape, dtype)
    _, parameters = norm.upload(norm.scale, norm.bias, norm.mean, norm.var)

    def call(*data, **blend):
        cudnn.batch_normalization_forward_inference(
            handle, *data, *parameters, mode=mode, eps=EPS, **blend
        )

    check_forward(call, lambda _: norm.y, norm.x, dtype, layout)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "shape", "dtype", "layout", "saved"),
    [*((*case, True) for case in NORM_CASES), ("SPATIAL", SHAPE, "float32", "NCHW", False)],
)
def test_batch_norm_backward(mode, shape, dtype, layout, saved, handle):
    norm, dy = Norm(mode, shape, dtype), noise(shape)
    gradients = torch.autograd.grad(norm.y, (norm.x, norm.scale, norm.bias), dy)
    old = [noise(gradient.shape) for gradient in gradients]
    statistics = (norm.mean, norm.inv_std) if saved else ()
    (_, dscale, dbias, *_), parameters = norm.upload(norm.scale, *old[1:], *statistics)
    x, dy, dx = (upload(values, dtype, layout) for values in (norm.x, dy, old[0]))
    blend = BLEND | {"param_alpha": 3, "param_beta": -1}
    cudnn.batch_normalization_backward(
        handle, *x, *dy, *dx, *parameters, mode=mode, eps=EPS, **blend
    )
    assert_holds(dx, 2 * gradients[0] + 0.5 * old[0])
    assert_holds(dscale, 3 * gradients[1] - old[1])
    assert_holds(dbias, 3 * gradients[2] - old[2])


# ---- Biases and transforms


def fused(handle, mode, dtype="float32", layout="NCHW"):
    """Return a call that takes `z` and `y`, and PyTorch's convolution and bias."""
    x, w, b = noise(SHAPE), noise((8, 8, 3, 3)) / 8, noise((1, 8, 1, 1))
    inputs = *upload(x, dtype, layout), *upload(w, dtype, layout, cudnn.FilterDescriptor)
    cd, ad = cudnn.ConvolutionDescriptor(1, dtype=dtype), cudnn.ActivationDescriptor(mode, 1.5)
    bias = upload(b, dtype)

    def call(z, y, **keywords):
        cudnn.convolution_bias_activation_forward(
            handle, *inputs, cd, *z, *bias, ad, *y, **keywords
        )

    return call, torch.conv2d(x, w, padding=1), b


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "dtype", "layout"),
    [
        *((mode, "float32", "NCHW") for mode in ACTIVATIONS),
        ("RELU", "float32", "NHWC"),
        ("RELU", "float64", "NCHW"),
        ("RELU", "float16", "NCHW"),
        ("IDENTITY", "float16", "NHWC"),
        ("RELU", "bfloat16", "NHWC"),
    ],
)
def test_fused_convolution(mode, dtype, layout, handle):
    (call, product, b), z = fused(handle, mode, dtype, layout), noise(SHAPE)
    call(upload(z, dtype, layout), y := unwritten(SHAPE, dtype, layout), **BLEND)
    assert_holds(y, ACTIVATIONS[mode](2 * product + 0.5 * z + b))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "layout"), [("float32", "NCHW"), ("float16", "NHWC")])
def test_fused_convolution_without_z_does_not_read_y(dtype, layout, handle):
    call, product, b = fused(handle, "IDENTITY", dtype, layout)
    call((None, None), y := unwritten(SHAPE, dtype, layout))
    assert_holds(y, product + b)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("z_is_y", "beta", "factor"), [(False, None, 1), (True, None, 0), (True, 2, 2)]
)
def test_the_factor_of_z(z_is_y, beta, factor, handle):
    (call, product, b), z = fused(handle, "RELU"), upload(old := noise(SHAPE))
    call(z, y := z if z_is_y else unwritten(SHAPE), beta=beta)
    assert_holds(y, torch.relu(product + factor * old + b))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "layout"), [each for each in FORMATS if each[0] != "bfloat16"])
def test_backward_bias(dtype, layout, handle):
    call = bound(cudnn.convolution_backward_bias, handle)
    check_forward(call, lambda dy: dy.sum((0, 2, 3), True), noise(SHAPE), dtype, layout)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "target"),
    [*((dtype, dtype) for dtype in FLOATS), ("float32", "float16"), ("int8", "float32")],
)
def test_transform_tensor(source, target, handle):
    x, old = (16 * noise(SHAPE)).round(), noise(SHAPE)
    cudnn.transform_tensor(handle, *upload(x, source), *(y := upload(old, target, "NHWC")), **BLEND)
    assert_holds(y, 2 * x + 0.5 * old)


@pytest.mark.gpu
def test_layers_are_captured(handle):
    call, product, b = fused(handle, "TANH")
    pool, reference = layer("max_pool", handle)
    expected = reference(torch.tanh(product + b))
    y, result = unwritten(SHAPE), unwritten(expected.shape)

    def record():
        call((None, None), y)
        pool(*y, *result)

    db.synchronize()
    handle.set_stream(stream := cuda.Stream())
    graph = cuda.Graph(record, stream)
    assert result.values().isnan().all()
    graph.launch(stream)
    stream.synchronize()
    assert_holds(result, expected)


@pytest.mark.gpu
def test_a_layer_is_not_left_out_of_a_capture(handle):
    x = upload(noise(SHAPE))
    with pytest.raises(db.NotSupportedError, match="left out of the graph"):
        db.capture(lambda _: cudnn.softmax_forward(handle, *x, *x), db.zeros(1))
