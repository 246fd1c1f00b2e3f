"""The raw modules against the headers, a C++ compiler and the real libraries. None needs a GPU."""

import ctypes
import functools
import gc
import importlib
import importlib.metadata
import os
import re
import shutil
import types
import weakref
from ctypes import byref, c_float, c_int, c_void_p

import numpy as np
import pytest
import torch

import dnnbind as db
from dnnbind.bindings import cublas, cublaslt, cuda, cudnn, curand
from dnnbind.bindings._function import Function
from dnnbind.bindings._library import Library
from dnnbind.bindings._owner import own
from tests.helpers.support import ROOT, copy_of_cudnn, needs_cudnn, numpy_dtype, script_output
from tools import c_headers

pytestmark = needs_cudnn

#: Each module's prefix, its wheel, and the files that declare its API. The first includes the rest.
MODULES = {
    cudnn.raw: ("cudnn", "nvidia-cudnn-cu13", ["cudnn.h", "cudnn_*.h"]),
    cublas.raw: ("cublas", "nvidia-cublas", ["cublasXt.h", "cublas_v2.h", "cublas_api.h"]),
    cublaslt.raw: ("cublasLt", "nvidia-cublas", ["cublasLt.h"]),
    curand.raw: ("curand", "nvidia-curand", ["curand.h"]),
}
each_module = pytest.mark.parametrize("raw", MODULES, ids=[each[0] for each in MODULES.values()])


def require(condition, reason):
    """Skip a test that cannot run here, unless it is CI that runs it."""
    if not condition:
        (pytest.fail if os.environ.get("REQUIRE_HEADERS") else pytest.skip)(reason)


def generated_from(raw):
    return re.search(r"from \w+ (\d+\.\d+)\.", raw.__doc__)[1]


@pytest.fixture
def headers():
    """Require the wheels that the modules were generated from, and the tools that read them."""
    for raw, (_, wheel, _) in MODULES.items():
        installed = next(
            (each.version for each in importlib.metadata.distributions(name=wheel)), ""
        )
        version = generated_from(raw)
        require(installed.startswith(f"{version}."), f"needs {wheel} {version}")
    for tool in (os.environ.get("CXX", "c++"), "nm"):
        require(shutil.which(tool), f"needs {tool}")


def header_text(wheel, patterns):
    """Return some headers without their comments, read by other means than the generator's."""
    files = [f for f in importlib.metadata.files(wheel) if any(map(f.match, patterns))]
    return re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", "".join(f.read_text() for f in files))


def members(raw, test):
    return {name: each for name, each in vars(raw).items() if test(each) and name[0] != "_"}


def functions(raw):
    return members(raw, lambda each: isinstance(each, Function))


def assert_the_compiler_agrees(header, expected):
    assert expected
    assert dict(zip(expected, c_headers.evaluate(header, expected), strict=True)) == expected


# ---- What is declared


@each_module
def test_constants_have_the_compilers_values(raw, headers):
    constants = members(raw, lambda each: isinstance(each, int | float))
    assert_the_compiler_agrees(MODULES[raw][2][0], constants)


@each_module
def test_types_have_the_compilers_sizes_and_offsets(raw, headers):
    expected = {}
    for name, kind in members(raw, lambda each: hasattr(each, "from_address")).items():
        expected |= {f"sizeof({name})": ctypes.sizeof(kind)}
        expected |= {f"alignof({name})": ctypes.alignment(kind)}
        for field, field_type in getattr(kind, "_fields_", ()):
            member = f"(({name}*)0)->{field}"
            expected |= {
                f"offsetof({name}, {field})": getattr(kind, field).offset,
                f"sizeof({member})": getattr(kind, field).size,
                f"std::is_floating_point<decltype({member})>::value": is_float(field_type),
            }
    assert_the_compiler_agrees(MODULES[raw][2][0], expected)


def is_float(c_type):
    return c_type in (ctypes.c_float, ctypes.c_double)


