"""C programs, ported call by call to the raw modules. All their work is on the default stream."""

import contextlib
import itertools
from ctypes import byref, c_double, c_float, c_int, c_size_t, c_uint64, c_void_p, sizeof

import numpy as np
import pytest
import torch
from scipy import linalg, stats
from torch.nn import functional

import dnnbind as db
from dnnbind.bindings.cublas import raw as cublas
from dnnbind.bindings.cublaslt import raw as lt
from dnnbind.bindings.cudnn import raw as cudnn
from dnnbind.bindings.curand import raw as curand
from tests.helpers.support import needs_cudnn

pytestmark = needs_cudnn


@pytest.fixture
def create():
    """Return a function that calls a library's Create, and its Destroy when the test ends."""
    with contextlib.ExitStack() as stack:

        def create(library, name, *args):
            handle = c_void_p()
            getattr(library, name)(byref(handle), *args)
            destroy = name.replace("Create", "Destroy").removesuffix("Host")
            stack.callback(getattr(library, destroy), handle)
            return handle

        yield create


def upload(values, dtype=None):
    return db.asarray(np.ascontiguousarray(values, dtype), device="cuda")


def zeros(shape, dtype):
    return db.zeros(shape, dtype=dtype, device="cuda")


def scratch(size):
    return zeros(max(size.value, 1), "uint8")


def describe_tensor(create, data_type, a, b, c):
    descriptor = create(cudnn, "cudnnCreateTensorDescriptor")
    cudnn.cudnnSetTensorNdDescriptor(descriptor, data_type, 3, [a, b, c], [b * c, c, 1])
    return descriptor


# ---- An LSTM

STEPS, BATCH, INPUTS, HIDDEN, LAYERS = 7, 3, 5, 8, 2
STATE = LAYERS, BATCH, HIDDEN


def describe_lstm(create, dropout):
    rnn = create(cudnn, "cudnnCreateRNNDescriptor")
    cudnn.cudnnSetRNNDescriptor_v8(
        rnn,
        cudnn.CUDNN_RNN_ALGO_STANDARD,
        cudnn.CUDNN_LSTM,
        cudnn.CUDNN_RNN_DOUBLE_BIAS,
        cudnn.CUDNN_UNIDIRECTIONAL,
        cudnn.CUDNN_LINEAR_INPUT,
        cudnn.CUDNN_DATA_DOUBLE,
        cudnn.CUDNN_DATA_DOUBLE,
        cudnn.CUDNN_DEFAULT_MATH,
        INPUTS,
        HIDDEN,
        HIDDEN,  # no projection
        LAYERS,
        dropout,
        cudnn.CUDNN_RNN_PADDED_IO_ENABLED,
    )
    return rnn


def describe_sequences(create, width):
    descriptor = create(cudnn, "cudnnCreateRNNDataDescriptor")
    layout, lengths = cudnn.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED, [STEPS] * BATCH
    cudnn.cudnnSetRNNDataDescriptor(
        descriptor, cudnn.CUDNN_DATA_DOUBLE, layout, STEPS, BATCH, width, lengths, None
    )
    return descriptor


