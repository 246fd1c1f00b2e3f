"""A run of nodes that dnnbind computes, as one compiled program for each *variant* of a call."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

import dnnbind as db
from dnnbind.integrations.torch._backend import lowering
from dnnbind.integrations.torch._backend.aten import ROWS
from dnnbind.integrations.torch._backend.aten.table import Flags
from dnnbind.integrations.torch._backend.sizes import Sizes, Symbols
from dnnbind.integrations.torch._memory import CPU, Place, allocator, current_place, view

_MAX_VARIANTS = 1024
# One graph may serve many like layers. But weights at yet more addresses are new ones at each call,
# and become arguments: those are not folded, and need no new program.
_MAX_WEIGHT_SETS = 64
_INDEX_ERROR = "an index is out of range"


class Shared:
    """What the parts of a graph have in common. As one compiled function, they share an arena."""

    def __init__(
        self, device: torch.device, symbols: Symbols, autotune: bool, cuda_graph: bool
    ) -> None:
        self.device, self.symbols = device, symbols
        self.index = device.index if device.type == "cuda" else CPU
        self.options: dict[str, Any] = {"allocator": allocator}
        self.options |= {"autotune": True} if autotune else {}
        self.compiled = db.compile(_Variant.model, fold=True, cuda_graph=cuda_graph)


@dataclasses.dataclass(eq=False)
class _Variant:
    """A part, at certain sizes, flags and addresses of its weights."""

    part: Part
    sizes: Sizes
    flags: Flags
    #: Empty if the weights are arguments.
    weights: list[db.Tensor]
    #: The shape, strides and dtype of each result.
    results: list[tuple[Any, Any, torch.dtype]]
    #: Whether dnnbind has a program for it; ``None`` until that is known.
    compiles: bool | None = None

    def model(self, *tensors: db.Tensor) -> None:
        """Fill the results, which follow the inputs. `dnnbind.compile` traces this."""
        part, checks = self.part, list[db.Tensor]()
        count = len(tensors) - len(self.results)
        inputs, results = tensors[:count], tensors[count:]
        given = [*part.weights, *part.inputs]
        values: dict[fx.Node, Any] = dict(zip(given, [*self.weights, *inputs], strict=True))
        for node in part.nodes:
            values[node] = lowering.lower(node, values, self.sizes, self.flags, checks)
        for node, result in zip(part.outputs, results, strict=False):
            result[...] = values[node]
        if part.checks_indices:
            results[-1][...] = functools.reduce(db.logical_and, checks) if checks else True


class Part:
    """`nodes` read `weights` and `inputs`, and PyTorch or later parts read their `outputs`."""

    def __init__(
        self,
        shared: Shared,
        nodes: list[fx.Node],
        weights: list[fx.Node],
        inputs: list[fx.Node],
        outputs: list[fx.Node],
    ) -> None:
        self.nodes, self.weights, self.inputs, self.outputs = nodes, weights, inputs, outputs
        self.checks_indices = any(n.target in ROWS and ROWS[n.target].checks for n in nodes)
        self._shared = shared
        #: PyTorch lets a scalar on the CPU be an operand of a GPU's kernel.
        self._has_host_scalars = any(n.meta["val"].device != shared.device for n in inputs)
        self._variants: dict[Any, _Variant] = {}
        self._weight_sets: set[tuple[int, ...]] = set()

    def run(
        self, numbers: tuple[int, ...], weights: tuple[Tensor, ...], inputs: tuple[Tensor, ...]
    ) -> Sequence[Tensor]:
        """Return the outputs, given the values of the graph's symbols."""
        shared, addresses = self._shared, tuple(map(Tensor.data_ptr, weights))
        place, flags = current_place(shared.index), Flags.current()
        variant = self._variants.get((numbers, flags, addresses))
        variant = variant or self._new_variant(numbers, flags, addresses, weights, place)
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=shared.device)
            for shape, strides, dtype in variant.results
        ]
        passed = inputs if variant.weights else weights + inputs
        if self._has_host_scalars:
            passed = tuple(_on_gpu(each, shared.device) for each in passed)
        views = [view(each, place) for each in (*passed, *results)]
        with db.options(**shared.options):
            if not (variant.compiles or self._compiles(variant, views, place)):
                return self._run_in_pytorch(variant.sizes, weights + inputs)
            shared.compiled(variant, *views, stream=place.stream)
        if self.checks_indices and shared.index != CPU:
            torch._assert_async(results[-1], _INDEX_ERROR)  # as PyTorch's kernels do
        elif self.checks_indices and not results[-1]:
            raise IndexError(_INDEX_ERROR)
        return results

    def _new_variant(
        self,
        numbers: tuple[int, ...],
        flags: Flags,
        addresses: tuple[int, ...],
        weights: Sequence[Tensor],
        place: Place,
    ) -> _Variant:
        if len(self._weight_sets) < _MAX_WEIGHT_SETS:
            self._weight_sets.add(addresses)
        if addresses not in self._weight_sets:
            addresses, weights = (), ()
        if known := self._variants.get(key := (numbers, flags, addresses)):
            return known
        sizes, examples = self._shared.symbols.at(numbers), [n.meta["val"] for n in self.outputs]
        results = [(sizes.of(each.shape), sizes.of(each.stride()), each.dtype) for each in examples]
        results += [((), (), torch.bool)] * self.checks_indices
        if len(self._variants) >= _MAX_VARIANTS:
            self._variants.clear()
        views = [view(each, place) for each in weights]
        return self._variants.setdefault(key, _Variant(self, sizes, flags, views, results))

    def _compiles(self, variant: _Variant, views: Sequence[Any], place: Place) -> bool:
        """Only one size was tried when the graph was split, and no plan was made."""
        if variant.compiles is None:
            log, compiled = logging.getLogger("dnnbind"), self._shared.compiled
            try:
                compiled.launches(variant, *views, stream=place.stream)
            except lowering.REFUSALS as error:
                log.warning("PyTorch runs %d operators at this size: %s", len(self.nodes), error)
                variant.compiles = False
                return False
            variant.compiles = True
            if log.isEnabledFor(logging.DEBUG):
                log.debug("%s", compiled.explain(variant, *views, stream=place.stream))
        return variant.compiles

    def _run_in_pytorch(self, sizes: Sizes, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip([*self.weights, *self.inputs], tensors, strict=True))
        for node in self.nodes:
            args, kwargs = lowering.arguments(node, values, sizes)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return [values[node] for node in self.outputs]


def _on_gpu(x: Tensor, device: torch.device) -> Tensor:
    """A fill, unlike an upload, does not wait for the stream."""
    return x if x.is_cuda else torch.full((), x.item(), dtype=x.dtype, device=device)
