"""One of dnnbind's operations on PyTorch's tensors, and the three ways to call it.

A plain call launches a cached plan. One that needs a gradient does so inside an autograd function.
Whatever traces or intercepts, such as ``torch.compile``, sees a custom operator.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

import dnnbind as db
from dnnbind.integrations.torch import _options
from dnnbind.integrations.torch._memory import (
    Place,
    allocator,
    current_place,
    empty,
    is_channels_last,
    view,
)

Tensors = Sequence[Any]
Arguments = tuple[Any, ...]

_MAX_LAUNCHES = 4096
# A plan may rely on so much of an address.
_ALIGNMENT = 16
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_library: Any = torch.library.Library("dnnbind", "DEF")  # type: ignore[no-untyped-call]

#: By their ``torch.ops`` overloads.
OPERATORS: dict[Any, Operator] = {}


class Saved(NamedTuple):
    """What a gradient may know of the forward call."""

    #: Empty, if the operator is linear.
    tensors: Tensors
    #: That of the first tensor.
    shape: tuple[int, ...]
    arguments: Arguments
    options: str
    needed: Sequence[bool]


class _Launch(NamedTuple):
    """What is kept for one set of shapes and arguments."""

    plan: db.Plan
    #: The positions of the tensors that are first copied to the other memory format.
    converted: list[int]
    #: What allocates each result, and then any workspace.
    allocations: list[Callable[[], Tensor]]
    #: The positions among those of the ones that the plan takes.
    written: list[int]


class Operator:
    """A call returns a tensor, or a tuple. A result that `empty` leaves out has no elements.

    Args:
        schema: The name and the parameters, in PyTorch's notation. The tensors come first.
        empty: Takes the parameters, and returns uninitialised results. It checks their shapes.
        apply: Takes a function such as `dnnbind.plan`, then the parameters, and passes it the
            operation of dnnbind and its arguments.
        returns: The number of results.
        images: So many of the first tensors are given the memory format of the first result.
        is_linear: Whether the gradient needs none of the tensors.
        protects_operands: Whether a tensor that was allocated on another stream may be dropped as
            soon as the call returns. It takes an operator with one result.
    """

    #: Takes a `Saved` and the results' gradients, and returns one for each tensor.
    gradient: Callable[..., Tensors]

    def __init__(
        self,
        schema: str,
        empty: Callable[..., Sequence[Tensor | None]],
        apply: Callable[..., Any],
        *,
        returns: int = 1,
        images: int = 1,
        is_linear: bool = False,
        protects_operands: bool = False,
    ) -> None:
        name, self._count = schema.partition("(")[0], schema.count("Tensor")
        self._empty, self.apply, self._images, self._is_linear = empty, apply, images, is_linear
        self._returns, self._protects_operands = returns, protects_operands
        self._launches: dict[Any, _Launch] = {}
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        function: Any = type(f"dnnbind_{name}", (torch.autograd.Function,), methods)
        # `Function.apply` adds only what `torch.func` needs, in a tenth of a small call's time.
        self._record = super(torch.autograd.Function, function).apply  # type: ignore[misc]

        results = ", ".join(["Tensor"] * returns)
        _library.define(f"{schema.removesuffix(')')}, str options) -> ({results})")
        self.overload = getattr(torch.ops.dnnbind, name).default
        OPERATORS[self.overload] = self
        for key in ("CPU", "CUDA"):
            _library.impl(name, self._dispatched, key)
        torch.library.register_fake(self.overload, self._fake)
        torch.library.register_autograd(
            self.overload, self._traced_backward, setup_context=self._traced_save
        )

    def __call__(self, tensors: Tensors, arguments: Arguments, options: str = "") -> Any:
        """Run on tensors of one device, under the current options by default."""
        options = options or _options.current()
        if torch.compiler.is_compiling() or _is_intercepted(tensors):
            return self.overload(*tensors, *arguments, options)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return self._record(*tensors, (arguments, options))
        return self._launch(tensors, arguments, options)

    def _launch(self, tensors: Tensors, arguments: Arguments, options: str) -> Any:
        place, pointers = current_place(tensors[0].get_device()), []
        key: tuple[Any, ...] = arguments, options, place
        for each in tensors:
            if each is None:
                key += (None,)
            else:
                pointers.append(ptr := each.data_ptr())
                key += each.shape, each.stride(), each.dtype, each.device, ptr % _ALIGNMENT
        plan, converted, allocations, written = self._launches.get(key) or self._plan(key, tensors)
        if self._protects_operands and place.torch_stream is not None:
            for each in tensors:
                if each is not None:
                    each.record_stream(place.torch_stream)
        if converted:
            tensors = _in_other_format(tensors, converted, place)
            pointers = [each.data_ptr() for each in tensors if each is not None]
        if self._protects_operands and place.needs_keepalive:  # a plan's call holds its operands
            operands = (each.detach() for each in tensors if each is not None)
            return plan(*operands, out=allocations[0]())
        made = list(map(operator.call, allocations))
        for i in written:
            pointers.append(made[i].data_ptr())
        plan.launch(*pointers)
        return made[0] if self._returns == 1 else tuple(made[: self._returns])

    def _plan(self, key: tuple[Any, ...], tensors: Tensors) -> _Launch:
        arguments, options, place = key[:3]
        results, written = self._results(*tensors, *arguments)
        wanted = is_channels_last(results[0])
        converted = [i for i in range(self._images) if is_channels_last(tensors[i]) != wanted]
        tensors = _in_other_format(tensors, converted, place)
        operands = [each if each is None else view(each, place) for each in tensors]
        out = [view(each, place) if i in written else None for i, each in enumerate(results)]
        with db.options(**_options.decoded(options), allocator=allocator):
            prepare = functools.partial(db.plan, out=_unpacked(out), stream=place.stream)
            plan = self.apply(prepare, *operands, *arguments)
        layouts: list[Any] = [(each.shape, each.stride(), each.dtype) for each in results]
        if plan.workspace_bytes:
            written.append(len(layouts))
            layouts.append(((plan.workspace_bytes,), (1,), torch.uint8))
        allocations: list[Callable[[], Tensor]] = [
            functools.partial(torch.empty_strided, *layout, dtype=dtype, device=results[0].device)
            for *layout, dtype in layouts
        ]
        launch = _Launch(plan, converted, allocations, written)
        if len(self._launches) >= _MAX_LAUNCHES:
            self._launches.clear()
        return self._launches.setdefault(key, launch)

    def _results(self, first: Tensor, *others: Any) -> tuple[list[Tensor], list[int]]:
        """Return the results, and the positions of those that are not left out."""
        names = (each.name for each in self.overload._schema.arguments[1:])
        for name, other in zip(names, others, strict=False):
            if isinstance(other, Tensor) and other.device != first.device:
                raise ValueError(f"{name} is on {other.device}, but input is on {first.device}")
        made = self._empty(first, *others)
        results = [empty((0,), first) if each is None else each for each in made]
        return results, [i for i, each in enumerate(made) if each is not None]

    # ---- The autograd function

    def _forward(self, ctx: Any, *inputs: Any) -> Any:
        tensors, (arguments, options) = inputs[:-1], inputs[-1]
        self._save(ctx, tensors, arguments, options)
        return self._launch(tensors, arguments, options)

    def _save(self, ctx: Any, tensors: Tensors, arguments: Arguments, options: str) -> None:
        ctx.call = tuple(tensors[0].shape), arguments, options
        if not self._is_linear:
            ctx.save_for_backward(*tensors)

    def _backward(self, ctx: Any, *gradients: Tensor) -> Tensors:
        if forward_ad._current_level >= 0:  # the operators would drop the tangents without a word
            raise NotImplementedError("dnnbind's gradients have no forward-mode autograd")
        saved = Saved(ctx.saved_tensors, *ctx.call, ctx.needs_input_grad)  # type: ignore[call-arg]
        return *self.gradient(saved, *gradients), None

    # ---- The custom operator

    def split(self, inputs: Sequence[Any]) -> tuple[Tensors, Arguments, str]:
        """Take the custom operator's inputs apart."""
        others = inputs[self._count : -1]
        arguments = tuple(tuple(each) if isinstance(each, list) else each for each in others)
        return inputs[: self._count], arguments, inputs[-1]

    def _dispatched(self, *inputs: Any) -> Any:
        return self._launch(*self.split(inputs))

    def _fake(self, *inputs: Any) -> Any:
        return _unpacked(self._results(*inputs[:-1])[0])

    def _traced_save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self._save(ctx, *self.split(inputs))

    def _traced_backward(self, ctx: Any, *gradients: Tensor) -> Tensors:
        return *self._backward(ctx, *gradients), *[None] * len(ctx.call[1])


