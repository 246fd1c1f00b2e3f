"""A mock driver for a GPU, so that the CUDA back end can be tested where there is no GPU.

cuDNN still plans and NVRTC still compiles, but no kernel runs. Copies, fills and cuBLAS's products
(not cuBLASLt's) are carried out by NumPy, at once, on memory that starts as zeros.
"""

import collections
import ctypes
import functools
import itertools
import math

import numpy as np
from cuda.bindings import driver
from ml_dtypes import bfloat16

from dnnbind import errors
from dnnbind.bindings._library import Library
from dnnbind.bindings.cublas import raw as cublas
from dnnbind.bindings.cudnn._backend import Descriptor
from tests.helpers.cards import H100

OK = driver.CUresult.CUDA_SUCCESS
TOTAL_BYTES = 80 << 30
# No host address is as high as the first, and no block as large as the spacing.
_FIRST_ADDRESS, _SPACING = 1 << 60, 1 << 40
_MAX_BACKED_BYTES = 64 << 20
_WITHOUT_EFFECT = """
    cuInit cuCtxPopCurrent cuCtxPushCurrent cuCtxRecordEvent cuCtxSetCurrent cuCtxWaitEvent
    cuEventDestroy cuEventQuery cuEventRecord cuEventSynchronize cuGraphDestroy cuGraphExecDestroy
    cuGraphLaunch cuLaunchKernel cuMemPoolDestroy cuMemPoolSetAttribute cuStreamDestroy
    cuStreamSynchronize cuStreamWaitEvent cublasSetMathMode cublasSetWorkspace_v2
    cuFuncSetAttribute cuGraphGetEdges_v2 cuTensorMapEncodeTiled
"""
# These wait for the whole GPU, which fails while a stream is being captured.
_WAITING = "cuCtxSynchronize cuModuleUnload cudnnDestroy cublasDestroy_v2"
_MAKERS = """
    cuEventCreate cuGraphInstantiate cuMemPoolCreate cuModuleGetFunction cuModuleLoadData
    cuStreamCreate
"""
_ANSWERS = {
    "cuCtxGetDevice": 0,
    "cuDeviceGet": 0,
    "cuDeviceGetCount": 1,
    "cuDevicePrimaryCtxRetain": 1,
    "cuEventElapsedTime": 0.01,
    "cuFuncGetAttribute": 0,
    "cuGraphNodeGetType": 0,
    "cuStreamGetCtx": 1,
    "cuThreadExchangeStreamCaptureMode": 0,
}
_DTYPES = {
    cublas.CUDA_R_16F: np.float16,
    cublas.CUDA_R_16BF: bfloat16,
    cublas.CUDA_R_32F: np.float32,
    cublas.CUDA_R_64F: np.float64,
}
_GEMVS = {
    "cublasSgemv_v2_64": np.float32,
    "cublasDgemv_v2_64": np.float64,
    "cublasHSHgemvStridedBatched_64": np.float16,
    "cublasTSTgemvStridedBatched_64": bfloat16,
}


def intercept(replace):
    """Put ``replace(name, function)`` in the place of each native function not yet called."""
    if not _replacers:
        check, unchecked = errors._Library.check, Library.unchecked
        errors._Library.check = lambda library, f: check(library, _replaced(f.__name__, f))
        Library.unchecked = functools.partialmethod(_unchecked, unchecked)
    _replacers.insert(0, replace)


_replacers = []


def _replaced(name, function):
    for replace in _replacers:
        function = replace(name, function)

    def named(*args):
        return function(*args)

    named.__name__ = name
    return named


def _unchecked(library, real, name, *, keep_gil):
    """These return a bare status, and write their answers through pointers."""
    resolve = functools.partial(real, library, name, keep_gil=keep_gil)  # the mock has no library
    function = _replaced(name, lambda *args: resolve()(*args))  # noqa: PLW0108
    return lambda *args: int(result[0] if isinstance(result := function(*args), tuple) else result)


def _address(argument):
    return ctypes.cast(argument, ctypes.c_void_p).value


