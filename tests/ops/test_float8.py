"""float8 is stored, converted and exchanged, and has no arithmetic."""

import copy
import ctypes
import functools
import itertools
import math
import operator
import pickle
import shutil
import subprocess
import types

import ml_dtypes
import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind._backends.cuda.jit.compile import kernel_source
from dnnbind._core.dtypes import FLOAT8S, as_dtype, is_float8
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import make_spec
from dnnbind._verify.views import VIEW_KINDS
from dnnbind.bindings import _dlpack, cuda
from dnnbind.bindings.cuda._kernel import compile_kernel
from dnnbind.integrations import torch as db_torch
from tests.helpers.support import (
    DTYPES,
    FLOATS,
    INTEGERS,
    ROOT,
    assert_same,
    awkward_view,
    h100_executable,
    needs_cudnn,
    no_kernel,
    script_output,
)
from tests.interop.test_exchange import OldDLPack, OnlyCudaInterface, OnlyDLPack
from tests.planning.test_plan import CALLS

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
# The fraction's bits, the exponent's bias, and the code of the largest finite value.
FORMATS = {E4M3: (3, 7, 0x7E), E5M2: (2, 15, 0x7B)}
OTHER_KINDS = ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
CODES = np.arange(256, dtype="uint8")


@pytest.fixture(params=FORMATS)
def name(request):
    return request.param


@functools.cache
def decoded(name):
    """Return the value of each code in float64, from the format's definition."""
    bits, bias, largest = FORMATS[name]
    values = np.full(128, np.nan)
    for code in range(largest + 1):
        exponent, fraction = divmod(code, 2**bits)
        values[code] = (bool(exponent) + fraction / 2**bits) * 2.0 ** (max(exponent, 1) - bias)
    if name == E5M2:
        values[largest + 1] = np.inf
    return np.concatenate([values, -values])


def midpoints(name):
    finite = decoded(name)[: FORMATS[name][2] + 1]
    return (finite[:-1] + finite[1:]) / 2


def encoded(values, name):
    """Return the nearest finite values, found by a search. A tie goes to the even code."""
    with np.errstate(invalid="ignore"):
        values = np.asarray(values).astype("float64")
    low, high = (np.searchsorted(midpoints(name), abs(values), side) for side in ("left", "right"))
    codes = np.where(low % 2, high, low) + 128 * np.signbit(values)
    return np.where(np.isnan(values), 0x7F, codes).astype("uint8").view(name)


def around_ties(name, dtype):
    """Return every value and tie, their neighbours in `dtype`, and what is out of range."""
    limits = np.finfo(dtype)
    edges = [464, 480, 61440, 65536, limits.max, limits.smallest_subnormal, limits.tiny, np.inf]
    points = np.concatenate([decoded(name)[:128], midpoints(name), edges]).astype(dtype)
    with np.errstate(over="ignore"):
        near = [np.nextafter(points, points.dtype.type(limit)) for limit in (0, np.inf)]
        near += [points * points.dtype.type(1 + s * 2.0**-n) for s in (1, -1) for n in (23, 24, 25)]
    values = np.concatenate([points, *near])
    return np.concatenate([values, -values])


def random_bits(shape, dtype):
    width = np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(256**width, size=shape, dtype=f"u{width}").view(dtype)


def test_the_names(name):
    assert FLOAT8S == (E4M3, E5M2)
    assert as_dtype(name) == as_dtype(getattr(ml_dtypes, name)) == getattr(ml_dtypes, name)
    assert is_float8(as_dtype(name))
    assert not any(is_float8(np.dtype(other)) for other in (*DTYPES, *OTHER_KINDS))


def test_ml_dtypes_is_imported_at_the_first_use(name):
    code = f"""
        import sys
        import dnnbind as db
        db.add(db.full(2, 1, dtype="float16"), 1).to(dtype="uint8")
        print("ml_dtypes" in sys.modules, db.full(1, 2, dtype="{name}").item())
    """
    assert script_output(code, DNNBIND_DEVICE="cpu") == "False 2.0"


# Conversion


