"""What the functions do with their arguments before an operator gets them."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

INTEGERS: Any = int, numbers.Integral, torch.SymInt
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def check_tensors(input: Any, **optional: Any) -> None:
    """Raise unless these are PyTorch's tensors."""
    for name, operand in {"input": input, **optional}.items():
        if not isinstance(operand, Tensor) and (name == "input" or operand is not None):
            raise TypeError(
                f"{name} must be a torch.Tensor, not {type(operand).__module__}."
                f"{type(operand).__name__}; the functions of dnnbind itself take any array"
            )


def is_for_pytorch(input: Tensor) -> bool:
    """Tell whether PyTorch's own function must serve.

    It does for other dtypes and devices, in forward mode, under ``torch.func``'s transforms, and
    for TorchScript's tracer.
    """
    return (
        input.dtype not in _FLOATS
        or input.is_nested
        or not (input.is_cuda or input.is_cpu or input.is_meta)
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or is_jit_tracing()
    )


def per_axis(name: str, value: Any, rank: int, minimum: int) -> tuple[int, ...]:
    """Return an integer for each of `rank` axes."""
    if type(value) is int and value >= minimum:
        return (value,) * rank
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    for each in values:
        if type(each) is not int and not isinstance(each, INTEGERS):
            raise TypeError(f"{name} must be an integer, or one for each axis, not {value!r}")
    if len(values) not in (1, rank) or min(values) < minimum:
        raise ValueError(f"{name} must be 1 or {rank} integers of {minimum} or more, not {value}")
    return values * (rank // len(values))


def autocast(dtype: torch.dtype, *tensors: Any) -> list[Any]:
    """Convert the tensors that autocast would."""
    return [t.to(dtype) if t is not None and t.dtype in _FLOATS[:3] else t for t in tensors]


def widened(input: Tensor, *others: Any) -> Any:
    """Return the tensors of a function that CUDA's autocast runs in float32."""
    if input.is_cuda and torch.is_autocast_enabled("cuda"):
        return autocast(torch.float32, input, *others)
    return input, *others
