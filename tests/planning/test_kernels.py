"""NVRTC compiles every kernel for every supported architecture. No GPU is needed."""

import collections
import contextlib
import dataclasses
import itertools
import random
import re

import numpy as np
import pytest

import dnnbind as db
from dnnbind._backends.cuda.jit.compile import kernel_files, kernel_source, own_architecture
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.elementwise.activation_rows import ACTIVATION_ROWS
from dnnbind._core.elementwise.expression import Apply, apply, inputs_for
from dnnbind._core.elementwise.table import TABLE
from dnnbind._core.options import Policy
from dnnbind._core.problems.boxes import NmsProblem
from dnnbind._core.problems.elementwise import ElementwiseBatchProblem, ElementwiseProblem
from dnnbind._core.problems.linear import GatedLinearProblem
from dnnbind._core.problems.nonzero import ListNonzeroProblem
from dnnbind._core.problems.norm import AddNormProblem
from dnnbind._core.problems.rearrange import PAD_MODES
from dnnbind._core.problems.reduce import ReduceProblem
from dnnbind._core.spec import make_spec, packed_spec
from dnnbind.bindings.cuda._kernel import compile_kernel
from tests.helpers.support import (
    ACTIVATIONS,
    DTYPES,
    FLOATS,
    INTEGERS,
    h100_executable,
    needs_cudnn,
    no_kernel,
    problem_of,
    script_output,
)

pytestmark = needs_cudnn

FILES = [file for file in kernel_files() if file != "planning/hold.cu"]
TARGETS = [
    (file, architecture)
    for file in FILES
    for architecture in (own_architecture(file) or "sm_75 sm_80 sm_90 sm_100").split()
]
# A small problem; short rows, aligned rows, columns; and a slice that needs 64-bit positions.
SLICES = (((9, 99), 1), ((99_999, 21), 1), ((999, 4096), 1), ((256, 6400), 0), ((2**31,), 0))


def spec(dtype, strides=(64, 1), shape=(5, 64)):
    return make_spec(shape, strides, as_dtype(dtype), None)


def sample_problems():
    for dtype in ("uint8", "int64", "bool", *FLOATS):
        for shape, axis in SLICES:
            yield problem_of(db.max_argmax, db.TensorSpec(shape, dtype), axis)
        for length in (3, 5000, 2**20, 2**31):
            yield problem_of(db.sort, db.TensorSpec((length,), dtype))
        pair = spec(dtype), spec(dtype)
        yield ElementwiseProblem(apply("not_equal", *inputs_for(*pair)), pair, spec("bool"))
    yield from sample_copies()
    yield from sample_filters()
    yield from sample_rows()
    yield from sample_array_functions()
    for dtype in INTEGERS:
        table, indices = db.TensorSpec((9, 16), dtype), db.TensorSpec((5,), dtype)
        yield problem_of(db.take, table, indices, mode="clip")
        yield ReduceProblem("farthest", spec(dtype), spec(dtype, (), ()), (0, 1))
    for dtype in FLOATS:
        boxes = db.TensorSpec((9, 4), dtype)
        for shape, axis in SLICES:
            yield problem_of(db.sum, db.TensorSpec(shape, dtype), axis)
            yield problem_of(db.softmax, db.TensorSpec(shape, dtype), axis, log=dtype == "float16")
            y = db.TensorSpec(shape, dtype)
            yield problem_of(db.softmax_backward, y, y, axis, log=dtype == "bfloat16")
        yield from sample_training(dtype)
        yield from sample_norms(dtype)
        yield from sample_grids(dtype)
        yield from sample_resizings(dtype)
        for name in filter(None, ACTIVATIONS):
            yield problem_of(db.activation_backward, boxes, boxes, name)
        vector = db.TensorSpec((4,), dtype)
        for scale in (None, vector):
            yield problem_of(db.batch_norm, boxes, mean=vector, var=vector, scale=scale)
        yield from sample_pools(dtype)
        yield from sample_attentions(dtype)
        yield from sample_epilogues(dtype)
        yield from sample_recurrences(dtype)
        for operation in (db.add, db.subtract, db.multiply, db.divide, db.power):
            yield problem_of(operation, boxes, boxes)
            yield problem_of(operation, 1.5, boxes)
        for exponent in (0.5, -0.5, 3):
            yield problem_of(db.power, boxes, exponent)
        yield problem_of(db.boxes.iou, boxes, boxes)
        yield problem_of(db.boxes.decode, boxes, boxes, input_size=(9, 9), image_size=(9, 9))
        corners, scores = (packed_spec(shape, as_dtype(dtype), None) for shape in ((9, 4), (9,)))
        kept, count = (packed_spec(shape, np.dtype("int64"), None) for shape in ((9,), ()))
        for classes in (None, kept):
            yield NmsProblem(corners, scores, classes, kept, count)


