"""The back end for ``torch.compile``: a table of ATen operators in front of `dnnbind.compile`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils import _pytree

from dnnbind.integrations.torch._interpolation import interpolate

_log = logging.getLogger("dnnbind")


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph for inference. This is ``torch.compile(model, backend="dnnbind")``.

    Operators that dnnbind lacks stay with PyTorch, and are logged at level INFO. A graph that needs
    gradients runs in PyTorch. Weights are read at each call, as by ``compile(fold=True)``.

    Args:
        graph: From Dynamo.
        example_inputs: Likewise.
        mode: ``"max-autotune"`` turns dnnbind's tuning on, and ``"max-autotune-no-cudagraphs"``
            also its CUDA graphs off. Any other changes nothing.
        options: ``{"cuda_graph": False}`` is that of `dnnbind.compile`.
    """
    # These take a second to import, which a program that only calls the layers is spared.
    from torch._dynamo.backends.common import aot_autograd  # noqa: PLC0415

    from dnnbind.integrations.torch._backend.partition import partitioned  # noqa: PLC0415

    settings = {"cuda_graph": not mode.endswith("no-cudagraphs"), **(options or {})}
    if unknown := settings.keys() - {"cuda_graph"}:
        raise TypeError(f"unknown option {min(unknown)!r}; dnnbind's only one is 'cuda_graph'")
    if any(map(_has_gradient, graph.graph.nodes)):
        _log.warning("PyTorch runs a graph that needs gradients; dnnbind needs torch.no_grad()")
        return graph.forward
    # A part has no tangents, and would not keep its place among the events of several streams.
    has_streams = any("streams." in str(node.target) for node in graph.graph.nodes)
    if has_streams or forward_ad._current_level >= 0:
        _log.info("PyTorch runs a graph that has tangents or streams of its own")
        return graph.forward
    # Tracing would take PyTorch's `interpolate` apart into dozens of gathers and products.
    for node in graph.graph.find_nodes(op="call_function", target=functional.interpolate):
        node.target = interpolate
    graph.recompile()
    compiler = functools.partial(partitioned, autotune="autotune" in mode, **settings)
    return aot_autograd(fw_compiler=_unchanged, inference_compiler=compiler)(graph, example_inputs)


def _has_gradient(node: fx.Node) -> bool:
    values = [] if node.op == "placeholder" else _pytree.tree_leaves(node.meta.get("example_value"))
    return any(isinstance(each, torch.Tensor) and each.grad_fn is not None for each in values)


def _unchanged(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    return torch._functorch.aot_autograd.make_boxed_func(graph.forward)  # type: ignore[attr-defined]