class Lstm:
    """cuDNN's LSTM, with the weights of PyTorch's."""

    def __init__(self, create, model):
        self.handle = create(cudnn, "cudnnCreate")
        dropout = create(cudnn, "cudnnCreateDropoutDescriptor")
        cudnn.cudnnSetDropoutDescriptor(dropout, self.handle, 0, None, 0, 0)
        self.rnn = describe_lstm(create, dropout)
        self.xd, self.yd = describe_sequences(create, INPUTS), describe_sequences(create, HIDDEN)
        self.hd = describe_tensor(create, cudnn.CUDNN_DATA_DOUBLE, *STATE)
        self.lengths = upload([STEPS] * BATCH, "int32")

        work, reserve, size = c_size_t(), c_size_t(), c_size_t()
        cudnn.cudnnGetRNNTempSpaceSizes(
            self.handle, self.rnn, cudnn.CUDNN_FWD_MODE_TRAINING, self.xd, work, reserve
        )
        self.spaces = work, scratch(work), reserve, scratch(reserve)
        cudnn.cudnnGetRNNWeightSpaceSize(self.handle, self.rnn, size)
        self.weights = zeros(size.value // 8, "float64")

        self.places = self.locate(create, model)
        packed = np.zeros(self.weights.shape)
        for name, parameter in model.named_parameters():
            packed[self.places[name]] = parameter.detach().numpy()
        self.weights = upload(packed)

    def locate(self, create, model):
        """Return the indices in the weight space of each of PyTorch's parameters."""
        places = {name: np.zeros(each.shape, int) for name, each in model.named_parameters()}
        md, bd = (create(cudnn, "cudnnCreateTensorDescriptor") for _ in range(2))
        space, matrix, bias = (self.weights.nbytes, self.weights), c_void_p(), c_void_p()
        for layer, linear in itertools.product(range(LAYERS), range(8)):
            cudnn.cudnnGetRNNWeightParams(
                self.handle, self.rnn, layer, *space, linear, md, matrix, bd, bias
            )
            source, gate = divmod(linear, 4)  # both libraries have the gates in one order
            for kind, address in (("weight", matrix), ("bias", bias)):
                rows = np.split(places[f"{kind}_{'ih'[source]}h_l{layer}"], 4)[gate]
                rows.flat = (address.value - self.weights.ptr) // 8 + np.arange(rows.size)
        return places

    def forward(self, x, hx, cx):
        y = zeros((STEPS, BATCH, HIDDEN), "float64")
        hy, cy = zeros(STATE, "float64"), zeros(STATE, "float64")
        cudnn.cudnnRNNForward(
            *(self.handle, self.rnn, cudnn.CUDNN_FWD_MODE_TRAINING, self.lengths),
            *(self.xd, x, self.yd, y),
            *(self.hd, hx, hy),
            *(self.hd, cx, cy),
            *(self.weights.nbytes, self.weights),
            *self.spaces,
        )
        return y, hy, cy

    def backward(self, x, hx, cx, y, dy, dhy, dcy):
        dx, dhx, dcx, dw = (zeros(each.shape, "float64") for each in (x, hx, cx, self.weights))
        cudnn.cudnnRNNBackwardData_v8(
            *(self.handle, self.rnn, self.lengths),
            *(self.yd, y, dy, self.xd, dx),
            *(self.hd, hx, dhy, dhx),
            *(self.hd, cx, dcy, dcx),
            *(self.weights.nbytes, self.weights),
            *self.spaces,
        )
        cudnn.cudnnRNNBackwardWeights_v8(
            *(self.handle, self.rnn, cudnn.CUDNN_WGRAD_MODE_ADD, self.lengths),
            *(self.xd, x, self.hd, hx, self.yd, y),
            *(dw.nbytes, dw),
            *self.spaces,
        )
        return dx, dhx, dcx, *(dw.numpy()[place] for place in self.places.values())


def pytorchs_lstm():
    """Return the model, its three inputs and its three outputs."""
    torch.manual_seed(0)
    model = torch.nn.LSTM(INPUTS, HIDDEN, LAYERS).double()
    shapes = (STEPS, BATCH, INPUTS), STATE, STATE
    x, hx, cx = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    y, (hy, cy) = model(x, (hx, cx))
    return model, (x, hx, cx), (y, hy, cy)


def assert_all_close(results, expected):
    for result, each in zip(results, expected, strict=True):
        np.testing.assert_allclose(np.asarray(result), each.detach(), rtol=0, atol=1e-9)


@pytest.mark.gpu
def test_lstm_forward(create):
    model, inputs, outputs = pytorchs_lstm()
    inputs = [upload(each.detach()) for each in inputs]
    lstm = Lstm(create, model)
    assert_all_close(lstm.forward(*inputs), outputs)


@pytest.mark.gpu
def test_lstm_backward(create):
    model, inputs, outputs = pytorchs_lstm()
    gradients = [torch.randn_like(each) for each in outputs]
    expected = torch.autograd.grad(outputs, [*inputs, *model.parameters()], gradients)
    inputs, gradients = ([upload(each.detach()) for each in group] for group in (inputs, gradients))
    lstm = Lstm(create, model)
    y, _, _ = lstm.forward(*inputs)
    assert_all_close(lstm.backward(*inputs, y, *gradients), expected)


def test_the_lstms_sequences_are_described(create):
    sizes, lengths = [c_int() for _ in range(5)], np.zeros(BATCH, "int32")
    cudnn.cudnnGetRNNDataDescriptor(
        describe_sequences(create, INPUTS), *sizes, BATCH, lengths, c_double()
    )
    assert [size.value for size in sizes[2:]] == [STEPS, BATCH, INPUTS]
    assert list(lengths) == [STEPS] * BATCH


def test_the_lstm_is_described(create):
    rnn = describe_lstm(create, create(cudnn, "cudnnCreateDropoutDescriptor"))
    cell, sizes = c_int(), [c_int() for _ in range(4)]
    cudnn.cudnnGetRNNDescriptor_v8(rnn, None, cell, *[None] * 6, *sizes, None, None)
    assert cell.value == cudnn.CUDNN_LSTM
    assert [size.value for size in sizes] == [INPUTS, HIDDEN, HIDDEN, LAYERS]


# ---- The CTC loss


def describe_ctc(create, longest):
    ctc = create(cudnn, "cudnnCreateCTCLossDescriptor")
    cudnn.cudnnSetCTCLossDescriptor_v9(
        ctc,
        cudnn.CUDNN_DATA_FLOAT,
        cudnn.CUDNN_LOSS_NORMALIZATION_SOFTMAX,
        cudnn.CUDNN_CTC_ZERO_OOB_GRADIENTS,
        longest,
    )
    return ctc


@pytest.mark.gpu
def test_ctc_loss_and_its_gradient(create):
    shape = steps, batch, _ = 12, 3, 6
    labels, label_lengths, input_lengths = [1, 2, 2, 5, 3, 4, 1, 4], [4, 1, 3], [steps] * batch
    torch.manual_seed(0)
    logits = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    expected = functional.ctc_loss(
        logits.log_softmax(2), torch.tensor(labels), input_lengths, label_lengths, reduction="none"
    )
    expected.sum().backward()

    handle, ctc = create(cudnn, "cudnnCreate"), describe_ctc(create, max(label_lengths))
    xd = describe_tensor(create, cudnn.CUDNN_DATA_FLOAT, *shape)
    targets, size = (labels, label_lengths, input_lengths), c_size_t()
    algorithm = cudnn.CUDNN_CTC_LOSS_ALGO_DETERMINISTIC
    cudnn.cudnnGetCTCLossWorkspaceSize(handle, xd, xd, *targets, algorithm, ctc, size)
    x, workspace = upload(logits.detach(), "float32"), scratch(size)
    losses, dx = zeros(batch, "float32"), zeros(shape, "float32")
    cudnn.cudnnCTCLoss(handle, xd, x, *targets, losses, xd, dx, algorithm, ctc, workspace, size)

    np.testing.assert_allclose(losses.numpy(), expected.detach(), rtol=1e-4)
    np.testing.assert_allclose(dx.numpy(), logits.grad, rtol=0, atol=1e-4)


def test_the_ctc_loss_is_described(create):
    data_type, mode, gradients, longest = (c_int(-1) for _ in range(4))
    cudnn.cudnnGetCTCLossDescriptor_v9(describe_ctc(create, 9), data_type, mode, gradients, longest)
    assert (mode.value, longest.value) == (cudnn.CUDNN_LOSS_NORMALIZATION_SOFTMAX, 9)


# ---- A product with an epilogue


def describe_linear(create, epilogue, bias_address):
    """Return the descriptor of ``epilogue(A.T @ B + bias)``."""
    product = create(lt, "cublasLtMatmulDescCreate", lt.CUBLAS_COMPUTE_32F, lt.CUDA_R_32F)
    for attribute, value in (
        (lt.CUBLASLT_MATMUL_DESC_TRANSA, c_int(lt.CUBLAS_OP_T)),
        (lt.CUBLASLT_MATMUL_DESC_EPILOGUE, c_int(epilogue)),
        (lt.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(bias_address)),
    ):
        lt.cublasLtMatmulDescSetAttribute(product, attribute, byref(value), sizeof(value))
    return product


def describe_matrix(create, rows, columns):
    """Return the layout of a row-major matrix, which to cuBLASLt is its transpose."""
    return create(lt, "cublasLtMatrixLayoutCreate", lt.CUDA_R_32F, columns, rows, columns)


def describe_preference(create, workspace_bytes):
    preference, limit = create(lt, "cublasLtMatmulPreferenceCreate"), c_uint64(workspace_bytes)
    lt.cublasLtMatmulPreferenceSetAttribute(
        preference, lt.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, byref(limit), sizeof(limit)
    )
    return preference


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("epilogue", "activation", "tolerance"),
    [
        (lt.CUBLASLT_EPILOGUE_RELU_BIAS, functional.relu, 1e-4),
        (lt.CUBLASLT_EPILOGUE_GELU_BIAS, lambda x: functional.gelu(x, approximate="tanh"), 5e-3),
    ],
    ids=["relu", "gelu"],
)
def test_a_product_with_an_epilogue(create, epilogue, activation, tolerance):
    rng = np.random.default_rng(0)
    operands = rng.normal(size=(32, 64)), rng.normal(size=(48, 64)) / 8, rng.normal(size=48)
    expected = activation(functional.linear(*map(torch.from_numpy, operands)))
    x, w, bias = (upload(each, "float32") for each in operands)
    y, workspace = zeros((32, 48), "float32"), zeros(4 << 20, "uint8")

    handle, product = create(lt, "cublasLtCreate"), describe_linear(create, epilogue, bias.ptr)
    wd, xd, yd = (describe_matrix(create, *each.shape) for each in (w, x, y))
    preference = describe_preference(create, workspace.nbytes)
    results, count = (lt.cublasLtMatmulHeuristicResult_t * 4)(), c_int()
    lt.cublasLtMatmulAlgoGetHeuristic(
        handle, product, wd, xd, yd, yd, preference, len(results), results, count
    )
    assert count.value > 0
    assert results[0].state == lt.CUBLAS_STATUS_SUCCESS
    assert results[0].workspaceSize <= workspace.nbytes
    lt.cublasLtMatmul(
        *(handle, product, c_float(1), w, wd, x, xd, c_float(0), y, yd, y, yd),
        *(results[0].algo, workspace, workspace.nbytes, None),
    )
    np.testing.assert_allclose(y.numpy(), expected, rtol=0, atol=tolerance)