def sample_rows():
    """Yield each row of the elementwise table that is no activation, for each kind of type."""
    for name, dtype in itertools.product(
        sorted(TABLE.keys() - ACTIVATION_ROWS.keys()), ("bool", "int8", "uint64", *FLOATS[2:])
    ):
        inputs = (spec(dtype),) * TABLE[name].arity
        with contextlib.suppress(TypeError):
            root = apply(name, *inputs_for(*inputs))
            if root.dtype in (dtype, "bool") and isinstance(root, Apply):
                yield ElementwiseProblem(root, inputs, spec(root.dtype))


def sample_array_functions():
    dtypes = ("uint8", "bool", "int64", *FLOATS)
    for i, (dtype, (shape, axis)) in enumerate(zip(dtypes, itertools.cycle(SLICES))):
        a, picks = db.TensorSpec(shape, dtype), db.TensorSpec((99,), "int32")
        for operation in (db.sum, db.prod, db.var, db.min, db.argmax, db.cumsum):
            yield problem_of(operation, a, axis)
        yield problem_of(db.cumsum, a, axis, dtype=dtypes[i - 2])
        yield problem_of(db.topk, a, 5, axis=axis, largest=False)
        yield problem_of(db.pad, a, {0: 1}, mode=PAD_MODES[i % 4])
        yield (marks := problem_of(db.nonzero, a))
        yield ListNonzeroProblem(*marks.results, spec("int64", shape=(len(shape), 64)), shape)
        if dtype != "bool":
            yield problem_of(db.index_add, a, picks, db.TensorSpec((), dtype))
            reduce = ("multiply", "max", "min")[i % 3]
            yield problem_of(db.scatter, a, picks, db.TensorSpec((), dtype), reduce=reduce)
        yield problem_of(db.scatter, a, picks, db.TensorSpec((), dtype))


def sample_filters():
    for shape, dtype in ((9, 9), "bool"), ((99, 99, 199), "bfloat16"), ((2**31,), "float64"):
        x = db.TensorSpec(shape, dtype)
        yield problem_of(db.ndimage.gaussian_laplace, x, 0.25, mode="constant")
        yield problem_of(db.ndimage.convolve, x, db.TensorSpec((3,) * len(shape), "int8"))
    for dtype in "uint8", "float64":
        image = db.TensorSpec((999, 999, 3), dtype)
        yield problem_of(db.filter2d, image, np.ones((50, 6)), border="constant", value=1)


def sample_copies():
    casts = ElementwiseProblem.copy(spec("float32"), spec("float16"))
    yield ElementwiseBatchProblem((casts, casts), (0, 0))
    for shape, layout in (((2, 3, 4), "NCHW"), ((2, 3, 4, 5, 6), "NHWC")):
        pair = db.TensorSpec(shape, "uint8"), db.TensorSpec(shape, "uint8", layout)
        yield problem_of(db.concat, pair, 2)
    for dst in DTYPES:
        yield ElementwiseProblem.fill(spec(dst, (2**33, 2)))
        for src in DTYPES:
            yield ElementwiseProblem.copy(spec(src, (1, 5)), spec(dst))
        for rows, src in itertools.product((3, 512), (dst, "float32")):
            shape = (rows, 2**14)
            yield ElementwiseProblem.copy(spec(src, (1, rows), shape), spec(dst, (2**14, 1), shape))


