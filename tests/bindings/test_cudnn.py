"""cuDNN's classic API."""

import copy
import gc

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind.bindings import cuda, cudnn
from dnnbind.bindings._owner import release_dropped
from dnnbind.bindings.cudnn import raw
from tests.helpers.support import (
    FLOATS,
    TOLERANCE,
    as_float64,
    needs_cudnn,
    random_array,
    reference_gradients,
    row,
)

pytestmark = needs_cudnn


@pytest.fixture
def handle():
    with db.options(device="cuda"), cudnn.Handle() as handle:
        yield handle


def descriptors(x, w, y, layout="NCHW", **keywords):
    return (
        cudnn.TensorDescriptor(x.shape, x.dtype, layout),
        cudnn.FilterDescriptor(w.shape, w.dtype, layout),
        cudnn.ConvolutionDescriptor(dtype=x.dtype, **keywords),
        cudnn.TensorDescriptor(y.shape, y.dtype, layout),
    )


def test_version():
    assert 90000 <= cudnn.version() < 100000


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", db.Layout)
@pytest.mark.parametrize("kind", [cudnn.TensorDescriptor, cudnn.FilterDescriptor])
def test_descriptors_read_back(kind, layout, dtype):
    order = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    like = torch.empty((2, 3, 4, 5), dtype=getattr(torch, dtype), memory_format=order)
    with kind((2, 3, 4, 5), dtype, layout) as d:
        assert (d.shape, d.strides, d.nbytes, d.dtype) == (
            like.shape,
            like.stride(),
            like.nbytes,
            dtype,
        )


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((cudnn.TensorDescriptor, dtype) for dtype in ("int8", "uint8", "int32")),
        *((cudnn.FilterDescriptor, dtype) for dtype in ("int8", "uint8")),
    ],
)
def test_descriptors_of_integers(kind, dtype):
    d = kind((2, 3, 4, 5), dtype)
    assert (d.dtype, d.nbytes) == (dtype, np.empty(d.shape, dtype).nbytes)


def test_convolutions_refuse_integers():
    xd, wd = (
        cudnn.TensorDescriptor((1, 4, 1, 1), "int8"),
        cudnn.FilterDescriptor((4, 4, 1, 1), "i1"),
    )
    with pytest.raises(TypeError, match="use an OperationGraph"):
        cudnn.convolution_forward(None, xd, 0, wd, 0, cudnn.ConvolutionDescriptor(), xd, 0)


def test_strided_descriptor_spans_its_gaps():
    d = cudnn.TensorDescriptor((1, 1, 2, 3), strides=(16, 16, 8, 1))
    assert (d.strides, d.nbytes) == ((16, 16, 8, 1), 44)


def test_output_shape():
    xd, wd = cudnn.TensorDescriptor((2, 6, 17, 20)), cudnn.FilterDescriptor((4, 3, 3, 2))
    cd = cudnn.ConvolutionDescriptor.from_param(db.Conv2dParam(1, 2, 2, 3, 3, 1), groups=2)
    x, w = torch.empty(xd.shape), torch.empty(wd.shape)
    assert cd.output_shape(xd, wd) == torch.conv2d(x, w, None, (3, 1), (1, 2), (2, 3), 2).shape
    with pytest.raises(db.CudnnError, match="BAD_PARAM"):
        cd.output_shape(cudnn.TensorDescriptor((2, 6, 2, 20)), wd)


