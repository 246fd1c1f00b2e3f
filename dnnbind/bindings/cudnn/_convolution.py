"""The three classic convolutions, their algorithm search, and the bias."""

from __future__ import annotations

import contextlib
import ctypes
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from dnnbind._core.arguments import stream_handle
from dnnbind._core.dtypes import FLOAT32, is_half
from dnnbind._core.options import current_options
from dnnbind.bindings._arguments import capacity, member, scalar
from dnnbind.bindings._library import create_handle
from dnnbind.bindings.cuda._memory import call_with_scratch, gpu_address
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._descriptors import (
    ConvolutionDescriptor,
    FilterDescriptor,
    TensorDescriptor,
)
from dnnbind.bindings.cudnn._generated import (
    BackwardDataAlgorithm,
    BackwardFilterAlgorithm,
    ForwardAlgorithm,
)
from dnnbind.bindings.cudnn._handle import Handle
from dnnbind.bindings.cudnn._loading import take_last_error
from dnnbind.errors import NotSupportedError

_Operand = tuple[str, TensorDescriptor | FilterDescriptor, Any]


class AlgorithmTiming(NamedTuple):
    """One result of `find_forward_algorithms`."""

    algorithm: ForwardAlgorithm
    time_ms: float
    workspace_bytes: int


class _Direction(NamedTuple):
    """The names of the functions for one of the three convolutions."""

    algorithms: type[enum.IntEnum]
    rank: str
    workspace_size: str
    run: str


_FORWARD = _Direction(
    ForwardAlgorithm,
    "cudnnGetConvolutionForwardAlgorithm_v7",
    "cudnnGetConvolutionForwardWorkspaceSize",
    "cudnnConvolutionForward",
)
_BACKWARD_DATA = _Direction(
    BackwardDataAlgorithm,
    "cudnnGetConvolutionBackwardDataAlgorithm_v7",
    "cudnnGetConvolutionBackwardDataWorkspaceSize",
    "cudnnConvolutionBackwardData",
)
_BACKWARD_FILTER = _Direction(
    BackwardFilterAlgorithm,
    "cudnnGetConvolutionBackwardFilterAlgorithm_v7",
    "cudnnGetConvolutionBackwardFilterWorkspaceSize",
    "cudnnConvolutionBackwardFilter",
)


def find_forward_algorithms(
    handle: Handle,
    xd: TensorDescriptor,
    wd: FilterDescriptor,
    cd: ConvolutionDescriptor,
    yd: TensorDescriptor,
) -> list[AlgorithmTiming]:
    """Time the algorithms that can run this convolution, fastest first. Waits for the GPU."""
    descriptors = (xd.ptr, wd.ptr, cd.ptr, yd.ptr)
    timings: dict[int, AlgorithmTiming] = {}
    for result in _search(raw.cudnnFindConvolutionForwardAlgorithm, handle, descriptors):
        # cuDNN also times math types that the descriptor does not allow, under the same name.
        tensor_cores = result.mathType not in (raw.CUDNN_DEFAULT_MATH, raw.CUDNN_FMA_MATH)
        if result.algo in timings or (tensor_cores and cd._math == raw.CUDNN_FMA_MATH):
            continue
        try:
            nbytes = _workspace_size(_FORWARD, handle, descriptors, result.algo)
        except NotSupportedError:
            continue
        algorithm = ForwardAlgorithm(result.algo)
        timings[algorithm] = AlgorithmTiming(algorithm, result.time, nbytes)
    return list(timings.values())


def forward_workspace_size(
    handle: Handle,
    xd: TensorDescriptor,
    wd: FilterDescriptor,
    cd: ConvolutionDescriptor,
    yd: TensorDescriptor,
    algorithm: ForwardAlgorithm | str,
) -> int:
    """Return the bytes of workspace that `algorithm` needs for this convolution."""
    descriptors = (xd.ptr, wd.ptr, cd.ptr, yd.ptr)
    return _workspace_size(_FORWARD, handle, descriptors, member(ForwardAlgorithm, algorithm))