def sample_epilogues(dtype):
    """Yield problems that need an epilogue kernel after cuDNN or cuBLAS."""
    x, w, bias = (db.TensorSpec(s, dtype) for s in ((1, 32, 5, 5), (32, 32, 1, 1), (32,)))
    for activation in ACTIVATIONS:
        yield problem_of(db.conv_transpose, x, w, bias=bias, activation=activation)
    for batch in (0, 1):
        x = db.TensorSpec((batch, 32, 5, 5), dtype)
        yield problem_of(db.conv_backward_filter, x, x, w.shape, beta=2, out=w)
    a = db.TensorSpec((32, 32), dtype)
    yield problem_of(db.matmul, a, a, bias=bias, alpha=0, beta=2, out=a)


def sample_attentions(dtype):
    batch, size, mask = {
        "float16": (1, 7, dtype),
        "bfloat16": (2**20, 36, "bool"),
        "float32": (200, 128, None),
        "float64": (200, 64, "float32"),
    }[dtype]
    x, mask = db.TensorSpec((batch, 1, 99, size), dtype), mask and db.TensorSpec((99,), mask)
    stats = db.TensorSpec((batch, 1, 99, 1), "float64" if dtype == "float64" else "float32")
    yield problem_of(db.attention, x, x, x, mask=mask)
    yield problem_of(db.attention_backward, x, x, x, x, x, stats, mask=mask)


def sample_recurrences(dtype):
    x, lengths = db.TensorSpec((5, 2, 3), dtype), db.TensorSpec((2,), "int64")
    for operation, gates, keywords in (
        (db.lstm, 4, {"lengths": lengths}),
        (db.gru, 3, {}),
        (db.gru, 3, {"reset_after": False}),
        (db.rnn, 1, {"activations": [("leaky_relu", 0.5)]}),
    ):
        w = db.TensorSpec((1, 3 * gates, 3), dtype)
        yield problem_of(operation, x, w, w, **keywords)


def sample_pools(dtype):
    for shape, taps, stride in (
        ((2, 8, 9, 9), 3, 2),
        ((1, 1, 2**31), 300, 1),
        ((1, 3, 4, 4, 4), 4, 4),
    ):
        x = db.TensorSpec(shape, dtype, "NHWC")
        yield (forward := problem_of(db.max_pool, x, taps, stride=stride))
        yield problem_of(db.avg_pool, x, taps, stride=stride)
        dy = db.TensorSpec(forward.result.shape, dtype, "NHWC")
        yield problem_of(db.max_pool_backward, dy, x, taps, stride=stride)
        yield problem_of(db.avg_pool_backward, dy, shape, taps, stride=stride)
        window = {"stride": 1, "padding": "same", "dilation": 2}
        yield problem_of(db.max_pool_backward, x, x, taps, **window)


def sample_training(dtype):
    for shape in ((9, 99), (2**20, 2), (8, 21, 96, 96), (2**14, 2**17), (3, 300_000)):
        x, samples = db.TensorSpec(shape, dtype), shape[:1] + shape[2:]
        labels = db.TensorSpec(samples, "uint8" if shape[2:] else "int64")
        yield problem_of(db.cross_entropy, x, labels)
        yield problem_of(db.cross_entropy_backward, db.TensorSpec(samples, dtype), x, labels)
    for batch, layout in itertools.product((2, 2**23), ("NCHW", "NHWC")):
        yield problem_of(db.dropout, db.TensorSpec((batch, 16, 7, 7), dtype, layout), 0.5, seed=0)
        out = db.TensorSpec((batch, 16, 7, 7), dtype, layout)
        for operation in (db.random_uniform, db.random_normal):
            yield problem_of(operation, out.shape, seed=0, dtype=dtype, out=out)