def test_the_product_is_described(create):
    product = describe_linear(create, lt.CUBLASLT_EPILOGUE_GELU_BIAS, 1 << 40)
    for get, descriptor, attribute, expected in (
        (lt.cublasLtMatmulDescGetAttribute, product, lt.CUBLASLT_MATMUL_DESC_BIAS_POINTER, 1 << 40),
        (
            lt.cublasLtMatrixLayoutGetAttribute,
            describe_matrix(create, 3, 5),
            lt.CUBLASLT_MATRIX_LAYOUT_ROWS,
            5,
        ),
        (
            lt.cublasLtMatmulPreferenceGetAttribute,
            describe_preference(create, 4096),
            lt.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            4096,
        ),
    ):
        value, written = c_uint64(), c_size_t()
        get(descriptor, attribute, value, sizeof(value), written)
        assert (value.value, written.value) == (expected, 8)


# ---- A batched LU factorisation


@pytest.mark.gpu
def test_batched_lu(create):
    count, n = 5, 9
    matrices = np.random.default_rng(0).normal(size=(count, n, n))
    factors = upload(matrices.mT)  # column-major
    pointers = upload([factors[i].ptr for i in range(count)], "uint64")
    pivots, info = zeros((count, n), "int32"), upload([-1] * count, "int32")
    cublas.cublasDgetrfBatched(create(cublas, "cublasCreate"), n, pointers, n, pivots, info, count)

    expected_factors, expected_pivots = zip(*map(linalg.lu_factor, matrices), strict=True)
    np.testing.assert_array_equal(info.numpy(), 0)
    np.testing.assert_array_equal(pivots.numpy() - 1, expected_pivots)
    np.testing.assert_allclose(factors.numpy().mT, expected_factors, rtol=0, atol=1e-11)


