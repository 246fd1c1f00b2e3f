"""The exception classes and the check decorators."""

import ctypes
import pickle
import sys

import pytest

import dnnbind as db
from dnnbind import _statuses, errors
from dnnbind.bindings import cudnn
from tests.helpers.support import needs_cudnn, script_output

CHECKS = [db.check_cuda, db.check_cudnn, db.check_cublas, db.check_curand]


def failure(check, status):
    with pytest.raises(db.NativeError) as caught:
        check(lambda: status)()
    return caught.value


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("result", [0, 3000, (35,), None])
def test_a_check_takes_no_result(check, result):
    with pytest.raises(TypeError, match="takes the function"):
        check(result)


@pytest.mark.parametrize("check", CHECKS)
def test_success_returns_the_values(check):
    results = [check(lambda result=result: result)() for result in (0, (0,), (0, 0), (0, 1, 2))]
    assert results == [None, None, 0, (1, 2)]
    with pytest.raises(TypeError, match="must return a status"):
        check(lambda: None)()


def test_a_failure_names_the_call_and_the_caller():
    @db.check_cudnn
    def set_stream(handle, *, stream):
        """Documented."""
        return 2000, handle

    with pytest.raises(db.CudnnError) as caught:
        set_stream(1, stream=2)
    error, line = caught.value, sys._getframe().f_lineno - 1
    assert (error.status, error.status_name) == (2000, "CUDNN_STATUS_BAD_PARAM")
    assert (error.function, error.location) == ("set_stream", f"{__file__}:{line}")
    assert set_stream.__doc__ == "Documented."


@pytest.mark.parametrize(
    ("check", "status", "kinds"),
    [
        (db.check_cuda, 1, {db.CudaError}),
        (db.check_cuda, 2, {db.CudaError, db.OutOfMemoryError, MemoryError}),
        (db.check_cuda, 123456, {db.CudaError}),
        (db.check_cudnn, 3007, {db.CudnnError, db.NotSupportedError}),
        (db.check_cudnn, 4004, {db.CudnnError, db.OutOfMemoryError, MemoryError}),
        (db.check_cudnn, 77, {db.CudnnError}),
        (db.check_cublas, 3, {db.CublasError, db.OutOfMemoryError, MemoryError}),
        (db.check_cublas, 15, {db.CublasError, db.NotSupportedError}),
        (db.check_curand, 102, {db.CurandError, db.OutOfMemoryError, MemoryError}),
    ],
)
def test_kinds_survive_pickling(check, status, kinds):
    original = failure(check, status)
    error = pickle.loads(pickle.dumps(original))
    known = [getattr(errors, name) for name in errors.__all__ if name.endswith("Error")]
    matching = {kind for kind in (*known, MemoryError) if isinstance(error, kind)}
    assert matching == kinds | {db.NativeError, db.DnnbindError}
    assert (str(error), vars(error)) == (str(original), vars(original))


def test_names_need_no_library():
    code = """
        import sys
        sys.modules["cuda"] = None
        import dnnbind as db
        for check, status in ((db.check_cudnn, 3000), (db.check_cublas, 7), (db.check_curand, 105)):
            try:
                check(lambda: status)()
            except db.NativeError as error:
                print(error.status_name)
    """
    assert script_output(code).split() == [
        "CUDNN_STATUS_NOT_SUPPORTED",
        "CUBLAS_STATUS_INVALID_VALUE",
        "CURAND_STATUS_LENGTH_NOT_MULTIPLE",
    ]


@needs_cudnn
def test_names_are_the_libraries_own():
    cudnn.version()
    major = db.bindings.cublas.version() // 10_000
    for file, function, check, table in (
        ("libcudnn.so.9", "cudnnGetErrorString", db.check_cudnn, _statuses.CUDNN),
        (f"libcublasLt.so.{major}", "cublasLtGetStatusName", db.check_cublas, _statuses.CUBLAS),
    ):
        name = ctypes.CDLL(file)[function]
        name.restype = ctypes.c_char_p
        assert [failure(check, n).status_name for n in table] == [name(n).decode() for n in table]


@needs_cudnn
def test_cuda_python_statuses():
    from cuda.bindings import driver, nvrtc, runtime

    error = failure(db.check_cuda, (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
    assert (error.status_name, isinstance(error, MemoryError)) == ("CUDA_ERROR_OUT_OF_MEMORY", True)
    assert failure(db.check_cuda, (runtime.cudaError_t(1),)).status_name == "cudaErrorInvalidValue"
    assert "invalid argument" in str(failure(db.check_cuda, 1))
    assert isinstance(failure(db.check_cuda, nvrtc.nvrtcResult(1)), MemoryError)
    assert not isinstance(failure(db.check_cuda, nvrtc.nvrtcResult(2)), MemoryError)


@needs_cudnn
def test_cudnn_explains_itself_once():
    with pytest.raises(db.CudnnError, match=r"test_errors.py:\d+: .+") as caught:
        cudnn.ConvolutionDescriptor(padding=(-1, 0))
    assert caught.value.function == "cudnnSetConvolutionNdDescriptor"
    assert str(error := failure(db.check_cudnn, 2000)).endswith(error.location)