def test_ints_and_defaults_fit_three_axes():
    xd, wd = cudnn.TensorDescriptor((1, 1, 8, 8, 8)), cudnn.FilterDescriptor((2, 1, 3, 3, 3))
    cd = cudnn.ConvolutionDescriptor(padding=(0, 1, 2), stride=2)
    assert cd.output_shape(xd, wd) == (1, 2, 3, 4, 5)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: cudnn.TensorDescriptor((1, 1, 1, 2**32 + 1)), ValueError),
        (lambda: cudnn.TensorDescriptor((1, 1, 1, 1), strides=(1, 1)), ValueError),
        (lambda: cudnn.TensorDescriptor((1, 1, 1, 1), "int64"), TypeError),
        (lambda: cudnn.TensorDescriptor((1, 1, 1, 1), "float8_e4m3fn"), TypeError),
        (lambda: cudnn.FilterDescriptor((1, 1, 1, 1), "int32"), TypeError),
        (lambda: cudnn.TensorDescriptor((1, 1, 1, -1)), db.CudnnError),
        (lambda: cudnn.FilterDescriptor((1, 1, 1, 1), layout="HWCN"), ValueError),
        (lambda: cudnn.ConvolutionDescriptor(padding=(0, 0, 0), stride=(2, 2)), ValueError),
        (lambda: copy.copy(cudnn.ConvolutionDescriptor()), TypeError),
    ],
)
def test_bad_descriptors(make, error):
    with pytest.raises(error):
        make()


def test_each_descriptor_is_destroyed_once(monkeypatch):
    destroyed, destroy = [], raw.cudnnDestroyTensorDescriptor
    gc.collect()
    monkeypatch.setattr(raw, "cudnnDestroyTensorDescriptor", lambda p: destroyed.append(destroy(p)))
    with cudnn.TensorDescriptor((1, 1, 1, 1)) as closed:
        closed.close()
    cudnn.TensorDescriptor((1, 1, 1, 1))
    with pytest.raises(db.CudnnError):
        cudnn.TensorDescriptor((1, 1, 1, -1))
    with pytest.raises(ValueError, match="closed"):
        _ = closed.shape
    del closed
    gc.collect()
    release_dropped()
    assert len(destroyed) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_alpha_and_beta_have_the_right_c_type(dtype, handle):
    x, w, y = (db.asarray(row(values, dtype)) for values in ([1, 2, 3], [1, 10], [4, 8]))
    xd, wd, cd, yd = descriptors(x, w, y)
    cudnn.convolution_forward(handle, xd, x, wd, w, cd, yd, y, alpha=2, beta=0.5)
    assert y.tolist() == [[[[44, 68]]]]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_add_tensor(dtype, handle):
    b, y = db.asarray(row([3], dtype)), db.asarray(row([4, 8], dtype))
    bd, yd = (cudnn.TensorDescriptor(t.shape, dtype) for t in (b, y))
    cudnn.add_tensor(handle, bd, b, yd, y, alpha=2)
    assert y.tolist() == [[[[10, 14]]]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "layout"),
    # The classic API has no gradients for float64 in NHWC.
    [
        ("float16", "NCHW"),
        ("float16", "NHWC"),
        ("float32", "NCHW"),
        ("float32", "NHWC"),
        ("float64", "NCHW"),
    ],
)
def test_three_convolutions_match_autograd(dtype, layout, handle):
    rng = np.random.default_rng(0)
    arrays = [random_array(rng, s, dtype) for s in ((2, 32, 9, 9), (32, 16, 3, 3), (2, 32, 5, 9))]
    inputs = [torch.tensor(as_float64(array), requires_grad=True) for array in arrays[:2]]
    forward = torch.conv2d(*inputs, None, (2, 1), 1, 1, 2)
    gradients = torch.autograd.grad(forward, inputs, torch.tensor(as_float64(arrays[2])))

    x, w, dy = (db.asarray(array).to(layout=layout) for array in arrays)
    dx, dw, y = (t.clone().fill(np.nan) for t in (x, w, dy))
    xd, wd, cd, yd = descriptors(x, w, y, layout, padding=(1, 1), stride=(2, 1), groups=2)
    cudnn.convolution_forward(handle, xd, x, wd, w, cd, yd, y)
    cudnn.convolution_backward_data(handle, wd, w, yd, dy, cd, xd, dx)
    cudnn.convolution_backward_filter(handle, xd, x, yd, dy, cd, wd, dw)
    for actual, expected in zip((y, dx, dw), (forward.detach(), *gradients), strict=True):
        atol = TOLERANCE[dtype] * float(expected.abs().max())
        np.testing.assert_allclose(as_float64(actual), expected.numpy(), rtol=0, atol=atol)


