"""What the functions do with their arguments before an operator gets them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

Ints = int | Sequence[int]
#: A layer's integer settings, in one row.
Window = Sequence[int]

_AUTOCAST_DTYPES = torch.float16, torch.bfloat16, torch.float32
# The last two stand for the first two while PyTorch traces.
_TYPES = Tensor, torch.nn.Parameter, type(None), FakeTensor, FunctionalTensor
is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_for_pytorch(input: Any, weight: Any = None, bias: Any = None) -> bool:
    """Tell whether PyTorch's own function must serve, and raise for other libraries' arrays.

    Subclasses, transforms and the tracers of FX and TorchScript know only PyTorch's functions.
    """
    if input is None or not (
        type(input) in _TYPES and type(weight) in _TYPES and type(bias) in _TYPES
    ):
        for name, each in (("input", input), ("weight", weight), ("bias", bias)):
            if not hasattr(each, "__torch_function__") and (each is not None or name == "input"):
                raise TypeError(
                    f"{name} must be a torch.Tensor, not {type(each).__module__}."
                    f"{type(each).__name__}; the functions of dnnbind itself take any array"
                )
        return True
    return (
        not input.is_floating_point()
        or input.layout != torch.strided
        or input.is_nested
        or not (input.is_cuda or input.is_cpu or input.is_meta)
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or is_jit_tracing()
    )


def integer(name: str, value: Any) -> Any:
    """Return an int, or a symbol for one."""
    if isinstance(value, (int, torch.SymInt)):
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be given in integers, not as {value!r}")
    return operator.index(value)


def per_axis(name: str, value: Any, rank: int, minimum: int) -> tuple[int, ...]:
    """Return an integer for each of `rank` axes."""
    if type(value) is int and value >= minimum:
        return (value,) * rank
    given = value if isinstance(value, (tuple, list)) else [value]
    values = tuple([each if type(each) is int else integer(name, each) for each in given])
    if len(values) not in (1, rank) or min(values) < minimum:
        raise ValueError(f"{name} must be 1 or {rank} integers of {minimum} or more, not {value}")
    return values * (rank // len(values))


def autocast(dtype: torch.dtype, *tensors: Any) -> list[Any]:
    """Convert the tensors that autocast would."""
    return [t.to(dtype) if t is not None and t.dtype in _AUTOCAST_DTYPES else t for t in tensors]


def autocast_to_float32(input: Tensor, *others: Any) -> Any:
    """Return the tensors of a function that CUDA's autocast runs in float32."""
    if input.is_cuda and torch.is_autocast_enabled("cuda"):
        return autocast(torch.float32, input, *others)
    return input, *others