def sample_norms(dtype):
    for shape, layout in (((9, 64, 7, 7), "NHWC"), ((2**15, 32, 256, 257), "NCHW")):
        x, vector = db.TensorSpec(shape, dtype, layout), db.TensorSpec(shape[1:2], dtype)
        yield problem_of(db.group_norm, x, 4, scale=vector, activation="silu")
        yield problem_of(db.layer_norm_backward, x, x, axis=1, scale=vector)
        yield problem_of(db.batch_norm_training_backward, x, x, bias=vector, activation="relu")
        yield problem_of(db.rms_norm, x, axis=(2, 3))
        plain = problem_of(db.layer_norm, x, axis=1, scale=vector)
        total = plain.result if layout == "NHWC" else None
        yield AddNormProblem(plain.norm, plain.x, plain.scale, None, plain.result, plain.x, total)


def sample_grids(dtype):
    for mode, shape, layout in (
        ("nearest", (2, 3, 2**31), "NCHW"),
        ("linear", (2, 8, 9, 9), "NHWC"),
        ("cubic", (2, 2, 9, 9, 9), "NHWC"),
    ):
        wide = "float32" if (dtype, mode) == ("float16", "linear") else dtype
        grid = db.TensorSpec((2, *shape[2:], len(shape) - 2), wide)
        yield problem_of(db.grid_sample, db.TensorSpec(shape, dtype, layout), grid, mode=mode)


def sample_resizings(dtype):
    x = db.TensorSpec((2, 8, 200, 200), dtype, "NHWC" if dtype == "float32" else "NCHW")
    for mode in ("nearest", "linear", "cubic"):
        yield problem_of(db.resize, x, 400, mode=mode)
    yield problem_of(db.resize, db.TensorSpec(x.shape, "uint8"), 9, antialias=True, dtype=dtype)
    yield problem_of(db.resize_backward, x, (2, 8, 999, 9), mode="cubic", antialias=True)
    yield problem_of(db.adaptive_avg_pool_backward, x, (2, 8, 2**16, 2**16))


def sample_direct_problems():
    for dtype, rows in (("float16", 9), ("float16", 2048), ("bfloat16", 99_999)):
        for depth, columns in ((64, 8), (10, 7), (2048, 512)):
            shapes = (rows, depth), (columns, depth), (rows, columns)
            x, w, y = (db.TensorSpec(shape, dtype) for shape in shapes)
            bias = db.TensorSpec((columns,), "float32")
            yield problem_of(db.linear, x, w, bias=bias, residual=y, activation="gelu")
        x, w, y = (spec(dtype, shape=shape) for shape in ((rows, 64), (64, 64), (rows, 64)))
        yield GatedLinearProblem(x, w, None, None, y, "silu", gate=x)
        x, w = (db.TensorSpec(s, dtype, "NHWC") for s in ((1, 32, rows, 9), (32, 32, 3, 3)))
        plain = problem_of(db.conv2d, x, w, padding=1, residual=x, activation="silu")
        yield dataclasses.replace(plain, is_compiled=True)
    for dtype, layout, batch in (("float16", "NHWC", 1), ("bfloat16", "NCHW", 2**16)):
        shapes = (batch, 3, 64, 64), (64, 3, 7, 7), (batch, 64, 32, 32)
        x, w, y = (db.TensorSpec(shape, dtype, layout) for shape in shapes)
        bias = db.TensorSpec((64,), "float32")
        yield problem_of(db.conv2d, x, w, stride=2, padding=3, bias=bias, residual=y)
    for dtype, border in zip(
        ("uint8", "int16", "float32"), ("wrap", "constant", "wrap"), strict=True
    ):
        image = db.TensorSpec((2**15, 2**16 if dtype == "int16" else 9, 3), dtype)
        yield problem_of(db.filter2d, image, db.TensorSpec((2, 3), "float64"), border=border)
    for dtype, layout in zip(FLOATS, ("NHWC", "NCHW", "NHWC", "NHWC"), strict=True):
        x, w = (db.TensorSpec(shape, dtype, layout) for shape in ((1, 16, 9, 9), (16, 1, 2, 2)))
        epilogue = {"bias": db.TensorSpec((16,), dtype), "residual": x, "activation": "gelu"}
        yield problem_of(db.conv2d, x, w, padding="same", groups=16, **epilogue)
    # This filter's last pass is short, and it has more predicates than predicate registers.
    x, w = (db.TensorSpec(shape, "float16") for shape in ((1, 3, 20, 20), (3, 3, 11, 11)))
    yield problem_of(db.conv2d, x, w)
    x, w = (db.TensorSpec(shape, "float32") for shape in ((1, 8, 4, 4, 50), (2, 8, 2, 1, 37)))
    yield problem_of(db.conv3d, x, w)
    for dtype, layout, batch in zip(FLOATS, ("NHWC", "NCHW") * 2, (1, 9, 2**23, 9), strict=True):
        x, dy, w = (
            db.TensorSpec(shape, dtype, layout)
            for shape in ((batch, 8, 9, 9), (batch, 8, 4, 4), (8, 1, 3, 3))
        )
        yield problem_of(db.conv_backward_filter, x, dy, w.shape, groups=8, stride=2)
        yield problem_of(db.conv_backward_data, dy, w, x.shape, groups=8, stride=2)


