"""Host time of a graph's launch, beside cudnn-frontend's for the same graph."""

import importlib.util
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import dnnbind as db
from benchmarks.measure import Work, check, heading, line, median_seconds, verdict
from dnnbind.bindings import cudnn

_CALLS, _RUNS = 300, 15
# More than a plan keeps variant packs for, so that nearly every launch makes one.
_ADDRESSES = 20_000


class _Case(NamedTuple):
    """The inputs, each library's way to declare the result from them, and its float64 value."""

    inputs: list[torch.Tensor]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    exact: Callable[..., torch.Tensor]


def run() -> None:
    """Time queueing launches, without waiting for the GPU."""
    if not importlib.util.find_spec("cudnn"):
        print("\nThe suite 'frontend' needs the package nvidia-cudnn-frontend.")
        return
    frontend = importlib.import_module("cudnn")
    peer = f"cudnn-frontend {frontend.__version__}"
    heading(f"Host time of execute, beside {peer} (µs)", "dnnbind", "peer", "ratio")
    ratios = [
        _time("conv", frontend, _convolution(fused=False)),
        _time("conv + bias + SiLU", frontend, _convolution(fused=True)),
        _time("  on dnnbind's Tensors", frontend, _convolution(fused=True), db.asarray),
        _time("matmul + bias + GELU", frontend, _linear()),
        _time("causal attention", frontend, _attention()),
    ]
    ratios.append(_time("  with the handle's workspace", frontend, _attention(), workspace=False))
    fresh = _time("conv, at new addresses", frontend, _convolution(fused=False), outputs=_ADDRESSES)
    verdict("the slowest graph", min(ratios), 1.0)
    verdict("at new addresses", fresh, 1.0)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def _convolution(fused: bool) -> _Case:
    shapes = [(1, 8, 8, 32), (32, 3, 3, 32), (1, 1, 1, 32)][: 2 + fused]

    def ours(g: cudnn.OperationGraph, x: Any, w: Any, b: Any = None) -> Any:
        y = g.convolution(x, w, padding=1)
        return g.pointwise("SWISH_FWD", g.pointwise("ADD", y, b)) if fused else y

    def theirs(g: Any, x: Any, w: Any, b: Any = None) -> Any:
        y = g.conv_fprop(x, w, padding=[1, 1], stride=[1, 1], dilation=[1, 1])
        return g.swish(g.bias(y, b)) if fused else y

    def exact(x: Any, w: Any, b: Any = None) -> torch.Tensor:
        y = functional.conv2d(x, w, padding=1)
        return functional.silu(y + b) if fused else y

    return _Case([_random(*shape).permute(0, 3, 1, 2) for shape in shapes], ours, theirs, exact)


def _linear() -> _Case:
    return _Case(
        [_random(1, 64, 64), _random(1, 64, 64), _random(1, 1, 64)],
        lambda g, a, b, c: g.pointwise("GELU_FWD", g.pointwise("ADD", g.matmul(a, b), c)),
        lambda g, a, b, c: g.gelu(g.bias(g.matmul(a, b), c)),
        lambda a, b, c: functional.gelu(a @ b + c),
    )


def _attention() -> _Case:
    return _Case(
        [_random(1, 2, 64, 64) for _ in range(3)],
        lambda g, *qkv: g.attention(*qkv, causal=True),
        lambda g, *qkv: g.sdpa(*qkv, generate_stats=False, attn_scale=1 / 8, use_causal_mask=True)[
            0
        ],
        lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
    )


def _time(
    name: str,
    frontend: Any,
    case: _Case,
    convert: Callable[[torch.Tensor], Any] = lambda x: x,
    workspace: bool = True,
    outputs: int = 1,
) -> float:
    graph = cudnn.OperationGraph(cudnn.Handle())
    tensors = [graph.tensor(x.shape, "float16", strides=x.stride()) for x in case.inputs]
    y = graph.output(case.ours(graph, *tensors), "float16")
    plan = graph.build()

    handle, kind = frontend.create_handle(), frontend.data_type
    peer = frontend.pygraph(
        io_data_type=kind.HALF,
        intermediate_data_type=kind.FLOAT,
        compute_data_type=kind.FLOAT,
        handle=handle,
    )
    keys = [peer.tensor_like(x) for x in case.inputs]
    result = case.theirs(peer, *keys).set_output(True).set_dim(y.shape).set_stride(y.strides)
    peer.build([frontend.heur_mode.A])

    nbytes = max(plan.workspace_bytes, peer.get_workspace_size(), 1)
    room = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    block = torch.empty((outputs, y.nbytes // 2), dtype=torch.float16, device="cuda")
    ys = [each.as_strided(y.shape, y.strides) for each in block]
    given = dict(zip(tensors, map(convert, case.inputs), strict=True))
    ours = itertools.cycle([given | {y: convert(out)} for out in ys])
    given = dict(zip(keys, case.inputs, strict=True))
    theirs = itertools.cycle([given | {result: out} for out in ys])
    own_room = room if workspace else None
    launches: list[Work] = [
        lambda: plan.execute(next(ours), own_room),
        lambda: peer.execute(next(theirs), room, handle=handle),
    ]
    for launch in launches:
        block.fill_(torch.nan)
        for _ in range(max(outputs, 3)):
            launch()
        check(ys[-1], case.exact(*(x.double() for x in case.inputs)))
    works = [lambda launch=launch: [launch() for _ in range(_CALLS)] for launch in launches]
    seconds = median_seconds(works, _RUNS, between=torch.cuda.synchronize)
    line(name, *(each * 1e6 / _CALLS for each in seconds), seconds[1] / seconds[0])
    return seconds[1] / seconds[0]