def convolution_forward(
    handle: Handle,
    xd: TensorDescriptor,
    x: Any,
    wd: FilterDescriptor,
    w: Any,
    cd: ConvolutionDescriptor,
    yd: TensorDescriptor,
    y: Any,
    *,
    algorithm: ForwardAlgorithm | str | None = None,
    workspace: Any = None,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``y = alpha * conv(x, w) + beta * y`` on the handle's stream.

    Without an `algorithm`, it takes cuDNN's first choice that is neither FFT nor Winograd and fits
    the workspace. Without a `workspace`, it allocates one in stream order.
    """
    operands = ("x", xd, x), ("w", wd, w), ("y", yd, y)
    _convolve(_FORWARD, handle, cd, operands, algorithm, workspace, alpha, beta)


def convolution_backward_data(
    handle: Handle,
    wd: FilterDescriptor,
    w: Any,
    dyd: TensorDescriptor,
    dy: Any,
    cd: ConvolutionDescriptor,
    dxd: TensorDescriptor,
    dx: Any,
    *,
    algorithm: BackwardDataAlgorithm | str | None = None,
    workspace: Any = None,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``dx = alpha * gradient + beta * dx``, with the keywords of `convolution_forward`."""
    operands = ("w", wd, w), ("dy", dyd, dy), ("dx", dxd, dx)
    _convolve(_BACKWARD_DATA, handle, cd, operands, algorithm, workspace, alpha, beta)


def convolution_backward_filter(
    handle: Handle,
    xd: TensorDescriptor,
    x: Any,
    dyd: TensorDescriptor,
    dy: Any,
    cd: ConvolutionDescriptor,
    dwd: FilterDescriptor,
    dw: Any,
    *,
    algorithm: BackwardFilterAlgorithm | str | None = None,
    workspace: Any = None,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """Queue ``dw = alpha * gradient + beta * dw``, with the keywords of `convolution_forward`."""
    operands = ("x", xd, x), ("dy", dyd, dy), ("dw", dwd, dw)
    _convolve(_BACKWARD_FILTER, handle, cd, operands, algorithm, workspace, alpha, beta)


def add_tensor(
    handle: Handle,
    bd: TensorDescriptor,
    b: Any,
    yd: TensorDescriptor,
    y: Any,
    *,
    alpha: float = 1,
    beta: float = 1,
) -> None:
    """Queue ``y = alpha * b + beta * y``. Axes of size 1 in `b` are broadcast."""
    scaled_b = scalar(alpha, yd.dtype), bd.ptr, _pointer("b", bd, b)
    scaled_y = scalar(beta, yd.dtype), yd.ptr, _pointer("y", yd, y)
    handle._launch(raw.cudnnAddTensor, *scaled_b, *scaled_y)


def _pointer(name: str, descriptor: TensorDescriptor | FilterDescriptor, memory: Any) -> int:
    return gpu_address(name, memory, descriptor.nbytes, descriptor.dtype.itemsize)


def _search(function: Callable[..., Any], handle: Handle, descriptors: Any) -> list[Any]:
    results, count = (raw.cudnnConvolutionFwdAlgoPerf_t * 32)(), ctypes.c_int()
    handle._context.call(
        function, handle.ptr, *descriptors, len(results), ctypes.byref(count), results
    )
    take_last_error()  # of the algorithms that were refused
    return [result for result in results[: count.value] if result.status == 0]


def _workspace_size(direction: _Direction, handle: Handle, descriptors: Any, algorithm: int) -> int:
    size = ctypes.c_size_t()
    query = getattr(raw, direction.workspace_size)
    handle._context.call(query, handle.ptr, *descriptors, algorithm, ctypes.byref(size))
    return size.value


def _choose(direction: _Direction, handle: Handle, descriptors: Any, limit: int) -> int:
    for result in _search(getattr(raw, direction.rank), handle, descriptors):
        name = direction.algorithms(result.algo).name
        if "FFT" in name or "WINOGRAD" in name:  # they round even where the sums are exact
            continue
        with contextlib.suppress(NotSupportedError):
            if _workspace_size(direction, handle, descriptors, result.algo) <= limit:
                return int(result.algo)
    raise NotSupportedError(
        f"{direction.run} has no algorithm for these descriptors within {limit} bytes of "
        "workspace; check their shapes, dtypes and layouts"
    )


def _convolve(
    direction: _Direction,
    handle: Handle,
    cd: ConvolutionDescriptor,
    operands: tuple[_Operand, _Operand, _Operand],
    algorithm: Any,
    workspace: Any,
    alpha: float,
    beta: float,
) -> None:
    (_, first, _), (_, second, _), (_, result, _) = operands
    dtype = result.dtype
    if cd._dtype != dtype and not (cd._dtype == FLOAT32 and is_half(dtype)):
        raise TypeError(f"the data is {dtype}, but cd is {cd._dtype}; make cd with dtype='{dtype}'")
    a, b, out = (_pointer(*operand) for operand in operands)
    descriptors = (first.ptr, second.ptr, cd.ptr, result.ptr)
    if algorithm is None:
        # A bare address says nothing about its size, so it cannot guide the choice.
        limit = current_options().policy.workspace_limit if workspace is None else None
        chosen = _choose(direction, handle, descriptors, limit or capacity(workspace) or 0)
    else:
        chosen = member(direction.algorithms, algorithm)
    nbytes = _workspace_size(direction, handle, descriptors, chosen)
    inputs = scalar(alpha, dtype), first.ptr, a, second.ptr, b, cd.ptr, chosen
    output = scalar(beta, dtype), result.ptr, out

    def run(scratch: int) -> None:
        handle._launch(getattr(raw, direction.run), *inputs, scratch, nbytes, *output)

    if workspace is not None or not nbytes:
        run(gpu_address("workspace", workspace, nbytes) if nbytes else 0)
    else:
        stream = stream_handle(create_handle(raw.cudnnGetStream, handle.ptr))
        handle._context.call(call_with_scratch, run, nbytes, stream)