@pytest.fixture(scope="module")
def kernels():
    names = collections.defaultdict(dict)

    def note(file, name, generated=""):
        names[file][name] = generated
        return no_kernel(file, name)

    for problem in sample_problems():
        h100_executable(problem, compiler=note)
    for problem in sample_direct_problems():
        h100_executable(problem, Policy(engine="direct"), compiler=note)
    assert set(names) == set(FILES)
    return names


@pytest.mark.parametrize(("file", "architecture"), TARGETS)
def test_every_kernel_compiles(file, architecture, kernels):
    names = sorted(kernels[file])
    if "sm_90" not in architecture:  # each takes a sample of its own
        names = random.Random(architecture).sample(names, -(-len(names) // 8))
    first, *others = names
    table = "".join(f"out[{i}] = (void*){name};\n" for i, name in enumerate(others))
    functors = re.findall(r"^struct .*?^};", "\n".join(kernels[file].values()), re.S | re.M)
    generated = "\n".join(sorted(set(functors)))
    source = f"{kernel_source(file)}{generated}\n__global__ void keep(void** out) {{ {table} }}"
    image, symbol = compile_kernel(source, first, architecture)
    assert symbol in image
    assert image.count(b".text._Z") > len(others)


def test_a_compile_error_carries_the_log():
    with pytest.raises(db.CudaError, match=r'kernel.cu\(2\).*"missing" is undefined') as caught:
        compile_kernel("__global__ void f() {\n missing; }", "f", "sm_90")
    assert caught.value.status_name == "NVRTC_ERROR_COMPILATION"


def test_an_empty_log_overwrites_no_constant():
    """CPython has one object for each single byte, and NVRTC writes a NUL into its buffer."""
    code = """
        import dnnbind as db
        from dnnbind.bindings.cuda._kernel import compile_kernel, nvrtc
        nvrtc.nvrtcCompileProgram = db.check_cuda(lambda *_: 1)
        try:
            compile_kernel("", "f", "sm_90")
        except db.CudaError:
            print(all(bytes([n])[0] == n for n in range(256)), " ".encode())
    """
    assert script_output(code) == "True b' '"


def test_a_missing_header_says_where_headers_come_from():
    with pytest.raises(db.CudaError, match=r"(?s)missing\.h.*extras cu13 and cu12"):
        compile_kernel("#include <missing.h>", "f", "sm_90")


def test_cuda_headers_are_found():
    source = "#include <cuda_fp16.h>\n__global__ void f(__half* x) { *x = __float2half(1); }"
    assert compile_kernel(source, "f", "sm_90")[0].startswith(b"\x7fELF")
