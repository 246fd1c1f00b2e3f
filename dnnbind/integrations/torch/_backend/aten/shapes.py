"""Views, copies, joins, and new tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

import dnnbind as db
from dnnbind import Tensor
from dnnbind.integrations.torch._backend.aten.table import (
    ROWS,
    Call,
    Row,
    aten,
    cast,
    require,
    sliced,
)


def _is_same_view(node: fx.Node) -> bool:
    """Tell whether only the strides of axes of size 1 change, as after a global pooling."""
    old, new = node.all_input_nodes[0].meta["val"], node.meta["val"]
    if old.ndim != new.ndim:
        return False
    pairs = [(old.storage_offset(), new.storage_offset()), *zip(old.shape, new.shape, strict=True)]
    for size, *strides in zip(old.shape, old.stride(), new.stride(), strict=True):
        pairs += [] if statically_known_true(size == 1) else [tuple(strides)]
    return all(statically_known_true(first == second) for first, second in pairs)


@aten("as_strided", is_view=True, when=_is_same_view)
@aten("view", "_unsafe_view", "alias", "detach", "unsqueeze", is_view=True)
@aten("squeeze", "squeeze.dim", "squeeze.dims", is_view=True)
def _view(call: Call, x: Tensor, *ignored: Any) -> Any:
    return x.reshape(call.shape)


@aten("expand", is_view=True)
def _expand(call: Call, x: Tensor, size: Any, *, implicit: bool = False) -> Any:
    return db.broadcast_to(x, call.shape)


@aten("permute", is_view=True)
def _permute(call: Call, x: Tensor, dims: Sequence[int]) -> Any:
    return x.permute(dims)


@aten("t", "transpose.int", is_view=True)
def _transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Any:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return x.permute(axes)


@aten("slice.Tensor", is_view=True)
def _slice(
    call: Call, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    return sliced(x, dim, slice(start, end, step))


@aten("select.int", is_view=True)
def _select(call: Call, x: Tensor, dim: int, index: int) -> Any:
    return sliced(x, dim, index)


@aten("split.Tensor", is_view=True)
def _split(call: Call, x: Tensor, size: int, dim: int = 0) -> Any:
    return [sliced(x, dim, slice(i, i + size)) for i in range(0, max(x.shape[dim], 1), size)]


@aten("split_with_sizes", is_view=True)
def _split_with_sizes(call: Call, x: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    return db.split(x, sizes=sizes, axis=dim)


@aten("unbind.int", is_view=True)
def _unbind(call: Call, x: Tensor, dim: int = 0) -> Any:
    return [sliced(x, dim, i) for i in range(x.shape[dim])]


@aten("clone", "lift_fresh_copy", "_to_copy")
def _convert(call: Call, x: Tensor, **ignored: Any) -> Any:
    return cast(x, call.dtype)


ROWS[torch.ops.prims.convert_element_type.default] = Row(lambda call, x, dtype: cast(x, call.dtype))


@aten("copy", "fill.Tensor")
def _copy(call: Call, x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    return db.broadcast_to(cast(source, call.dtype), call.shape)


def _assigning(view: Any) -> Any:
    def assign(call: Call, x: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
        view(call, result := x.clone(), *args, **kwargs).fill(cast(source, call.dtype))
        return result

    return assign


aten("slice_scatter")(_assigning(_slice))
aten("select_scatter")(_assigning(_select))


@aten("cat")
def _cat(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    # A tensor of shape (0,) joins any others.
    return db.concat([cast(x, call.dtype) for x in tensors if x.ndim == len(call.shape)], dim)


@aten("stack")
def _stack(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    return _cat(call, [sliced(x, dim % len(call.shape), None) for x in tensors], dim)


@aten("repeat")
def _repeat(call: Call, x: Tensor, repeats: Sequence[int]) -> Any:
    return db.tile(x, repeats)


@aten("flip")
def _flip(call: Call, x: Tensor, dims: Sequence[int]) -> Any:
    for dim in dims:
        x = sliced(x, dim, slice(None, None, -1))
    return x.clone()


@aten("roll")
def _roll(call: Call, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    x = x if dims else x.reshape(x.size)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        cut = -shift % max(x.shape[dim], 1)
        x = db.concat([sliced(x, dim, each) for each in (slice(cut, None), slice(cut))], dim)
    return x.reshape(call.shape)


@aten("pixel_shuffle")
def _pixel_shuffle(call: Call, x: Tensor, factor: int) -> Any:
    blocks = x.reshape(-1, call.shape[-3], factor, factor, *x.shape[-2:])
    return blocks.permute(0, 1, 4, 2, 5, 3).reshape(call.shape)


@aten("pixel_unshuffle")
def _pixel_unshuffle(call: Call, x: Tensor, factor: int) -> Any:
    blocks = x.reshape(-1, x.shape[-3], call.shape[-2], factor, call.shape[-1], factor)
    return blocks.permute(0, 1, 3, 5, 2, 4).reshape(call.shape)


def _padding(mode: str) -> Any:
    def pad(call: Call, x: Tensor, widths: Sequence[int], value: float = 0) -> Any:
        require(mode == "constant" or min(widths) >= 0, "padding that crops nothing")
        pairs = {-1 - i: widths[2 * i : 2 * i + 2] for i in range(len(widths) // 2)}
        for dim, (before, after) in pairs.items():
            x = sliced(x, dim, slice(max(-before, 0), min(after, 0) or None))
        added = {dim: (max(before, 0), max(after, 0)) for dim, (before, after) in pairs.items()}
        return db.pad(x, added, mode=mode, value=cast(value, call.dtype))

    return pad


aten("constant_pad_nd")(_padding("constant"))
aten(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))(_padding("reflect"))
aten(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(_padding("edge"))


def _filling(number: float | None = None) -> Any:
    """Without a `number`, the last positional argument is the value."""

    def fill(call: Call, *args: Any, **ignored: Any) -> Any:
        value = cast(args[-1] if number is None else number, call.dtype)
        return db.full(call.shape, value, dtype=call.dtype)

    return fill


aten("full", "full_like", "new_full", "scalar_tensor", "fill.Scalar")(_filling())
aten("ones", "ones_like", "new_ones")(_filling(1))
aten("zeros", "zeros_like", "new_zeros", "zero")(_filling(0))
aten("empty.memory_format", "empty_like", "new_empty")(_filling(0))


@aten("arange", "arange.start", "arange.start_step")
def _arange(call: Call, *bounds: Any, **ignored: Any) -> Any:
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    numbers = cast(start, call.dtype) + cast(step, call.dtype) * np.arange(call.shape[0])
    return cast(db.asarray(numbers), call.dtype)


def _triangle(keeps: Any) -> Any:
    def triangle(call: Call, x: Tensor, diagonal: int = 0) -> Any:
        rows, columns = (db.asarray(np.arange(size)) for size in x.shape[-2:])
        return db.where(keeps(columns, rows[:, None] + diagonal), x, cast(0, call.dtype))

    return triangle


aten("tril")(_triangle(db.less_equal))
aten("triu")(_triangle(db.greater_equal))