def test_known_values(device):
    values = [0.3, 17, 19, 464, 1e9, -math.inf, 2**-10, 10**30]
    e4m3, e5m2 = (db.asarray(values, dtype=name).tolist() for name in FLOAT8S)
    assert e4m3 == [0.3125, 16, 20, 448, 448, -448, 0, 448]
    assert e5m2 == [0.3125, 16, 20, 448, 57344, -57344, 2**-10, 57344]


@pytest.mark.parametrize("source", ["float16", "bfloat16", "int8", "uint8", "int16", "uint16"])
def test_from_every_value_of_a_narrow_type(source, name, device):
    values = np.arange(2**16, dtype="uint16").view(source)
    assert_same(db.asarray(values).to(dtype=name), encoded(values, name))


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_wide_floats_are_rounded_once(source, name, device):
    values = np.concatenate([around_ties(name, source), random_bits(100_000, source)])
    assert_same(db.asarray(values).to(dtype=name), encoded(values, name))


@pytest.mark.parametrize("source", ["bool", "int32", "uint32", "int64", "uint64"])
def test_from_bool_and_wide_integers(source, name, device):
    values = np.arange(-70_000, 70_000).astype(source)
    if source != "bool":
        extremes = np.array([np.iinfo(source).min, np.iinfo(source).max], source)
        values = np.concatenate([values, extremes, random_bits(1000, source)])
    assert_same(db.asarray(values).to(dtype=name), encoded(values, name))


def test_within_the_range_pytorch_agrees(name, device):
    values = around_ties(name, "float32")
    values = values[abs(values) <= decoded(name)[FORMATS[name][2]]]
    expected = torch.from_numpy(values).to(getattr(torch, name)).view(torch.uint8).numpy()
    assert_same(db.asarray(values).to(dtype=name), expected.view(name))


def test_every_code_to_every_type(name, device):
    t, exact = db.asarray(CODES.view(name)), decoded(name)
    is_number = ~np.isnan(exact)
    for target in FLOATS:
        actual = t.to(dtype=target).numpy()
        assert_same(actual[is_number], exact[is_number].astype(target))
        assert np.isnan(actual[~is_number]).all()
    for target in INTEGERS:
        low, high = np.iinfo(target).min, np.iinfo(target).max
        expected = [0 if v != v else round(max(low, min(high, v))) for v in exact.tolist()]
        assert t.to(dtype=target).tolist() == expected, target
    assert t.to(dtype="bool").tolist() == [v != 0 for v in exact.tolist()]
    (other,) = set(FLOAT8S) - {name}
    assert_same(t.to(dtype=other), encoded(exact, other))


@pytest.mark.parametrize("target", FLOATS)
def test_nan_widens_to_the_same_bits_on_every_device(target, name, device):
    nans = db.asarray(CODES[np.isnan(decoded(name))].view(name)).to(dtype=target).numpy()
    expected = {2: 0x7FFF, 4: 0x7FFFFFFF, 8: 0x7FFFFFFFE0000000}[nans.itemsize]
    assert set(nans.view(f"u{nans.itemsize}").tolist()) == {expected}


def test_every_way_of_converting_agrees(name, device):
    values = around_ties(name, "float64")
    expected, empty = encoded(values, name), functools.partial(db.empty, len(values), dtype=name)
    assigned = empty()
    assigned[...] = db.asarray(values)
    for result in (
        db.asarray(values, dtype=name),
        db.asarray(values.tolist(), dtype=name),
        db.asarray(values.astype(">f8"), dtype=name),
        db.asarray(values).to("cpu", dtype=name),
        db.asarray(values).to(dtype=name, out=np.empty(len(values), name)),
        db.Tensor.from_nhwc(values.reshape(1, 1, -1, 1), dtype=name).reshape(-1),
        db.capture(lambda x: x.to(dtype=name), np.zeros_like(values))(values),
        empty().fill(values),
        assigned,
    ):
        assert_same(result, expected)
    for value in (-0.0, math.nan, -math.inf, 1e9, 1.0625 + 1e-12, 1.125 + 1e-12, 2**70, True):
        assert_same(db.full(3, value, dtype=name), encoded([float(value)] * 3, name))
        assert_same(db.asarray(value, dtype=name), encoded(float(value), name))


