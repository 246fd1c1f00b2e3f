"""The three classic convolutions, their algorithm search, and the bias."""

from __future__ import annotations

import contextlib
import ctypes
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from dnnbind._core.arguments import stream_handle
from dnnbind._core.dtypes import FLOAT32, FLOATS, DType, is_half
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
from dnnbind.bindings.cudnn._operands import checked, launch, pointer
from dnnbind.errors import NotSupportedError

_Operand = tuple[str, TensorDescriptor | FilterDescriptor, Any]


class AlgorithmTiming(NamedTuple):
    """One result of `find_forward_algorithms`, or of the search for either gradient."""

    algorithm: Any  # a member of the enum of the convolution that was searched
    time_ms: float
    workspace_bytes: int


class _Direction(NamedTuple):
    """The names of the functions for one of the three convolutions."""

    algorithms: type[enum.IntEnum]
    find: str
    rank: str
    workspace_size: str
    run: str


_FORWARD = _Direction(
    ForwardAlgorithm,
    "cudnnFindConvolutionForwardAlgorithm",
    "cudnnGetConvolutionForwardAlgorithm_v7",
    "cudnnGetConvolutionForwardWorkspaceSize",
    "cudnnConvolutionForward",
)
_BACKWARD_DATA = _Direction(
    BackwardDataAlgorithm,
    "cudnnFindConvolutionBackwardDataAlgorithm",
    "cudnnGetConvolutionBackwardDataAlgorithm_v7",
    "cudnnGetConvolutionBackwardDataWorkspaceSize",
    "cudnnConvolutionBackwardData",
)
_BACKWARD_FILTER = _Direction(
    BackwardFilterAlgorithm,
    "cudnnFindConvolutionBackwardFilterAlgorithm",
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
    return _find(_FORWARD, handle, (xd.ptr, wd.ptr, cd.ptr, yd.ptr), cd)


def find_backward_data_algorithms(
    handle: Handle,
    wd: FilterDescriptor,
    dyd: TensorDescriptor,
    cd: ConvolutionDescriptor,
    dxd: TensorDescriptor,
) -> list[AlgorithmTiming]:
    """Time the algorithms for `convolution_backward_data`, fastest first. Waits for the GPU."""
    return _find(_BACKWARD_DATA, handle, (wd.ptr, dyd.ptr, cd.ptr, dxd.ptr), cd)


def find_backward_filter_algorithms(
    handle: Handle,
    xd: TensorDescriptor,
    dyd: TensorDescriptor,
    cd: ConvolutionDescriptor,
    dwd: FilterDescriptor,
) -> list[AlgorithmTiming]:
    """Time the algorithms for `convolution_backward_filter`, fastest first. Waits for the GPU."""
    return _find(_BACKWARD_FILTER, handle, (xd.ptr, dyd.ptr, cd.ptr, dwd.ptr), cd)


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
    scaled_b = scalar(alpha, yd.dtype), bd.ptr, pointer("b", bd, b)
    scaled_y = scalar(beta, yd.dtype), yd.ptr, pointer("y", yd, y)
    launch(handle, raw.cudnnAddTensor, *scaled_b, *scaled_y)


def require_compute_type(cd: ConvolutionDescriptor, dtype: DType) -> None:
    """Raise unless `cd` computes in the type that data of `dtype` needs."""
    if dtype.name not in FLOATS:
        raise TypeError(f"the data is {dtype}, but this call takes floats; use an OperationGraph")
    if cd._dtype != dtype and not (cd._dtype == FLOAT32 and is_half(dtype)):
        raise TypeError(f"the data is {dtype}, but cd is {cd._dtype}; make cd with dtype='{dtype}'")


def with_workspace(handle: Handle, run: Callable[[int], None], workspace: Any, nbytes: int) -> None:
    """Call ``run(ptr)`` with the user's workspace, or else one allocated in stream order."""
    if workspace is not None or not nbytes:
        run(gpu_address("workspace", workspace, nbytes) if nbytes else 0)
    else:
        stream = stream_handle(create_handle(raw.cudnnGetStream, handle.ptr))
        handle._context.call(call_with_scratch, run, nbytes, stream)


def _find(
    direction: _Direction, handle: Handle, descriptors: Any, cd: ConvolutionDescriptor
) -> list[AlgorithmTiming]:
    timings: dict[int, AlgorithmTiming] = {}
    for result in _search(getattr(raw, direction.find), handle, descriptors):
        # cuDNN also times math types that the descriptor does not allow, under the same name.
        tensor_cores = result.mathType not in (raw.CUDNN_DEFAULT_MATH, raw.CUDNN_FMA_MATH)
        if result.algo in timings or (tensor_cores and cd._math == raw.CUDNN_FMA_MATH):
            continue
        try:
            nbytes = _workspace_size(direction, handle, descriptors, result.algo)
        except NotSupportedError:
            continue
        algorithm = direction.algorithms(result.algo)
        timings[algorithm] = AlgorithmTiming(algorithm, result.time, nbytes)
    return list(timings.values())


def _search(function: Callable[..., Any], handle: Handle, descriptors: Any) -> list[Any]:
    # The structs of the three convolutions differ only in the name of their enum.
    results, count = (raw.cudnnConvolutionFwdAlgoPerf_t * 32)(), ctypes.c_int()
    checked(handle)._context.call(
        function, handle.ptr, *descriptors, len(results), ctypes.byref(count), results
    )
    take_last_error()  # of the algorithms that were refused
    return [result for result in results[: count.value] if result.status == 0]


def _workspace_size(direction: _Direction, handle: Handle, descriptors: Any, algorithm: int) -> int:
    size = ctypes.c_size_t()
    query = getattr(raw, direction.workspace_size)
    checked(handle)._context.call(query, handle.ptr, *descriptors, algorithm, ctypes.byref(size))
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
    require_compute_type(cd, dtype := result.dtype)
    a, b, out = (pointer(*operand) for operand in operands)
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
        launch(handle, getattr(raw, direction.run), *inputs, scratch, nbytes, *output)

    with_workspace(handle, run, workspace, nbytes)