@each_module
def test_functions_have_the_compilers_types(raw, headers):
    _, wheel, patterns = MODULES[raw]
    declared = set(re.findall(r"\w+", header_text(wheel, patterns)))
    by_header = {}
    for name, function in functions(raw).items():
        expected = by_header.setdefault(patterns[0] if name in declared else "cublas.h", {})
        result, parameters = repr(function).removesuffix(")").split(f" {function.__name__}(")
        expected[f"sizeof(static_cast<{result} (*)({parameters})>({name}))"] = 8  # or no build
        kinds = [each.rpartition(" ")[0] for each in parameters.split(", ") if each]
        pairs = zip([result, *kinds], [function.restype, *function.argtypes], strict=True)
        for kind, c_type in (pair for pair in pairs if pair[1]):
            expected[f"sizeof({kind})"] = ctypes.sizeof(c_type)
            expected[f"std::is_floating_point<{kind}>::value"] = is_float(c_type)
    for header, expected in by_header.items():
        assert_the_compiler_agrees(header, expected)


@each_module
def test_every_enum_member_and_struct_is_there(raw, headers):
    text = header_text(*MODULES[raw][1:])
    bodies = re.findall(r"\benum\s*\w*\s*\{(.*?)\}", text, re.S)
    names = {name for body in bodies for name in re.findall(r"(?:^|,)\s*(\w+)", body)}
    assert len(names) > 40
    assert names - members(raw, lambda each: type(each) is int).keys() == set()
    for name in re.findall(r"typedef struct\s*\w*\s*\{.*?\}\s*(\w+)", text, re.S):
        assert issubclass(getattr(raw, name), ctypes.Structure)


@each_module
def test_every_exported_function_of_the_headers_is_bound(raw, headers):
    prefix, wheel, _ = MODULES[raw]
    words = set(re.findall(r"\w+", header_text(wheel, ["*.h"])))
    public = c_headers.exported(wheel, prefix) & words
    assert len(public) > 20
    assert public - functions(raw).keys() == set()


@each_module
def test_every_function_resolves_but_for_those_that_the_manual_names(raw):
    version = generated_from(raw)
    loaded = ".".join(map(str, raw._library.version()[:2]))
    require(loaded == version, f"needs {MODULES[raw][0]} {version}, not {loaded}")
    missing = set()
    for function in functions(raw).values():
        assert len(function._converters) == len(function.argtypes)
        try:
            assert function._native.__name__ == function.__name__
        except db.LibraryNotFoundError:
            missing.add(function.__name__)
    page = (ROOT / "docs/coverage.md").read_text("utf-8").partition("that the library lacks")[2]
    assert missing == set(re.findall(r"\w+", page)) & functions(raw).keys()


def test_the_v2_functions_have_their_macro_names():
    found = functions(cublas.raw)
    names = [name for name in found if "_v2" in name]
    assert len(names) > 300
    assert [name for name in names if found[name.replace("_v2", "")] is not found[name]] == []


@each_module
def test_the_stub_has_every_name(raw):
    stub = (ROOT / f"{raw.__name__.replace('.', '/')}.pyi").read_text("utf-8")
    names = set(re.findall(r"^(?:def |class )?([A-Za-z]\w*)(?:\(|:| =)", stub, re.M))
    assert names == members(raw, lambda each: True).keys() - {"ctypes", "functools", "Function"}


# ---- Loading and errors

MAPPED = """
import re
def mapped():
    return re.findall(r"/lib((?:cud|cublas|curand|nvrtc)\\w*)\\.so", open("/proc/self/maps").read())
"""


def test_importing_loads_nothing():
    code = """
import sys, dnnbind
print([name for name in sys.modules if name.endswith(".raw")])
for name in ("cudnn", "cublas", "cublaslt", "curand"):
    raw = getattr(dnnbind.bindings, name).raw
    [repr(each) for each in vars(raw).values()]
print(mapped())
"""
    assert script_output(MAPPED + code).split() == ["[]", "[]"]