class MockDriver:
    """Its methods that are named after native functions stand for those."""

    def __init__(self, cuda_version, card, attributes):
        self._version, self._card = cuda_version, card
        self._attributes = {
            "CAPABILITY_MAJOR": card.sm // 10,
            "CAPABILITY_MINOR": card.sm % 10,
            "MULTIPROCESSOR_COUNT": card.multiprocessors,
        } | attributes
        self._addresses = itertools.count(_FIRST_ADDRESS, _SPACING)
        self._sizes, self._memory = {}, {}
        self._stream_of_handle = collections.defaultdict(int)
        self.capturing = set()
        #: The function and the stream of the latest launches.
        self.launches = collections.deque(maxlen=1000)
        #: What the next executions of cuDNN's plans return. One that fails launches nothing.
        self.statuses = collections.deque()
        #: The bytes that the pool has taken from the GPU, and that other libraries have.
        self.reserved = self.foreign = 0

    def functions(self):
        calls = {name: lambda *_: (OK,) for name in _WITHOUT_EFFECT.split()}
        calls |= dict.fromkeys(_WAITING.split(), self._wait)
        calls |= {name: lambda *_: (OK, next(self._addresses)) for name in _MAKERS.split()}
        calls |= {name: lambda *_, value=value: (OK, value) for name, value in _ANSWERS.items()}
        calls |= {name: functools.partial(self._gemv, name) for name in _GEMVS}
        for bits in (8, 16, 32):
            calls[f"cuMemsetD{bits}Async"] = functools.partial(self._memset, f"uint{bits}")
        return calls | {name: getattr(self, name) for name in dir(self) if name.startswith("cu")}

    # ---- The device

    def cuDriverGetVersion(self):
        return OK, self._version

    def cuDeviceGetName(self, length, device):
        return OK, f"Mock {self._card}\0".encode()

    def cuDeviceGetAttribute(self, kind, device):
        known = {"MEMORY_POOLS_SUPPORTED": 1} | self._attributes
        return OK, next(n for name, n in known.items() if kind.name.endswith(name))

    def cuCtxGetCurrent(self, answer=None):
        if answer is not None:
            ctypes.c_void_p.from_address(_address(answer)).value = 1
        return OK, 1

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        self.launches.append(("cuLaunchKernelEx", int.from_bytes(config._obj[32:40], "little")))
        return (OK,)

    # ---- Captures

    def _wait(self, *_):
        return (driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED if self.capturing else OK,)

    def cuStreamBeginCapture(self, stream, mode):
        self.capturing.add(stream)
        return (OK,)

    def cuStreamEndCapture(self, stream):
        if stream not in self.capturing:
            return driver.CUresult.CUDA_ERROR_ILLEGAL_STATE, None
        self.capturing.remove(stream)
        return OK, next(self._addresses)

    def cuStreamIsCapturing(self, stream, answer=None):
        if answer is not None:
            answer[0] = _address(stream) in self.capturing
            return (OK,)
        return OK, int(stream in self.capturing)

    def cuStreamGetCaptureInfo(self, stream):
        return OK, int(stream in self.capturing), stream, None

    def cuGraphGetNodes(self, *_):
        return OK, [1], 1

    # ---- Memory

    def cuMemGetInfo(self):
        return OK, TOTAL_BYTES - self.foreign - self.reserved, TOTAL_BYTES

    def cuMemPoolGetAttribute(self, pool, attribute):
        return OK, self.reserved

    def cuMemPoolTrimTo(self, pool, kept):
        self.reserved = sum(self._sizes.values())
        return (OK,)

    def cuMemAllocFromPoolAsync(self, nbytes, pool, stream):
        """As in the real driver, a request that fails leaves the pool with all that was free."""
        needed, room = sum(self._sizes.values()) + nbytes, TOTAL_BYTES - self.foreign
        self.reserved = max(self.reserved, min(needed, room))
        if needed > room:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self._sizes[ptr := next(self._addresses)] = nbytes
        return OK, ptr

    def cuMemAlloc(self, nbytes):
        return self.cuMemAllocFromPoolAsync(nbytes, None, None)

    def cuMemAllocAsync(self, nbytes, stream):
        return self.cuMemAllocFromPoolAsync(nbytes, None, stream)

    def cuMemFree(self, ptr):
        return self._wait() if self.capturing else self.cuMemFreeAsync(ptr, 1)

    def cuPointerGetAttributes(self, count, kinds, ptr):
        return OK, [2 * (ptr >= _FIRST_ADDRESS), 0]

    def cuMemFreeAsync(self, ptr, stream):
        self._touch(stream, [], [ptr])
        del self._sizes[ptr]
        self._memory.pop(ptr, None)
        return (OK,)

    def cuMemcpyAsync(self, dst, src, nbytes, stream):
        self._touch(stream, [src], [dst])
        if nbytes <= _MAX_BACKED_BYTES:
            target, source = (self._array(ptr, np.uint8, (nbytes,), (1,)) for ptr in (dst, src))
            target[:] = source
        return (OK,)

    cuMemcpyDtoDAsync = cuMemcpyAsync

    def _memset(self, dtype, dst, value, count, stream):
        self._touch(stream, [], [dst])
        if count <= _MAX_BACKED_BYTES:
            self._array(dst, dtype, (count,), (1,))[:] = value
        return (OK,)

    def _touch(self, stream, reads, writes):
        blocks = (
            [ptr // _SPACING for ptr in pointers if ptr >= _FIRST_ADDRESS]
            for pointers in (reads, writes)
        )
        self.touch(stream, *blocks)

    def touch(self, stream, reads, writes):
        """Take note of the blocks that a copy, a fill, a product or a free uses."""

    def _array(self, ptr, dtype, shape, steps):
        """NumPy refuses an array that reaches outside its block."""
        itemsize = np.dtype(dtype).itemsize
        if ptr < _FIRST_ADDRESS:
            block, offset = (ctypes.c_char * (math.prod(shape) * itemsize)).from_address(ptr), 0
        else:
            offset = ptr % _SPACING
            if (block := self._memory.get(base := ptr - offset)) is None:
                block = self._memory[base] = np.zeros(self._sizes[base], np.uint8)
        return np.ndarray(shape, dtype, block, offset, [step * itemsize for step in steps])

    # ---- cuDNN and cuBLAS

    def cudnnCreate(self, handle):
        handle._obj.value = next(self._addresses)
        return 0

    def cudnnSetStream(self, handle, stream):
        self._stream_of_handle[handle] = stream
        return 0

    def cudnnGetStream(self, handle, stream):
        stream._obj.value = self._stream_of_handle[_address(handle)]
        return 0

    cublasCreate_v2, cublasSetStream_v2 = cudnnCreate, cudnnSetStream
    cublasGetStream_v2 = cudnnGetStream

    def cudnnBackendExecute(self, handle, plan, pack):
        if self.statuses and (status := self.statuses.popleft()):
            return status
        self.launches.append(("cudnnBackendExecute", self._stream_of_handle[_address(handle)]))
        return 0

    def cublasLtMatmulAlgoGetHeuristic(self, *args):
        args[-1]._obj.value = 1
        return 0

    def cublasLtMatmul(self, *args):
        self.launches.append(("cublasLtMatmul", _address(args[-1])))
        return 0

    def cublasGemmEx_64(self, *args):
        head, a, b, c = args[:7], args[7:10], args[10:13], args[13:17]
        return self._gemm("cublasGemmEx_64", *head, *a, 0, *b, 0, *c, 0, 1)

    def cublasGemmStridedBatchedEx_64(self, *args):
        return self._gemm("cublasGemmStridedBatchedEx_64", *args[:-2])

    def _gemm(self, name, handle, op_a, op_b, m, n, k, alpha, *rest):
        a, b, beta, c, count = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13]

        def matrices(op, rows, columns, ptr, kind, leading, stride):
            assert leading >= (columns if op else rows)
            steps = (stride, leading, 1) if op else (stride, 1, leading)
            return self._array(ptr, _DTYPES[kind], (count, rows, columns), steps)

        self._touch(self._stream_of_handle[handle], [a[0], b[0]], [c[0]])
        operands = matrices(op_a, m, k, *a), matrices(op_b, k, n, *b), matrices(0, m, n, *c)
        return self._multiply(name, handle, alpha, *operands, beta)

    def _gemv(self, name, handle, op, m, n, alpha, *rest):
        if "Batched" in name:
            rest = *rest[:2], *rest[3:5], *rest[6:9]
        (a, lda, x, incx, beta, y, incy), dtype = rest, _GEMVS[name]
        assert lda >= m
        self._touch(self._stream_of_handle[handle], [a, x], [y])
        matrix = self._array(a, dtype, (m, n), (1, lda))
        matrix = matrix.T if op else matrix
        source = self._array(x, dtype, matrix.shape[1:], (incx,))
        target = self._array(y, dtype, matrix.shape[:1], (incy,))
        return self._multiply(name, handle, alpha, matrix, source, target, beta)

    def _multiply(self, name, handle, alpha, a, b, c, beta):
        self.launches.append((name, self._stream_of_handle[handle]))
        alpha, beta = alpha._obj.value, beta._obj.value
        c[...] = alpha * (a.astype(float) @ b.astype(float)) + (beta and beta * c.astype(float))
        return 0


def install(cuda_version=13000, kind=MockDriver, card=H100, **attributes):
    """Stand in for the driver, in a process that has not started it. Call `intercept` earlier."""
    mock = kind(cuda_version, card, attributes)
    intercept(mock.functions().get)
    link = Descriptor.link_gpu
    Descriptor.link_gpu = lambda self, handle, *attributes: link(self, card.target(), *attributes)
    return mock
