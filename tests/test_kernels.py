"""NVRTC compiles every kernel for every supported architecture. No GPU is needed."""

import pytest
from support import ACTIVATIONS, FLOATS, needs_cudnn

import dnnbind as db
from dnnbind._backends.cuda import elementwise
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.spec import make_spec
from dnnbind.bindings.cuda._kernel import compile_kernel

pytestmark = needs_cudnn

DTYPES = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", *FLOATS)


def spec(dtype, strides=(64, 1)):
    return make_spec((5, 64), strides, as_dtype(dtype), None)


def every_kernel():
    names = []
    for dst in DTYPES:
        elementwise.fill_kernel(names.append, spec(dst, (2**33, 2)))
        for src in DTYPES:
            elementwise.copy_kernel(names.append, spec(dst), spec(src, (1, 5)))
    for dtype in FLOATS:
        elementwise.epilogue_kernel(names.append, spec(dtype), [], None)
        for activation in ACTIVATIONS:
            terms = [spec(dtype), spec("float32", (1, 0))]
            elementwise.epilogue_kernel(names.append, spec(dtype), terms, activation)
    return sorted(set(names))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_100"])
def test_every_kernel_compiles(architecture):
    first, *others = every_kernel()
    table = "".join(f"out[{i}] = (void*){name};\n" for i, name in enumerate(others))
    source = f"{elementwise.kernel_source()}\n__global__ void keep(void** out) {{ {table} }}"
    image, symbol = compile_kernel(source, first, architecture)
    assert symbol in image
    assert image.count(b".text._Z11elementwise") > len(others)


def test_a_compile_error_carries_the_log():
    with pytest.raises(db.CudaError, match=r'kernel.cu\(2\).*"missing" is undefined') as caught:
        compile_kernel("__global__ void f() {\n missing; }", "f", "sm_90")
    assert caught.value.status_name == "NVRTC_ERROR_COMPILATION"


def test_cuda_headers_are_found():
    source = "#include <cuda_fp16.h>\n__global__ void f(__half* x) { *x = __float2half(1); }"
    assert compile_kernel(source, "f", "sm_90")[0].startswith(b"\x7fELF")