RECURRENT = """
import ctypes, dnnbind
from dnnbind.bindings.cudnn import raw
raw.cudnnCreateTensorDescriptor(ctypes.c_void_p())
print("cudnn_adv" in mapped())
try:
    raw.cudnnCreateRNNDescriptor(ctypes.c_void_p())
    print("cudnn_adv" in mapped())
except dnnbind.LibraryNotFoundError as error:
    print(error)
"""


def test_cudnns_adv_part_loads_on_demand():
    assert script_output(MAPPED + RECURRENT).split() == ["False", "True"]


def test_without_the_adv_part_only_its_functions_fail(tmp_path):
    shim = copy_of_cudnn(tmp_path / "cudnn", without="adv") / "libcudnn.so.9"
    output = script_output(f"import ctypes; ctypes.CDLL({str(shim)!r})" + MAPPED + RECURRENT)
    assert re.match(r"False\nThe cuDNN in .* lacks libcudnn_adv", output)


@each_module
def test_a_missing_function_fails_when_called_and_names_the_version(raw, monkeypatch):
    library, name = raw._library, f"{MODULES[raw][0]}OfTheFuture"
    monkeypatch.setattr(library, "functions", dict(library.functions))
    function = Function(library, vars(raw), f"int {name}(int n)")
    version = re.escape(".".join(map(str, library.version())))
    with pytest.raises(db.LibraryNotFoundError, match=rf"{version} has no {name}"):
        function(1)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "status"),
    [
        (cudnn.raw.cudnnGetProperty, (99, c_int()), db.CudnnError, "CUDNN_STATUS_"),
        (cublas.raw.cublasGetProperty, (99, c_int()), db.CublasError, "CUBLAS_STATUS_"),
        (cublaslt.raw.cublasLtGetProperty, (99, c_int()), db.CublasError, "CUBLAS_STATUS_"),
        (curand.raw.curandGetProperty, (99, c_int()), db.CurandError, "CURAND_STATUS_"),
    ],
    ids=[each[0] for each in MODULES.values()],
)
def test_a_failing_status_raises(function, arguments, error, status):
    with pytest.raises(error) as caught:
        function(*arguments)
    raw = next(raw for raw in MODULES if function.__name__ in vars(raw))
    assert caught.value.status_name.startswith(status)
    assert getattr(raw, caught.value.status_name) == caught.value.status != 0
    assert caught.value.function == function.__name__
    assert caught.value.location.startswith(f"{__file__}:")


def test_other_results_are_returned():
    major = c_int()
    assert cudnn.raw.cudnnGetProperty(cudnn.raw.MAJOR_VERSION, major) is None
    assert cudnn.raw.cudnnGetVersion() // 10000 == major.value == 9
    assert cudnn.raw.cudnnGetErrorString(2000) == b"CUDNN_STATUS_BAD_PARAM"


# ---- Arguments


def received(parameter, value):
    """Return what C gets for a parameter: an int, a float, or ``None`` for a null pointer."""
    got = []

    def stand_in(name):
        return ctypes.CFUNCTYPE(None, *function.argtypes)(got.append)

    library = Library("f", "f", None)
    library.symbol = stand_in
    names = vars(cudnn.raw) | vars(cublas.raw) | vars(cublaslt.raw)
    function = Function(library, names, f"void f({parameter})")
    function(value)
    return got[0]


def gpu_array(dtype):
    """Return what looks like an array of CuPy, JAX or Numba, at the address 8192."""
    interface = {"shape": (4,), "typestr": np.dtype(dtype).str, "data": (8192, False), "version": 3}
    return types.SimpleNamespace(__cuda_array_interface__=interface, dtype=np.dtype(dtype))


def owner(kind):
    return own(kind, 8192, lambda ptr: None)


