"""Independent references, and helpers that several test files share."""

import functools
import os
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch.nn import functional

import dnnbind as db
from dnnbind._backends.cuda.cudnn.engines import Cudnn
from dnnbind._backends.cuda.jit.compile import kernel_source
from dnnbind._backends.cuda.ops import lowerings
from dnnbind._backends.cuda.planning.launch_list import Gpu
from dnnbind._backends.cuda.planning.select import select
from dnnbind._core.options import Policy
from dnnbind._verify.calls import random_array
from dnnbind._verify.reference import TOLERANCE
from dnnbind._verify.views import VIEW_KINDS, awkward_view
from dnnbind.bindings import cuda
from dnnbind.bindings._library import locate
from dnnbind.bindings.cuda._driver import device_properties
from tests.helpers.cards import H100

ROOT = Path(__file__).parents[2]
FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
DTYPES = ("bool", *INTEGERS, *FLOATS)
ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "leaky_relu": functional.leaky_relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "elu": functional.elu,
    "hardsigmoid": lambda x: functional.relu6(x + 3) / 6,  # PyTorch's own has a float32 slope
    "hardswish": functional.hardswish,
    "softplus": functional.softplus,
    "mish": functional.mish,
    ("leaky_relu", 1.5): functools.partial(functional.leaky_relu, negative_slope=1.5),
    ("elu", 0.25): functools.partial(functional.elu, alpha=0.25),
}
CONVOLUTIONS = {1: db.conv1d, 2: db.conv2d, 3: db.conv3d}

needs_cudnn = pytest.mark.skipif(sys.platform != "linux", reason="needs NVIDIA's libraries")

torch.set_num_threads(1)


def numpy_dtype(name):
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def random_values(rng, shape, dtype, special=True):
    """Return values of any dtype with many ties; with `special`, also its extremes and NaN."""
    values = rng.integers(-40, 40, shape).astype(numpy_dtype(dtype))
    if dtype in FLOATS:
        smooth = random_array(rng, shape, dtype)
        values = np.where(rng.random(shape) < 0.5, values, smooth)
        extremes = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    elif dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    else:
        limits = np.iinfo(dtype)
        spread = rng.integers(limits.min, limits.max, shape, dtype)
        values, extremes = (
            np.where(rng.random(shape) < 0.5, values, spread),
            [limits.min, limits.max],
        )
    if special:
        chosen = rng.choice(np.array(extremes, values.dtype), shape)
        values = np.where(rng.random(shape) < 0.05, chosen, values)
    return values


def random_shape(rng, rank, sizes=(1, 2, 3, 4, 8, 13)):
    return tuple(int(size) for size in rng.choice(sizes, rank))


def assert_same(result, expected):
    """Compare shape, dtype and every bit."""
    actual, expected = np.asarray(result), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(
        actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}")
    )


def assert_close(result, expected, dtype, scale=0.0):
    """Compare with float64 values: each to the dtype's precision, or to that share of `scale`."""
    actual, expected = np.asarray(result), as_float64(expected)
    assert (actual.shape, actual.dtype.name) == (expected.shape, dtype)
    tolerance = TOLERANCE[dtype]
    np.testing.assert_allclose(as_float64(actual), expected, rtol=tolerance, atol=tolerance * scale)


def row(values, dtype="float32"):
    """Return a flat list as the (1, 1, 1, W) array that conv2d takes."""
    return np.array(values, numpy_dtype(dtype)).reshape(1, 1, 1, -1)


def as_float64(array):
    return np.asarray(array).astype(np.float64)


def padding_pairs(padding, rank):
    pairs = [padding] * rank if isinstance(padding, int) else padding
    return [(pair, pair) if isinstance(pair, int) else pair for pair in pairs]


def torch_conv(x, w, *, padding=0, flip=False, **window):
    """Convolve PyTorch's tensors, with dnnbind's keywords."""
    rank = x.ndim - 2
    x = functional.pad(x, [n for pair in reversed(padding_pairs(padding, rank)) for n in pair])
    w = w.flip(list(range(2, w.ndim))) if flip else w
    return getattr(functional, f"conv{rank}d")(x, w, **window)


def torch_transpose(x, w, *, padding=0, output_padding=None, flip=False, **window):
    """Like `torch_conv`, transposed. PyTorch cuts off equal padding only, so it cuts none."""
    rank = x.ndim - 2
    w = w.flip(list(range(2, w.ndim))) if flip else w
    whole = getattr(functional, f"conv_transpose{rank}d")(x, w, **window)
    whole = functional.pad(whole, [n for e in reversed(output_padding or []) for n in (0, e)])
    axes = zip(padding_pairs(padding, rank), whole.shape[2:], strict=True)
    return whole[:, :, *(slice(before, n - after) for (before, after), n in axes)]