@pytest.mark.gpu
def test_every_algorithm_found_runs_in_float32(handle):
    x, w = db.full((1, 32, 8, 8), [2048, 2049] * 4), db.full((32, 32, 1, 2), [-1, 1])
    y = db.empty((1, 32, 8, 7))
    xd, wd, cd, yd = all_four = descriptors(x, w, y)
    found = cudnn.find_forward_algorithms(handle, *all_four)
    assert 0 < found[0].time_ms <= found[-1].time_ms
    for algorithm, _, nbytes in found:
        assert cudnn.forward_workspace_size(handle, *all_four, algorithm.name) == nbytes
        keywords = {"algorithm": algorithm, "workspace": cuda.malloc(nbytes)}
        cudnn.convolution_forward(handle, xd, x, wd, w, cd, yd, y.fill(np.nan).ptr, **keywords)
        np.testing.assert_allclose(y.numpy()[0, 0, 0], [32, -32, 32, -32, 32, -32, 32], atol=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("gradient", ["data", "filter"])
def test_every_algorithm_found_for_a_gradient_runs(gradient, handle):
    rng = np.random.default_rng(0)
    arrays = [random_array(rng, shape) for shape in ((2, 8, 9, 9), (16, 8, 3, 3), (2, 16, 9, 9))]
    expected = reference_gradients(*arrays, padding=1)[gradient == "filter"]
    x, w, dy = map(db.asarray, arrays)
    xd, wd, cd, yd = descriptors(x, w, dy, padding=1)
    (first_d, first), (result_d, result) = ((wd, w), (xd, x))[:: 1 if gradient == "data" else -1]
    found = getattr(cudnn, f"find_backward_{gradient}_algorithms")(
        handle, first_d, yd, cd, result_d
    )
    assert 0 < found[0].time_ms <= found[-1].time_ms
    for algorithm, _, nbytes in found:
        keywords = {"algorithm": algorithm, "workspace": cuda.malloc(nbytes)}
        getattr(cudnn, f"convolution_backward_{gradient}")(
            handle, first_d, first, yd, dy, cd, result_d, result.fill(np.nan), **keywords
        )
        atol = 1e-3 * np.abs(expected).max()  # FFT and Winograd are among them
        np.testing.assert_allclose(result.numpy(), expected, atol=atol, err_msg=algorithm.name)


@pytest.mark.gpu
def test_bad_memory_is_refused_before_the_launch(handle):
    x, w, y = db.zeros((1, 1, 1, 3)), db.zeros((1, 1, 1, 2)), db.zeros((1, 1, 1, 2))
    xd, wd, cd, yd = descriptors(x, w, y)
    for bad, words in ((x.to("cpu"), "not GPU memory"), (w, "8 bytes, but 12")):
        with pytest.raises(ValueError, match=words):
            cudnn.convolution_forward(handle, xd, bad, wd, w, cd, yd, y)
    with_gaps = cudnn.TensorDescriptor(x.shape, strides=(6, 6, 6, 2))
    with pytest.raises(ValueError, match="12 bytes, but 20"):
        cudnn.add_tensor(handle, with_gaps, x, xd, x)
    with pytest.raises(ValueError, match="IMPLICIT_GEMM"):
        cudnn.convolution_forward(handle, xd, x, wd, w, cd, yd, y, algorithm="FASTEST")
    half = cudnn.ConvolutionDescriptor(dtype="float16")
    with pytest.raises(TypeError, match="make cd with dtype='float32'"):
        cudnn.convolution_forward(handle, xd, x, wd, w, half, yd, y)


@pytest.mark.gpu
def test_a_borrowed_handle_outlives_its_wrapper(handle):
    stream = db.Stream()
    with cudnn.Handle.borrow(handle.ptr) as borrowed:
        borrowed.set_stream(stream)
    y = db.full((1, 1, 1, 1), 2, stream=stream)
    yd = cudnn.TensorDescriptor(y.shape)
    cudnn.add_tensor(handle, yd, y.clone(), yd, y)
    assert y.item() == 4