# ---- Random numbers

GENERATORS = pytest.mark.parametrize(
    ("maker", "place"),
    [
        ("curandCreateGeneratorHost", "cpu"),
        pytest.param("curandCreateGenerator", "cuda", marks=pytest.mark.gpu),
    ],
)


@GENERATORS
def test_sobol_points(create, maker, place):
    generator = create(curand, maker, curand.CURAND_RNG_QUASI_SOBOL32)
    curand.curandSetQuasiRandomGeneratorDimensions(generator, 3)
    points = db.zeros((3, 64), dtype="float64", device=place)
    curand.curandGenerateUniformDouble(generator, points, points.size)
    expected = stats.qmc.Sobol(3, scramble=False).random(64)
    np.testing.assert_allclose(points.numpy().T, expected, rtol=0, atol=1e-9)


@GENERATORS
def test_normal_numbers(create, maker, place):
    generator = create(curand, maker, curand.CURAND_RNG_PSEUDO_PHILOX4_32_10)
    curand.curandSetPseudoRandomGeneratorSeed(generator, 2**63 + 1)
    values = db.zeros(10_000, dtype="float32", device=place)
    curand.curandGenerateNormal(generator, values, values.size, 3, 0.5)
    assert stats.kstest(values.numpy(), stats.norm(3, 0.5).cdf).pvalue > 1e-4
