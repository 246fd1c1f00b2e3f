"""A driver for an H100 that runs nothing, so that failures can be injected where there is no GPU.

cuDNN still plans and NVRTC still compiles. Every download gives zeros.
"""

import ctypes
import itertools
from pathlib import Path

from cuda.bindings import driver

from dnnbind import errors
from dnnbind.bindings.cudnn import _graph

OK = driver.CUresult.CUDA_SUCCESS
# No host address is as high.
_FIRST_ADDRESS = 1 << 60
_ATTRIBUTES = {"CAPABILITY_MAJOR": 9, "CAPABILITY_MINOR": 0, "MULTIPROCESSOR_COUNT": 132}
_WITHOUT_EFFECT = """
    cuInit cuCtxPopCurrent cuCtxPushCurrent cuCtxRecordEvent cuCtxSetCurrent cuCtxWaitEvent
    cuEventDestroy cuEventQuery cuEventRecord cuEventSynchronize cuGraphDestroy cuGraphExecDestroy
    cuGraphLaunch cuLaunchKernel cuMemFreeAsync cuMemPoolDestroy cuMemPoolSetAttribute
    cuMemPoolTrimTo cuMemcpyDtoDAsync cuMemsetD8Async cuMemsetD16Async cuMemsetD32Async
    cuStreamDestroy cuStreamSynchronize cuStreamWaitEvent cudnnBackendExecute cudnnSetStream
"""
# These wait for the whole GPU, which fails while a stream is being captured.
_WAITING = "cuCtxSynchronize cuModuleUnload cudnnDestroy"
_MAKERS = """
    cuEventCreate cuGraphInstantiate cuMemAllocFromPoolAsync cuMemPoolCreate cuModuleGetFunction
    cuModuleLoadData cuStreamCreate
"""
_ANSWERS = {
    "cuCtxGetCurrent": 1,
    "cuCtxGetDevice": 0,
    "cuDeviceGet": 0,
    "cuDeviceGetCount": 1,
    "cuDeviceGetName": b"Hollow H100\0",
    "cuDevicePrimaryCtxRetain": 1,
    "cuEventElapsedTime": 0.01,
    "cuFuncGetAttribute": 0,
    "cuGraphNodeGetType": 0,
    "cuMemPoolGetAttribute": 0,
    "cuStreamGetCtx": 1,
    "cuThreadExchangeStreamCaptureMode": 0,
}


def intercept(replace):
    """Put ``replace(name, function)`` under the check of each native function not yet called."""
    check = errors._Library.check

    def checking(library, function):
        name, replacement = function.__name__, replace(function.__name__, function)

        def named(*args):
            return replacement(*args)

        named.__name__ = name
        return check(library, named)

    errors._Library.check = checking


def install(cuda_version=13000, **attributes):
    """Stand in for the driver, in a process that has not started it. Call `intercept` earlier."""
    addresses, capturing = itertools.count(_FIRST_ADDRESS, 1 << 40), set()
    attributes = _ATTRIBUTES | attributes

    def attribute(kind, device):
        return OK, next(value for name, value in attributes.items() if kind.name.endswith(name))

    def copy(dst, src, nbytes, stream):
        if dst < _FIRST_ADDRESS:
            ctypes.memset(dst, 0, nbytes)
        return (OK,)

    def create_cudnn(handle):
        handle._obj.value = next(addresses)
        return 0

    def wait(*_):
        return (driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED if capturing else OK,)

    calls = {name: lambda *_: (OK,) for name in _WITHOUT_EFFECT.split()}
    calls |= dict.fromkeys(_WAITING.split(), wait)
    calls |= {name: lambda *_: (OK, next(addresses)) for name in _MAKERS.split()}
    calls |= {name: lambda *_, value=value: (OK, value) for name, value in _ANSWERS.items()}
    calls |= {
        "cuDriverGetVersion": lambda: (OK, cuda_version),
        "cuDeviceGetAttribute": attribute,
        "cuMemGetInfo": lambda: (OK, 1 << 36, 1 << 36),
        "cuMemcpyAsync": copy,
        "cuGraphGetNodes": lambda *_: (OK, [1], 1),
        "cuStreamBeginCapture": lambda stream, mode: capturing.add(stream) or (OK,),
        "cuStreamEndCapture": lambda stream: capturing.remove(stream) or (OK, next(addresses)),
        "cuStreamIsCapturing": lambda stream: (OK, int(stream in capturing)),
        "cuStreamGetCaptureInfo": lambda stream: (OK, 1, stream, None),
        "cudnnCreate": create_cudnn,
    }
    intercept(calls.get)
    _plan_without_a_handle()


def _plan_without_a_handle():
    start, properties = (
        _graph.Graph.__init__,
        Path(__file__).parents[1] / "data/h100-deviceprop.json",
    )
    text = properties.read_bytes()
    _graph.Graph.__init__ = lambda self, _, dtype: start(self, _graph.described_gpu(text), dtype)