FLOATS = np.zeros(4, "float32")
NUMBER, SLOT, TYPED_SLOT = c_float(), c_void_p(), ctypes.POINTER(ctypes.c_uint)()
CALLBACK_SLOT, ALGORITHM = cudnn.raw.cudnnCallback_t(), cublaslt.raw.cublasLtMatmulAlgo_t()
OPAQUE = cublaslt.raw.cublasLtMatmulDescOpaque_t()
PARAMETER = torch.nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("parameter", "value", "expected"),
    [
        ("int n", -(2**31), -(2**31)),
        ("int n", np.int64(3), 3),
        ("int n", True, 1),
        ("size_t n", ctypes.c_size_t(2**63), 2**63),
        ("cudnnConvolutionFwdAlgo_t algo", cudnn.ForwardAlgorithm(2), 2),
        ("float x", 2, 2.0),
        ("double x", c_float(0.5), 0.5),
        ("void* p", None, None),
        ("void* p", 0, None),
        ("void* udata", 7, 7),
        ("void* p", 2**63, 2**63),
        ("float* p", memoryview(FLOATS), FLOATS.ctypes.data),
        ("void* p", np.uint64(8192), 8192),
        ("float* p", c_void_p(8192), 8192),
        ("float* p", types.SimpleNamespace(ptr=8192), 8192),
        ("float* p", gpu_array("float32"), 8192),
        ("float* p", gpu_array("uint8"), 8192),
        ("unsigned* p", gpu_array("int32"), 8192),
        ("cuComplex* p", gpu_array("complex64"), 8192),
        ("float* const* p", gpu_array("int64"), 8192),
        ("float* p", FLOATS[1:], FLOATS.ctypes.data + 4),
        ("float* p", torch.from_numpy(FLOATS), FLOATS.ctypes.data),
        ("float* p", (c_float * 4).from_buffer(FLOATS), FLOATS.ctypes.data),
        ("__nv_bfloat16* p", PARAMETER, PARAMETER.data_ptr()),
        ("const float* alpha", NUMBER, ctypes.addressof(NUMBER)),
        ("const void* alpha", byref(NUMBER), ctypes.addressof(NUMBER)),
        ("float* p", ctypes.pointer(NUMBER), ctypes.addressof(NUMBER)),
        ("cudnnHandle_t* handle", SLOT, ctypes.addressof(SLOT)),
        ("cudnnHandle_t* handle", byref(SLOT), ctypes.addressof(SLOT)),
        ("cudnnHandle_t* handle", ctypes.pointer(SLOT), ctypes.addressof(SLOT)),
        ("unsigned int** p", TYPED_SLOT, ctypes.addressof(TYPED_SLOT)),
        ("cudnnCallback_t* p", CALLBACK_SLOT, ctypes.addressof(CALLBACK_SLOT)),
        ("const cublasLtMatmulAlgo_t* algo", ALGORITHM, ctypes.addressof(ALGORITHM)),
        ("cublasLtMatmulDesc_t d", OPAQUE, ctypes.addressof(OPAQUE)),
        ("cublasLtMatmulDesc_t d", byref(OPAQUE), ctypes.addressof(OPAQUE)),
        ("cudnnHandle_t handle", c_void_p(8192), 8192),
        ("cudaStream_t s", None, None),
        ("cudaStream_t s", types.SimpleNamespace(cuda_stream=8192), 8192),
        ("cudaStream_t s", types.SimpleNamespace(__cuda_stream__=lambda: (0, 8192)), 8192),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_an_argument_arrives(parameter, value, expected):
    assert received(parameter, value) == expected


@pytest.mark.parametrize(
    ("parameter", "value", "error", "words"),
    [
        ("int n", 2**31, ValueError, "to 2147483647, not 2147483648"),
        ("size_t n", -1, ValueError, "from 0"),
        ("int n", 1.0, TypeError, "an integer"),
        ("cudnnDataType_t t", "float32", TypeError, "an integer"),
        ("float x", "1", TypeError, "a real number"),
        ("void* p", -1, ValueError, "no address"),
        ("void* p", np.int64(-1), ValueError, "no address"),
        ("void* p", 2**64, ValueError, "no address"),
        ("const void* values", 7, ValueError, "no address"),
        ("int* n", np.int32(8192), TypeError, "no address"),
        ("int* n", ctypes.c_byte(), TypeError, "given int8"),
        ("int* n", memoryview(FLOATS), TypeError, "given float32"),
        ("void* p", memoryview(b"text"), ValueError, "read-only"),
        ("const void* alpha", 1.0, TypeError, "ctypes.c_float"),
        ("const void* beta", 0, ValueError, "ctypes.c_float"),
        ("void* p", "text", TypeError, "not str"),
        ("void* p", b"text", ValueError, "read-only"),
        ("float* p", np.broadcast_to(FLOATS, (2, 4)), ValueError, "read-only"),
        ("const int* dims", np.arange(4), TypeError, "int32, but was given int64"),
        ("const int* dims", np.ones(4, ">i4"), TypeError, "given >i4"),
        ("const int* dims", np.ones(4, "int32")[::-1], ValueError, "contiguous"),
        ("const int* dims", [1, 2**31], ValueError, "each entry"),
        ("const int* dims", [1.5], TypeError, "each entry"),
        ("int* dims", [0, 0], TypeError, "not list"),
        ("const int* devSeqLengths", [1], TypeError, "not list"),
        ("float* const* Aarray", [8192], TypeError, "not list"),
        ("const float* x", [1.0], TypeError, "not list"),
        ("size_t* size", c_int(), TypeError, "uint64, but was given int32"),
        ("const float* alpha", byref(c_int()), TypeError, "given int32"),
        ("const double* alpha", c_float(), TypeError, "given float32"),
        ("const cuComplex* alpha", c_float(), TypeError, "two floats"),
        ("float* p", gpu_array("int32"), TypeError, "given int32"),
        ("__half* p", PARAMETER, TypeError, "float16, but was given bfloat16"),
        ("cublasLtMatmulHeuristicResult_t* r", ALGORITHM, TypeError, "given structs of 64"),
        ("cudnnTensorDescriptor_t xDesc", FLOATS, TypeError, "not ndarray"),
        ("cudnnHandle_t handle", byref(SLOT), TypeError, "such a handle"),
        ("cudnnHandle_t handle", ctypes.c_size_t(8192), TypeError, "such a handle"),
        ("cudnnHandle_t handle", -1, TypeError, "not -1"),
        ("cudaStream_t s", "default", TypeError, "stream must be"),
        ("cudnnCallback_t f", "print", TypeError, "a function"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_a_bad_argument_is_named(parameter, value, error, words):
    with pytest.raises(error, match=f"^f: {re.escape(parameter)}.*{words}"):
        received(parameter, value)


def test_the_number_of_arguments_is_checked():
    with pytest.raises(TypeError, match=r"\(int\* version\) takes 1 arguments, not 2"):
        curand.raw.curandGetVersion(None, None)


@pytest.mark.parametrize(
    ("c_type", "dtype"), [("float", "float32"), ("__nv_bfloat16", "bfloat16"), ("void", "int16")]
)
def test_a_tensor_is_memory_but_no_handle(c_type, dtype, device):
    tensor = db.asarray(np.zeros(4, numpy_dtype(dtype)))[1:]
    assert received(f"{c_type}* p", tensor) == tensor.ptr
    with pytest.raises(TypeError, match=f"float64, but was given {dtype}"):
        received("double* p", tensor)
    with pytest.raises(TypeError, match="not Tensor"):
        received("cudnnTensorDescriptor_t xDesc", tensor)


def test_cuda_pythons_objects_are_addresses():
    driver = importlib.import_module("cuda.bindings.driver")
    assert received("float* p", driver.CUdeviceptr(8192)) == 8192
    assert received("cudaStream_t s", driver.CUstream(8192)) == 8192
    assert received("cudaGraph_t g", driver.CUgraph(8192)) == 8192


@pytest.mark.parametrize(
    ("c_type", "fitting", "other"),
    [
        ("cudnnHandle_t", "cudnn.Handle", "cublas.Handle"),
        ("cublasLtHandle_t", "cublas.Handle", "cudnn.Handle"),
        ("cudnnFilterDescriptor_t", "cudnn.FilterDescriptor", "cudnn.TensorDescriptor"),
        ("cudnnTensorDescriptor_t", "cudnn.TensorDescriptor", "cuda.Memory"),
    ],
)
def test_an_owner_must_be_open_and_of_the_right_kind(c_type, fitting, other):
    with owner(fitting) as right, owner(other) as wrong:
        assert received(f"{c_type} h", right) == 8192
        with pytest.raises(TypeError, match=f"{c_type} h .* not {other}"):
            received(f"{c_type} h", wrong)
    with pytest.raises(ValueError, match="closed"):
        received(f"{c_type} h", right)


@pytest.mark.parametrize(
    "array",
    [
        list,
        tuple,
        functools.partial(np.array, dtype="int32"),
        functools.partial(torch.tensor, dtype=torch.int32),
        lambda values: (c_int * 4)(*values),
    ],
    ids=["list", "tuple", "numpy", "torch", "ctypes"],
)
def test_cudnn_reads_an_array_of_ints(array):
    with cudnn.TensorDescriptor((1, 1, 1, 1)) as xd:
        shape, strides = [2, 3, 4, 5], [60, 1, 15, 3]
        cudnn.raw.cudnnSetTensorNdDescriptor(xd, 0, 4, array(shape), array(strides))
        numbers = [c_int() for _ in range(9)]
        cudnn.raw.cudnnGetTensor4dDescriptor(xd, *numbers)
    assert [number.value for number in numbers[1:]] == shape + strides


@pytest.mark.parametrize("wrap", ["", "raw.cudnnCallback_t"])
def test_a_callback_is_called_after_its_last_reference_is_gone(wrap):
    code = f"""
        import contextlib, gc, dnnbind
        from dnnbind.bindings.cudnn import raw

        def report(severity, user_data, details, message):
            version = raw.cudnnDebug_t.from_address(details).cudnn_version
            print(severity == raw.CUDNN_SEV_ERROR, user_data, version // 10000)

        raw.cudnnSetCallback(raw.CUDNN_SEV_ERROR_EN, 7, {wrap}(report))
        del report
        gc.collect()
        with contextlib.suppress(dnnbind.CudnnError):
            raw.cudnnSetTensorNdDescriptor(None, 0, -1, None, None)
    """
    assert script_output(code) == "True 7 9"


def test_no_array_is_kept():
    version = np.zeros(1, "int32")
    curand.raw.curandGetVersion(version)
    assert version[0] == curand.version()
    reference = weakref.ref(version)
    del version
    gc.collect()
    assert reference() is None


def test_a_path_is_text(tmp_path):
    code = f"""
        import pathlib
        from dnnbind.bindings.cublaslt import raw
        raw.cublasLtLoggerOpenFile(pathlib.Path({str(tmp_path)!r}, "lt.log"))
    """
    script_output(code)
    assert (tmp_path / "lt.log").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["dnnbind", "torch", "cupy"])
def test_another_librarys_arrays_and_stream(library):
    values = np.arange(8, dtype="float32")
    if library == "dnnbind":
        array, stream = functools.partial(db.asarray, device="cuda"), cuda.Stream()
    elif library == "cupy":
        cupy = pytest.importorskip("cupy")
        array, stream = cupy.asarray, cupy.cuda.Stream()
    elif torch.cuda.is_available():
        array, stream = functools.partial(torch.tensor, device="cuda"), torch.cuda.Stream()
    else:
        pytest.skip("needs PyTorch with CUDA")
    x, y = array(values), array(values[::-1].copy())
    db.synchronize("cuda")
    with cublas.Handle() as handle:
        cublas.raw.cublasSetStream(handle, stream)
        cublas.raw.cublasSaxpy(handle, 8, c_float(2), x, 1, y, 1)
        stream.synchronize()
    np.testing.assert_array_equal(db.asarray(y).numpy(), 2 * values + values[::-1])