def _is_intercepted(tensors: Tensors) -> bool:
    """Tell whether PyTorch's dispatcher has more to do for these tensors than autograd."""
    if torch._C._len_torch_dispatch_stack():
        return True
    for each in tensors:
        if each is not None and (
            type(each) not in _PLAIN_TYPES
            or not (torch._C._has_storage(each) and (each.is_cuda or each.is_cpu))
            or each.is_neg()
            or each._is_zerotensor()
        ):
            return True
    return False


def _unpacked(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]


def _in_other_format(tensors: Tensors, positions: list[int], place: Place) -> Tensors:
    """Copy some of the tensors. dnnbind transposes three times as fast as PyTorch."""
    tensors = list(tensors)
    for i in positions:
        copy = empty(tensors[i].shape, tensors[i], not is_channels_last(tensors[i]))
        view(tensors[i], place).clone(out=view(copy, place), stream=place.stream)
        tensors[i] = copy
    return tensors


def second_order(function: Callable[..., Tensor]) -> Callable[..., Tensors]:
    """Return the gradient of a gradient operator, by PyTorch's formulas for the forward function.

    The operator takes ``dy`` and then the parameters of `function`, and returns a gradient for each
    tensor among those.
    """

    def gradient(saved: Saved, *gradients: Tensor) -> Tensors:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            dy, *tensors = map(_variable, saved.tensors)
            present = [i for i, each in enumerate(tensors) if each is not None]
            inputs, y = [tensors[i] for i in present], function(*tensors, *saved.arguments)
            first = torch.autograd.grad(y, inputs, dy, create_graph=True)
            given = [gradients[i] for i in present]
            ddy, *second = torch.autograd.grad(
                first, [dy, *inputs], given, create_graph=create_graph, allow_unused=True
            )
        return ddy, *(
            second[present.index(i)] if i in present else None for i in range(len(tensors))
        )

    return gradient


def _variable(tensor: Tensor | None) -> Any:
    """Return a new node of the graph, so that a gradient for it counts no other path."""
    if tensor is None:
        return None
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
