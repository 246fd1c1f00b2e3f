"""The table of operators.

A row's function takes a `Call`, then the operator's arguments as in its schema, with `Tensor`s of
dnnbind and plain numbers. It returns the result, or the first few of several; PyTorch keeps a node
whose others are read. PyTorch also keeps one for which the function raises, as dnnbind does for an
operand that it does not take.

The graph mutates nothing, so a function may return an operand, and may ignore PyTorch's strides.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import fx

import dnnbind as db
from dnnbind import Tensor
from dnnbind.integrations.torch._options import wants_determinism

_Function = TypeVar("_Function", bound=Callable[..., Any])

HALVES = "float16", "bfloat16"


class Flags(NamedTuple):
    """PyTorch's settings for its own kernels."""

    tf32_convolutions: bool = False
    tf32_products: bool = False
    deterministic: bool = False

    @classmethod
    def current(cls) -> Flags:
        precision = torch._C._get_fp32_precision_getter
        return cls(
            precision("cuda", "conv") == "tf32",
            precision("cuda", "matmul") == "tf32",
            wants_determinism(),
        )

    def scope(self, tf32: bool) -> contextlib.AbstractContextManager[object]:
        """Return the options for a convolution or a product."""
        deterministic = self.deterministic or db.get_options()["deterministic"]
        return db.options(tf32=tf32, deterministic=deterministic)


class Call(NamedTuple):
    """What a row's function knows besides its arguments."""

    #: Those of the result, or of the first.
    shape: tuple[int, ...]
    dtype: str
    flags: Flags
    #: A row that `checks` appends a bool here that is false if an index is out of range.
    checks: list[Tensor]


class Row(NamedTuple):
    """How dnnbind computes an operator."""

    function: Callable[..., Any]
    is_view: bool = False
    checks: bool = False
    #: For a condition on PyTorch's own strides, which only the node has.
    when: Callable[[fx.Node], bool] = lambda node: True


#: By ``torch.ops`` overload.
ROWS: dict[Any, Row] = {}


def aten(*names: str, **fields: Any) -> Callable[[_Function], _Function]:
    """Enter a function for these operators, each ``name`` or ``name.overload``."""

    def enter(function: _Function) -> _Function:
        for name, _, overload in (each.partition(".") for each in names):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            ROWS[operator] = Row(function, **fields)
        return function

    return enter


def require(condition: object, what: str) -> None:
    """Leave a node to PyTorch unless a condition holds."""
    if not condition:
        raise db.NotSupportedError(f"dnnbind needs {what}")


def cast(x: Any, dtype: str) -> Any:
    """Convert a tensor or a number as PyTorch does, which truncates and wraps round."""
    kind = np.dtype(dtype).kind
    if x is None:
        return None
    if not isinstance(x, Tensor):
        if kind not in "iu":
            return bool(x) if kind == "b" else float(x)
        require(np.iinfo(dtype).min <= x <= np.iinfo(dtype).max, f"a number that fits {dtype}")
        return int(x)
    if kind not in "iu" or np.can_cast(x.dtype, dtype):
        return x.to(dtype=dtype)
    wide = (x if x.dtype.kind in "iu" else db.trunc(x)).to(dtype="int64")
    if dtype == "int64":
        return wide
    limits = np.iinfo(dtype)
    return (((wide - limits.min) & (2**limits.bits - 1)) + limits.min).to(dtype=dtype)


def widened(x: Tensor) -> Any:
    """Return a half tensor as float32, for an operator that rounds only its result."""
    return x.to(dtype="float32") if x.dtype.name in HALVES else x


def sliced(x: Tensor, axis: int, key: slice | int | None) -> Tensor:
    """Return ``x[key]`` along an axis. ``None`` makes a new axis before that one."""
    return x[(*[slice(None)] * (axis + x.ndim if axis < 0 else axis), key)]