@pytest.mark.parametrize("other", ["float16", "float64"])
def test_a_large_transpose_converts(other, name, device):
    values = np.resize(around_ties(name, "float32").clip(-65504, 65504), (300, 200)).astype(other)
    narrow = db.empty((200, 300), dtype=name).fill(db.asarray(values).T)
    assert_same(narrow, encoded(values.T, name))
    wide = db.empty((300, 200), dtype=other).fill(narrow.T)
    np.testing.assert_array_equal(wide.numpy(), decoded(name)[encoded(values, name).view("uint8")])


def test_scalars_are_numbers(name, device):
    half = getattr(ml_dtypes, name)(0.5)
    assert db.multiply([4.0], half).tolist() == [2]
    assert db.full(1, half).tolist() == [0.5]
    # NumPy's own promotion gives 16 and NaN.
    assert db.asarray([half, np.int8(17)]).tolist() == [0.5, 17]
    mixed = [ml_dtypes.float8_e4m3fn(1.125), ml_dtypes.float8_e5m2(1024)]
    assert db.asarray(mixed).tolist() == [1.125, 1024]


# The kernels

SOFTWARE = """
template <class T>
__global__ void software(const float* x, T* narrow, const T* codes, float* wide) {
  narrow[global_thread()] = encode_float8<T>(x[global_thread()]);
  wide[global_thread()] = decode_float8(codes[global_thread()]);
}
"""
# What numeric.cuh needs of CUDA, on the host.
ON_THE_HOST = """
#include <algorithm>
#include <bit>
#include <math.h>
using std::max, std::min;
#define __device__
#define asm(...)
float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
unsigned __float2uint_rn(float x) { return rintf(fminf(x, 4e9f)); }
float __double2float_rz(double x) {
  const float nearest = x;
  return fabs(nearest) > fabs(x) ? nextafterf(nearest, 0) : nearest;
}
#include "numeric.cuh"
#define LOOP(name, From, To) extern "C" void name(const From* in, To* out, int64 n) { \\
  for (int64 i = 0; i < n; ++i) out[i] = convert<To>(widen(in[i])); }
LOOP(from_float32, float, FLOAT8)
LOOP(from_float64, double, FLOAT8)
LOOP(to_float32, FLOAT8, float)
"""


def float32_samples():
    """Return every sign, exponent and 7 leading bits, with the last bits clear, 1 and all set."""
    leading = np.arange(2**16, dtype="uint32") << 16
    return np.concatenate([leading, leading | 1, leading | 0xFFFF]).view("float32")


def widened(codes, name):
    exact = decoded(name).astype("float32")
    return np.where(np.isnan(exact), 0x7FFFFFFF, exact.view("uint32")).view("float32")[codes]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_software_conversions_on_the_host(name, tmp_path):
    headers, library = ROOT / "dnnbind/_backends/cuda/jit/include", tmp_path / "float8.so"
    command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", f"-I{headers}", f"-DFLOAT8={name}"]
    subprocess.run([*command, "-xc++", "-", "-o", library], input=ON_THE_HOST.encode(), check=True)

    def run(function, values, dtype):
        result = np.empty(len(values), dtype)
        arguments = values.ctypes, result.ctypes, ctypes.c_int64(len(values))
        getattr(ctypes.CDLL(str(library)), function)(*arguments)
        return result

    doubles = np.concatenate([around_ties(name, "float64"), random_bits(100_000, "float64")])
    for values in (float32_samples(), doubles):
        assert_same(run(f"from_{values.dtype}", values, name), encoded(values, name))
    assert_same(run("to_float32", CODES, "float32"), widened(CODES, name))