def reference_conv(x, w, *, bias=None, residual=None, activation=None, by=torch_conv, **window):
    """Return PyTorch's result in float64, and the size of the terms that it was summed from."""
    terms = [by(*(torch.from_numpy(as_float64(array)) for array in (x, w)), **window)]
    if bias is not None:
        terms.append(torch.from_numpy(as_float64(bias)).reshape(-1, *[1] * (x.ndim - 2)))
    if residual is not None:
        terms.append(torch.from_numpy(as_float64(residual)))
    scale = max(1.0, *(float(term.abs().max()) for term in terms))
    return ACTIVATIONS[activation](sum(terms)).numpy(), scale


def reference_gradients(x, w, dy, **window):
    """Return autograd's gradients of `x` and `w`, in float64."""
    x, w, dy = (torch.from_numpy(as_float64(array)) for array in (x, w, dy))
    y = torch_conv(x.requires_grad_(), w.requires_grad_(), **window)
    return [gradient.numpy() for gradient in torch.autograd.grad(y, (x, w), dy)]


def assert_sums(result, expected, dtype, scale, note=""):
    """Compare with float64 values, to the dtype's share of `scale`."""
    actual = np.asarray(result)
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    atol = TOLERANCE[dtype.name] * scale
    np.testing.assert_allclose(as_float64(actual), expected, rtol=0, atol=atol, err_msg=note)


def assert_conv(result, x, w, note="", **keywords):
    expected, scale = reference_conv(x, w, **keywords)
    assert_sums(result, expected, x.dtype, scale, note)


def scipy_edges(path):
    pixels = np.asarray(Image.open(path).convert("RGB"), "int32")
    edges = ndimage.correlate(pixels.sum(2), [[1, 1, 1], [1, -8, 1], [1, 1, 1]], mode="constant")
    return np.dstack([edges.clip(0, 255).astype("uint8")] * 3)


def any_view(rng, values):
    """Return a tensor with these values and a randomly chosen layout."""
    values = np.asarray(values)
    return awkward_view(rng, values, rng.choice(VIEW_KINDS)) if values.ndim else db.asarray(values)


def any_out(rng, shape, dtype):
    """Return an `out` with a random layout, full of NaN, or of 7 for a dtype without NaN."""
    return any_view(
        rng, np.full(shape, np.nan if dtype in FLOATS else 7).astype(numpy_dtype(dtype))
    )


