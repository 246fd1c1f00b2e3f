"""Group norm and layer norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

import dnnbind as db
from dnnbind.integrations.torch._arguments import autocast_to_float32, integer, is_for_pytorch
from dnnbind.integrations.torch._memory import empty, is_channels_last
from dnnbind.integrations.torch._operator import Operator, Saved, Tensors, second_order


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    """Like `torch.nn.functional.group_norm`, by the rules of `conv2d`.

    As there, the result on a GPU is contiguous. A converted layer may keep channels last.
    """
    return normalize_groups(input, num_groups, weight, bias, eps)


def normalize_groups(
    x: Tensor, groups: int, weight: Any, bias: Any, eps: float, keeps_format: bool = False
) -> Any:
    """Channels stay last on the CPU, and on a GPU if it `keeps_format`."""
    if is_for_pytorch(x, weight, bias):
        return functional.group_norm(x, groups, weight, bias, eps)
    arguments = integer("num_groups", groups), float(eps), keeps_format or x.is_cpu
    return _GROUP(autocast_to_float32(x, weight, bias), arguments)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    """Like `torch.nn.functional.layer_norm`, by the rules of `conv2d`."""
    tensors, arguments = (input, weight, bias), (input, normalized_shape, weight, bias, eps)
    if is_for_pytorch(*tensors):
        return functional.layer_norm(*arguments)
    return _LAYER(autocast_to_float32(*tensors), (tuple(normalized_shape), float(eps)))


def _empty_group(
    x: Tensor, weight: Any, bias: Any, groups: int, eps: float, keeps_format: bool
) -> list[Tensor]:
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"input {tuple(x.shape)} has no channels that divide into {groups} groups")
    _check_parameters(x.shape[1:2], weight=weight, bias=bias)
    return [empty(x.shape, x, keeps_format and is_channels_last(x))]


def _empty_layer(x: Tensor, weight: Any, bias: Any, shape: Sequence[int], eps: float) -> list[Any]:
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise ValueError(f"input {tuple(x.shape)} must end in normalized_shape {tuple(shape)}")
    _check_parameters(shape, weight=weight, bias=bias)
    return [empty(x.shape, x)]


def _check_parameters(shape: Sequence[int], **parameters: Tensor | None) -> None:
    for name, each in parameters.items():
        if each is not None and each.shape != tuple(shape):
            raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(each.shape)}")


def _operators(name: str, others: str, empty_result: Any, keywords: Any, theirs: Any) -> Operator:
    """Return a norm's operator, with its gradient. `keywords` turns the `others` into dnnbind's."""

    def apply(operation: Any, count: int) -> Any:
        def applied(run: Any, *inputs: Any) -> Any:
            scale, bias, *arguments = inputs[count:]
            return run(operation, *inputs[:count], scale=scale, bias=bias, **keywords(*arguments))

        return applied

    def empty_gradients(dy: Tensor, x: Tensor, *rest: Any) -> list[Tensor | None]:
        parameters = (each if each is None else empty(each.shape, each) for each in rest[:2])
        return [*empty_result(x, *rest), *parameters]

    def differentiate(saved: Saved, dy: Tensor) -> Tensors:
        gradients = backward((dy, *saved.tensors), saved.arguments, saved.options)
        return [g if needed else None for g, needed in zip(gradients, saved.needed, strict=False)]

    parameters = f"Tensor input, Tensor? weight, Tensor? bias, {others}"
    forward = Operator(f"{name}({parameters})", empty_result, apply(getattr(db, name), 1))
    backward = Operator(
        f"{name}_backward(Tensor dy, {parameters})",
        empty_gradients,
        apply(getattr(db, f"{name}_backward"), 2),
        returns=3,
        images=2,
    )
    forward.gradient, backward.gradient = differentiate, second_order(theirs)
    return forward


_GROUP = _operators(
    "group_norm",
    "SymInt groups, float eps, bool keeps_format",
    _empty_group,
    lambda groups, eps, _: {"groups": groups, "eps": eps},
    lambda x, w, bias, groups, eps, _: functional.group_norm(x.contiguous(), groups, w, bias, eps),
)
_LAYER = _operators(
    "layer_norm",
    "SymInt[] shape, float eps",
    _empty_layer,
    lambda shape, eps: {"axis": tuple(range(-len(shape), 0)), "eps": eps},
    # PyTorch's formula fails for a bias without a weight.
    lambda x, w, bias, shape, eps: (
        functional.layer_norm(x, shape, w, eps=eps) + (0 if bias is None else bias)
    ),
)