@pytest.mark.gpu
def test_the_software_conversions_on_any_gpu(name):
    values = float32_samples()
    codes = np.resize(CODES, len(values))
    with db.options(device="cuda"):
        kernel = cuda.Kernel(kernel_source("planning/hold.cu") + SOFTWARE, f"software<{name}>")
        narrow, wide = db.empty(len(values), dtype=name), db.empty(len(values))
        operands = db.asarray(values), narrow, db.asarray(codes), wide
        kernel(len(values) // 256, 256, *(t.ptr for t in operands))
        db.synchronize()
    assert_same(narrow, encoded(values, name))
    assert_same(wide, widened(codes, name))


@needs_cudnn
@pytest.mark.parametrize("architecture", ["sm_75", "sm_89", "sm_90", "sm_120"])
def test_the_conversions_compile(architecture):
    kernels = {"jit/elementwise.cu": {}, "jit/transpose.cu": {}}

    def note(file, name, generated=""):
        kernels[file][name] = generated
        return no_kernel(file, name)

    others = (*DTYPES, *FLOAT8S) if architecture == "sm_90" else ("int64", "float16", "float64")
    for pair in itertools.product(FLOAT8S, others):
        for src, dst in (pair, pair[::-1]):
            for strides in ((256, 1), (1, 256))[: 1 + (pair[1] == "float16")]:
                source = make_spec((256, 256), strides, as_dtype(src), None)
                target = make_spec((256, 256), (256, 1), as_dtype(dst), None)
                h100_executable(ElementwiseProblem.copy(source, target), compiler=note)
    kernels["planning/hold.cu"] = {f"software<{name}>": SOFTWARE for name in FLOAT8S}
    for file, names in kernels.items():
        table = "".join(f"out[{i}] = (void*){name};\n" for i, name in enumerate(names))
        generated = "\n".join(sorted(set(names.values())))
        source = f"{kernel_source(file)}{generated}\n__global__ void keep(void** out) {{ {table} }}"
        image, _ = compile_kernel(source, "keep", architecture)
        assert image.count(b".text._Z") > len(names) > 1


# Storage


def test_creation_and_reading(name, device):
    assert_same(db.zeros((2, 3), dtype=name), np.zeros((2, 3), name))
    made = db.Tensor.alloc(1, 2, 3, 4, dtype=name)
    assert (made.dtype, made.itemsize, made.nbytes, made.layout) == (name, 1, 24, "NHWC")
    t = db.asarray([[1.5, -0.0], [math.nan, 16]], dtype=name)
    assert t.format() == "[[1.5 -0]\n [nan 16]]"
    assert f"dtype={name}" in repr(t)
    assert (t[0, 0].item(), float(t[1, 1]), int(t[1, 1]), bool(t[0, 1])) == (1.5, 16, 16, False)
    assert type(t.tolist()[0][0]) is float
    assert (16 in t, np.int8(17) in t) == (True, False)
    np.testing.assert_array_equal(db.asarray(CODES.view(name)).tolist(), decoded(name))
    assert_same(db.Tensor.from_ptr(t.ptr, (2, 2), name, device=device, owner=t), t)


@pytest.mark.parametrize("kind", VIEW_KINDS)
def test_moving_keeps_every_bit(kind, name, device):
    values = np.resize(CODES, (2, 4, 8, 5)).view(name)
    t = awkward_view(np.random.default_rng(0), values, kind)
    for moved in (t, t.clone(), t.contiguous(), t.to("cpu"), t.to(layout="NHWC"), copy.copy(t)):
        assert_same(moved, values)
    assert_same(pickle.loads(pickle.dumps(t)), values)
    assert_same(t.T.reshape(-1), values.T.reshape(-1))
    assert_same(db.concat([t, values[:, :1]], 1), np.concatenate([values, values[:, :1]], 1))
    assert_same(db.split(t, sizes=(3, 5), axis=2)[1], values[:, :, 3:])
    assert_same(db.tile(t, 2), np.tile(values, 2))
    assert_same(db.take(t, [3, 0], axis=1), values[:, [3, 0]])
    out = db.empty((2, 4, 8, 10), dtype=name)
    assert_same(db.plan(db.tile, t, 2)(t, out=out), np.tile(values, 2))
    t[0] = t[1]
    assert_same(t, values[[1, 1]])


def test_a_list_joins_as_float8(name, device):
    assert_same(db.concat([np.ones(1, name), [1e9, 0.3]]), encoded([1, 1e9, 0.3], name))


@pytest.mark.parametrize("fmt", [None, "%g"])
def test_the_text_dump_reads_back(fmt, name, device, tmp_path):
    db.save_text(path := tmp_path / "dump.txt", db.asarray(CODES.view(name)), fmt=fmt)
    assert f"Dtype: {name}\nSize_byte: 256\n" in path.read_text()
    back, is_number = db.load_text(path).numpy(), ~np.isnan(decoded(name))
    assert_same(back[is_number], CODES[is_number].view(name))
    assert np.isnan(back[~is_number]).all()


@pytest.mark.parametrize(
    ("dtype", "word"), [(E4M3, "465"), (E4M3, "inf"), (E5M2, "-61440"), (E5M2, "1e999")]
)
def test_a_dump_does_not_saturate(dtype, word, tmp_path):
    db.save_text(path := tmp_path / "dump.txt", np.zeros(1, dtype))
    path.write_text(path.read_text().removesuffix("0\n") + word)
    with pytest.raises(ValueError, match=f"line 7: '{word}' is no {dtype} value"):
        db.load_text(path)


# No arithmetic

MOVING = (db.split, db.tile, db.pad, db.broadcast_to)
DRAWING = (db.random_uniform, db.random_normal)
COMPUTING = [operation for operation in CALLS if operation not in MOVING + DRAWING]


def refused(name, culprit=""):
    return pytest.raises(TypeError, match=f"{culprit}.*{name}, which has no arithmetic.*; convert")


@pytest.mark.parametrize("operation", DRAWING, ids=lambda operation: operation.__name__)
def test_no_numbers_are_drawn(operation, name):
    with pytest.raises(TypeError, match=name):
        operation(3, seed=0, dtype=name)


@pytest.mark.parametrize("operation", COMPUTING, ids=lambda operation: operation.__name__)
def test_no_operation_computes(operation, name, device):
    given = dict(enumerate(CALLS[operation]))
    if isinstance(CALLS[operation][-1], dict):
        given |= given.popitem()[1]
    shapes = {key: shape for key, shape in given.items() if isinstance(shape, list)}

    def call(function, narrow, **more):
        dtypes = {key: name if key in narrow else "float32" for key in shapes}
        values = given | {key: db.zeros(shapes[key], dtype=dtypes[key]) for key in shapes}
        named = {key: value for key, value in values.items() if isinstance(key, str)}
        return function(*(v for k, v in values.items() if k not in named), **named, **more)

    planning = functools.partial(db.plan, operation)
    for function, narrow in itertools.product((operation, planning), (shapes, *zip(shapes))):
        with refused(name):
            call(function, narrow)
    if operation not in (db.boxes.nms, db.nonzero):
        out = db.full(2, 1, dtype=name)
        pair = operation in (db.sort, db.max_argmax, db.topk)
        with refused(name, "out"):
            call(operation, (), out=(out, db.zeros(2, dtype="int64")) if pair else out)
        assert out.tolist() == [1, 1]


def test_no_operator_computes(name, device):
    t = db.full((2, 2), 1, dtype=name)
    for word in ("add", "sub", "mul", "truediv", "pow", "matmul"):
        for form, a, b in ((word, t, t), (word, np.ones((2, 2), "f4"), t), (f"i{word}", t, t)):
            with refused(name):
                getattr(operator, form)(a, b)
    with refused(name):
        _ = -t
    assert t.tolist() == [[1, 1], [1, 1]]


def test_the_error_names_the_float8_operand(name, device):
    t, wide = db.zeros(2, dtype=name), db.zeros(2)
    with refused(name, "^b is"):
        db.add([1.0, 2.0], t)
    with refused(name, "^out is"):
        db.add([1, 2], [3, 4], out=t)
    with refused(name, "^out is"):
        db.plan(db.add, wide, wide)(wide, wide, out=t)
    with refused(name, "^the result's dtype is"):
        db.filter2d(np.zeros((3, 3), "uint8"), [[1]], dtype=name)
    with refused(name, "^scores is"):
        db.boxes.detections([[0.0, 0.0, 1.0, 1.0]] * 2, [0, 1], t)
    with pytest.raises(TypeError, match=f"indices must be integers, not {name}; convert"):
        db.take(wide, t)


def test_no_image_holds_it(name, device, tmp_path):
    pixels = np.zeros((2, 2), name)
    for call in (
        lambda: db.Mat(2, 2, dtype=name),
        lambda: db.Mat.wrap(pixels),
        lambda: db.Mat(2, 2).read(pixels),
        lambda: db.Mat(2, 2).write(pixels),
        lambda: db.image.imwrite(tmp_path / "a.png", pixels),
    ):
        with pytest.raises(TypeError, match=f"{name}.*(convert|asarray)"):
            call()


def test_the_convolution_for_pytorch_refuses_it(name, device):
    x = torch.ones(1, 1, 2, 2, device=device).to(getattr(torch, name))
    with refused(name):
        db_torch.conv2d(x, x)


# Other libraries


@pytest.mark.parametrize("wrap", [lambda t: t, OnlyDLPack, OldDLPack])
def test_pytorch_shares_memory_both_ways(wrap, name, device):
    codes = torch.tensor(CODES, device=device).reshape(4, 8, 8)[:, 1:, ::2]
    theirs = codes.view(getattr(torch, name))
    ours = db.from_dlpack(wrap(theirs))
    back = torch.from_dlpack(wrap(ours))
    assert (ours.ptr, ours.strides, ours.device) == (theirs.data_ptr(), theirs.stride(), device)
    assert (back.data_ptr(), back.stride(), back.dtype) == (ours.ptr, ours.strides, theirs.dtype)
    assert_same(ours, codes.cpu().numpy().view(name))


def test_pytorch_tensors_are_operands_and_outputs(name, device):
    codes, out = torch.tensor(CODES, device=device), torch.zeros(512, device=device).byte()
    for dtype in (name, name, *FLOAT8S, "uint8"):  # on a GPU, a storage remembers its views
        theirs, target = (each.view(getattr(torch, dtype)) for each in (codes, out))
        assert_same(db.tile(theirs, 2), np.tile(CODES, 2).view(dtype))
        assert db.tile(theirs, 2, out=target) is target
    assert out.tolist() == CODES.tolist() * 2
    with refused(name):
        db.sum(codes.view(getattr(torch, name)))


def test_a_capsule_has_the_code_and_version_of_dlpack_1_1(name, device):
    capsule = db.zeros(2, dtype=name).__dlpack__(max_version=(1, 1))
    tensor, header = _dlpack._open(capsule)
    assert (tensor.code, tensor.bits, tensor.lanes) == ({E4M3: 10, E5M2: 12}[name], 8, 1)
    assert (header.major, header.minor) >= (1, 1)
    tensor.bits = 16
    with pytest.raises(TypeError, match="of 16 bits"):
        _dlpack.read(capsule)


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds_are_refused(kind):
    theirs = torch.zeros(2, dtype=torch.uint8).view(getattr(torch, kind))
    interface = {"version": 3, "shape": (0,), "typestr": "<V1", "data": (0, False)}
    for call in (
        lambda: db.zeros(2, dtype=kind),
        lambda: db.asarray(np.zeros(2, kind)),
        lambda: db.asarray(theirs),
        lambda: db.asarray(OnlyDLPack(theirs)),
        lambda: db.asarray(types.SimpleNamespace(__cuda_array_interface__=interface, dtype=kind)),
    ):
        with pytest.raises(TypeError, match=f"{kind} is not supported; use .*{E4M3}, {E5M2}"):
            call()


@pytest.mark.gpu
def test_the_cuda_interface_has_opaque_bytes(name):
    t = db.asarray(CODES.view(name), device="cuda")
    assert t.__cuda_array_interface__["typestr"] == "<V1"
    for typestr in ("<V1", t.dtype.str):
        theirs = OnlyCudaInterface(t, typestr=typestr)
        theirs.dtype = t.dtype
        assert db.asarray(theirs).ptr == t.ptr
        assert_same(db.asarray(theirs), t)
    with pytest.raises(TypeError, match="V1 is not supported"):
        db.asarray(OnlyCudaInterface(t))


@pytest.mark.gpu
def test_jax(name):
    jnp = pytest.importorskip("jax.numpy")
    ours = db.tile(jnp.asarray(CODES.view(name)), 2)
    assert ours.is_gpu
    assert_same(jnp.from_dlpack(ours), np.tile(CODES, 2).view(name))


@pytest.mark.gpu
def test_cupy(name):
    cupy = pytest.importorskip("cupy")
    try:
        theirs = cupy.asarray(CODES).view(name)
    except (TypeError, ValueError):
        pytest.skip("this CuPy holds no float8")
    for _ in range(2):  # the second call takes the fast path
        assert_same(db.tile(theirs, 2), np.tile(CODES, 2).view(name))