def run_python(*arguments, python=sys.executable, **environment):
    """Run a fresh interpreter that sees this checkout, and the tests' helpers."""
    folders = str(ROOT), os.environ.get("PYTHONPATH")
    path = os.pathsep.join(filter(None, folders))
    return subprocess.run(
        [python, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )


def script_output(code, **environment):
    """Return what a script prints. It must exit cleanly, with nothing on stderr."""
    done = run_python("-c", textwrap.dedent(code), **environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


_CAP = """
import os, resource
import numpy as np
import dnnbind as db

def cap(room):
    with open("/proc/self/statm") as file:
        taken = int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (taken + room, resource.RLIM_INFINITY))
"""


def capped_output(code):
    """Like `script_output`, on the CPU. After its ``cap(nbytes)`` it can take only so much more."""
    if sys.platform != "linux":
        pytest.skip("caps the address space")
    return script_output(_CAP + textwrap.dedent(code), DNNBIND_DEVICE="cpu")


def cudnn_folder():
    return locate("cudnn", "cuDNN").parent


def copy_of_cudnn(folder, without="nothing"):
    """Return a folder with its own shim and graph library, and links to the rest."""
    folder.mkdir()
    for file in cudnn_folder().glob("*.so.9"):
        if file.name in ("libcudnn.so.9", "libcudnn_graph.so.9") and without not in file.name:
            (folder / file.name).write_bytes(file.read_bytes())
        elif without not in file.name:
            (folder / file.name).symlink_to(file)
    return folder


@functools.cache
def _spinner():
    return cuda.Kernel(kernel_source("planning/hold.cu"), "hold")


def hold_up(stream):
    """Keep a stream busy for about a tenth of a second."""
    _spinner()(1, 1, np.int64(100_000_000), stream=stream)


def every_operation(x, picks):
    """Return the results of all operations that need not wait, for an (N, 4) array."""
    heads = x[None, None, :99]
    return [
        2 ** (x + x[0]),
        db.where((x > 0.5) & ~(x[0] == 1), db.clip(db.erf(x), 0.6, x[1]), db.round(x, 1) % 0.25),
        db.gemv(x, x[0]),
        x[0] @ x.T,
        db.matmul(x.T, x, bias=x[1]),
        db.concat(db.split(db.tile(x, 2), sizes=(3, 5), axis=1)[::-1], 1),
        db.take(x, picks, mode="clip"),
        db.mean(x, 0),
        db.var(x, 0) + db.max(x, 0) - db.min(x, 0),
        db.prod(db.fmod(db.arctan(x), 0.5), 1),
        (picks**2 ^ picks << 3) >> 1,
        db.cumsum(db.pad(db.broadcast_to(x, (2, *x.shape)), 1, value=2), 1),
        db.take_along_axis(x, db.argmax(x, 1, keepdims=True)),
        db.index_add(x, picks, x[0]),
        db.scatter(db.scatter(x, picks, x[0]), picks, x[1], reduce="max"),
        *db.topk(x, 2),
        *db.max_argmax(x, 1),
        *db.sort(x.T),
        db.softmax_backward(x, db.softmax(x, 0), 0),
        *db.attention_backward(*[heads] * 4, *db.attention(*[heads] * 3, return_stats=True)),
        db.activation_backward(x, db.activation(x, "silu"), "tanh"),
        db.batch_norm(x, mean=x[0], var=x[1] * x[1]),
        db.max_pool_backward(db.avg_pool(x[None], 2), x[None], 2),
        db.avg_pool_backward(db.max_pool(x[None], 2), x[None].shape, 2),
        db.cross_entropy_backward(db.cross_entropy(x[:2], picks), x[:2], picks),
        db.dropout(db.dropout(x, 0.5, seed=7), 0.5, seed=picks[0]),
        db.random_uniform(x.shape, seed=picks[0]) + x,
        db.random_normal(x.shape, seed=7, device=x.device),
        db.linear(x, x[:8], bias=x[:8, 0], activation="gelu"),
        *db.lstm(x[:3, None], x[None, :8], x[None, :8, :2], lengths=picks[:1]),
        *db.gru(x[:3, None], x[None, :6], x[None, :6, :2], direction="reverse", reset_after=False),
        *db.rnn(x[:3, None], x[None, :4], x[None, :4], bias=x[:1], clip=2),
        *db.layer_norm_backward(db.rms_norm(x), db.layer_norm(x), scale=x[0], bias=x[1]),
        *db.batch_norm_training(x),
        db.group_norm_backward(x.T[None], db.group_norm(x.T[None], 2), 2)[0],
        db.resize_backward(db.resize(x[None], 9, antialias=True), x[None].shape),
        db.grid_sample(x.T[None], x[None, :, :1], padding_mode="border"),
        db.adaptive_avg_pool(x[None], 3),
        db.ndimage.convolve(db.ndimage.gaussian_laplace(x, 1), x[:3, :2]),
        db.boxes.iou(x[:9], db.boxes.decode(x, x, input_size=(2, 2), image_size=(9, 9))),
    ]


def problem_of(operation, *args, **keywords):
    """Return what an operation asks of a back end. A TensorSpec may stand for an array."""
    with db.options(device="cpu"):
        return db.plan(operation, *args, **keywords)._bound.problem


def no_kernel(file, name, generated=""):
    """A mock compiler, for where there is no GPU to load a kernel."""
    launcher = types.SimpleNamespace(run=None)
    return types.SimpleNamespace(_spilled_bytes=0, _launcher=lambda *_: launcher)


class NoCublas:
    """cuBLAS needs a GPU. Only cuBLASLt uses the handle while it plans, and so offers nothing."""

    @property
    def ptr(self):
        raise db.NotSupportedError("a described card has no cuBLAS handle")


@functools.cache
def described(card, compiler=no_kernel):
    """Return what planning needs of a card, without the GPU. Its cuDNN is the real library."""
    if db.cuda_available() and device_properties(0).capability != card.sm:
        pytest.skip("beside another GPU, cuDNN loads this card's kernels onto it, or crashes")

    @functools.cache
    def cudnn():
        return Cudnn.on(card.properties, card.target(), lambda plan: print, f"described {card}")

    context = types.SimpleNamespace(call=None, bound=lambda function: function)
    return Gpu(card.properties, context, compiler, cudnn, cublas=NoCublas)


def executable(card, problem, policy=None, tuner=None, compiler=no_kernel):
    """Return the executable that a card would get. It cannot be run."""
    gpu = described(card, compiler)
    return select(gpu, problem, policy or Policy(), lowerings.candidates, tuner)


described_h100 = functools.partial(described, H100)
h100_executable = functools.partial(executable, H100)


def require_measured_cudnn():
    """Skip a test of what holds only for the cuDNN on which the heuristics were measured."""
    if not described_h100().cudnn().is_measured:
        pytest.skip("needs cuDNN 9.19")


def kernels_of(problems, policy=None):
    """Return the names of the kernels that an H100 would compile."""
    names = set()

    def note(file, name, generated=""):
        names.add(name)
        return no_kernel(file, name)

    for problem in problems:
        h100_executable(problem, policy, compiler=note)
    return names
